"""Kernels that memory bounds: a loss, norms, rotary embeddings, a gate and a quantizer."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from triton_kernels.workload import DEVICE, Workload, configs, empty, randn, sizes_among

EPSILON = 1e-6
GROUP = 128


@triton.jit
def _cross_entropy(logits, labels, losses, gradient, V, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits, gradient, label = logits + row * V, gradient + row * V, tl.load(labels + row)
    top, total = -float("inf"), 0.0
    for first in range(0, V, BLOCK):
        i = first + tl.arange(0, BLOCK)
        x = tl.load(logits + i, i < V, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top)), new_top
    lse = top + tl.log(total)
    tl.store(losses + row, lse - tl.load(logits + label))
    for first in range(0, V, BLOCK):
        i = first + tl.arange(0, BLOCK)
        tl.store(gradient + i, tl.exp(tl.load(logits + i, i < V).to(tl.float32) - lse) - (i == label), i < V)


def cross_entropy(logits: Tensor, labels: Tensor, **config: int) -> Tensor:
    gradient, losses = torch.empty_like(logits), empty(len(logits), dtype=torch.float32)
    _cross_entropy[(len(logits),)](logits, labels, losses, gradient, logits.shape[1], **config)
    return gradient


@triton.jit
def _add_and_norm(x, residual, weight, out, N, stride, eps, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * stride + i
    total = tl.load(x + at, i < N, 0.0).to(tl.float32) + tl.load(residual + at, i < N, 0.0)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / N + eps) * tl.load(weight + i, i < N), i < N)


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, **config: int) -> Tensor:
    out, n = torch.empty_like(x), len(weight)
    _add_and_norm[(len(x),)](x, residual, weight, out, n, x.stride(0), EPSILON, triton.next_power_of_2(n), **config)
    return out


@triton.jit
def _norm_gradient(x, dy, weight, dx, partial, M, N, eps, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    weights, of_weights = tl.load(weight + i, i < N, 0.0), tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        xs = tl.load(x + row * N + i, i < N, 0.0).to(tl.float32)
        outer = tl.load(dy + row * N + i, i < N, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(xs * xs) / N + eps)
        normed, inner = xs * factor, outer * weights
        tl.store(dx + row * N + i, (inner - normed * (tl.sum(inner * normed) / N)) * factor, i < N)
        of_weights += outer * normed
    tl.store(partial + tl.program_id(0) * N + i, of_weights, i < N)


def norm_gradient(x: Tensor, dy: Tensor, weight: Tensor, PROGRAMS: int, **config: int) -> Tensor:
    (m, n), dx = x.shape, torch.empty_like(x)
    partial = empty(min(m, PROGRAMS), n, dtype=torch.float32)
    _norm_gradient[(len(partial),)](x, dy, weight, dx, partial, m, n, EPSILON, triton.next_power_of_2(n), **config)
    return dx


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.float(), EPSILON)


@triton.jit
def _rotate(x, angles, positions, out, H, D: tl.constexpr, BH: tl.constexpr):
    h, d = tl.program_id(1) * BH + tl.arange(0, BH), tl.arange(0, D // 2)
    table = angles + tl.load(positions + tl.program_id(0)) * D
    cos, sin = tl.load(table + d), tl.load(table + D // 2 + d)
    at, is_head = (tl.program_id(0) * H + h[:, None]) * D + d[None, :], h[:, None] < H
    low, high = tl.load(x + at, is_head), tl.load(x + at + D // 2, is_head)
    tl.store(out + at, low * cos - high * sin, is_head)
    tl.store(out + at + D // 2, high * cos + low * sin, is_head)


def rotary(x: Tensor, angles: Tensor, positions: Tensor, **config: int) -> Tensor:
    out, (tokens, heads, d) = torch.empty_like(x), x.shape
    _rotate[tokens, triton.cdiv(heads, config["BH"])](x, angles, positions, out, heads, d, **config)
    return out


def _rotated(x: Tensor, angles: Tensor, positions: Tensor) -> Tensor:
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.complex(*angles[positions, None].chunk(2, -1))
    return torch.cat([turned.real, turned.imag], -1)


@triton.jit
def _gate(x, out, N, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * N + i, i < N).to(tl.float32)
    tl.store(out + row * N + i, gate * tl.sigmoid(gate) * tl.load(x + (row * 2 + 1) * N + i, i < N), i < N)


def gate(x: Tensor, **config: int) -> Tensor:
    out = empty(len(x), x.shape[1] // 2)
    _gate[len(x), triton.cdiv(out.shape[1], config["BLOCK"])](x, out, out.shape[1], **config)
    return out


@triton.jit
def _quantize(x, out, scales, groups, G: tl.constexpr, ROWS: tl.constexpr):
    group = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = group[:, None] * G + tl.arange(0, G)[None, :]
    xs = tl.load(x + at, group[:, None] < groups, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(xs), 1), 1e-10) / 448
    tl.store(out + at, tl.clamp(xs / scale[:, None], -448, 448), group[:, None] < groups)
    tl.store(scales + group, scale, group < groups)


def quantize(x: Tensor, **config: int) -> Tensor:
    out, scales = empty(*x.shape, dtype=torch.float8_e4m3fn), empty(len(x), dtype=torch.float32)
    _quantize[(triton.cdiv(len(x), config["ROWS"]),)](x, out, scales, len(x), GROUP, **config)
    return out


def _indices(bound: int, count: int) -> Tensor:
    return torch.randint(bound, (count,), device=DEVICE)


WORKLOADS = [
    Workload(
        _cross_entropy,
        cross_entropy,
        lambda logits, labels: logits.float().softmax(-1) - F.one_hot(labels, logits.shape[1]),
        lambda m, v: (randn(m, v), _indices(v, m)),
        configs("BLOCK", (4096, 8, 1), (8192, 16, 1), (32768, 32, 1)),
        [(3, 5000), (2048, 128256), (4096, 50257)],
        sizes_among(range(512, 2500), [32000, 30522, 49152, 65537, 100352, 151936]),
        has_products=False,
    ),
    Workload(
        _add_and_norm,
        add_and_norm,
        lambda x, residual, weight: _norm(x.float() + residual, weight),
        lambda m, n: (randn(m, n), randn(m, n), randn(n)),
        configs("", (4, 1), (8, 1), (16, 1)),
        [(3, 200), (8192, 5120), (64, 4096)],
        sizes_among([16, 100, 1000, 5000, 12000], range(768, 8193, 128)),
        has_products=False,
    ),
    Workload(
        _norm_gradient,
        norm_gradient,
        lambda x, dy, weight: torch.func.vjp(lambda x: _norm(x, weight), x.float())[1](dy.float())[0],
        lambda m, n: (randn(m, n), randn(m, n), randn(n)),
        configs("PROGRAMS", (132, 16, 2), (264, 8, 2), (528, 4, 2), (528, 8, 1)),
        [(3, 200), (8192, 4096), (16384, 1536)],
        sizes_among(range(2000, 16000), range(768, 6145, 128)),
        has_products=False,
    ),
    Workload(
        _rotate,
        rotary,
        _rotated,
        lambda t, h, d: (randn(t, h, d), randn(t, d, dtype=torch.float32), _indices(t, t)),
        configs("BH", (16, 4, 1), (32, 4, 1), (8, 2, 1)),
        [(3, 5, 64), (8192, 32, 128), (256, 28, 128)],
        sizes_among([32, 500, 3000, 10000], range(8, 65, 4), [64, 128]),
        has_products=False,
    ),
    Workload(
        _gate,
        gate,
        lambda x: F.silu(x.float().chunk(2, 1)[0]) * x.chunk(2, 1)[1],
        lambda m, n: (randn(m, 2 * n),),
        configs("BLOCK", (1024, 4, 1), (2048, 4, 1), (4096, 8, 1)),
        [(3, 1200), (4096, 14336), (48, 18944)],
        sizes_among([16, 100, 1000, 5000], range(2048, 20000, 64)),
        has_products=False,
    ),
    Workload(
        _quantize,
        quantize,
        lambda x: (x.float() * 448 / x.float().abs().amax(1, keepdim=True)).to(torch.float8_e4m3fn).float(),
        lambda groups: (randn(groups, GROUP),),
        configs("ROWS", (16, 4, 1), (1, 1, 1), (32, 4, 1), (64, 8, 1)),
        [(20,), (8192 * 56,), (128 * 56,)],
        sizes_among([2000, 30000, 100000, 600000]),
        has_products=False,
    ),
]
