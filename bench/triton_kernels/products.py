"""Products: dense, by descriptors, split along K, of experts, block-scaled, and with 4-bit weights."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_kernels.workload import DEVICE, Workload, configs, empty, randn, sizes_among

GROUP = 128  # elements that share a scale
EXPERT_ROWS = 128  # the multiple to which each expert's tokens are padded
SMS = 132


@triton.jit
def _banded(tile, rows, cols):
    band = tile // (8 * cols) * 8
    height = tl.minimum(rows - band, 8)
    return band + tile % (8 * cols) % height, tile % (8 * cols) // height


@triton.jit
def _linear(x, w, bias, out, M, N, K, ldx, ldw, ldo, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = _banded(tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, n, k = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    xs = x + (m % M)[:, None] * ldx + k[None, :]
    ws = w + (n % N)[None, :] * ldw + k[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        left = K - step * BK
        acc = tl.dot(tl.load(xs, k[None, :] < left, 0.0), tl.load(ws, k[:, None] < left, 0.0), acc)
        xs += BK
        ws += BK
    acc += tl.load(bias + n, n < N)[None, :]
    acc *= tl.sigmoid(acc)
    tl.store(out + m[:, None] * ldo + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))


def linear(x: Tensor, w: Tensor, bias: Tensor, **config: int) -> Tensor:
    (m, k), n = x.shape, len(w)
    out = empty(m, n)
    grid = (triton.cdiv(m, config["BM"]) * triton.cdiv(n, config["BN"]),)
    _linear[grid](x, w, bias, out, m, n, k, x.stride(0), w.stride(0), out.stride(0), **config)
    return out


@triton.jit
def _persistent(x, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, cols = tl.cdiv(M, BM), tl.cdiv(N, BN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=True):
        i, j = _banded(tile, rows, cols)
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            acc += tl.dot(x.load([i * BM, k]), w.load([j * BN, k]).T)
        out.store([i * BM, j * BN], acc.to(tl.bfloat16))


def persistent(x: Tensor, w: Tensor, **config: int) -> Tensor:
    (m, k), n = x.shape, len(w)
    out, (bm, bn, bk) = empty(m, n), (config[side] for side in ("BM", "BN", "BK"))
    described = map(TensorDescriptor.from_tensor, (x, w, out), ([bm, bk], [bn, bk], [bm, bn]))
    _persistent[(min(SMS, triton.cdiv(m, bm) * triton.cdiv(n, bn)),)](*described, m, n, k, **config)
    return out


@triton.jit
def _weight_gradient(dy, x, out, T, N, K, BN: tl.constexpr, BK: tl.constexpr, BT: tl.constexpr, SPLITS: tl.constexpr):
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    k = tl.program_id(1) * BK + tl.arange(0, BK)
    acc = tl.zeros((BN, BK), tl.float32)
    for first in range(tl.program_id(2) * BT, T, SPLITS * BT):
        t = (first + tl.arange(0, BT)).to(tl.int64)
        left = tl.load(dy + t[:, None] * N + n[None, :], (t[:, None] < T) & (n[None, :] < N), 0.0)
        right = tl.load(x + t[:, None] * K + k[None, :], (t[:, None] < T) & (k[None, :] < K), 0.0)
        acc += tl.dot(tl.trans(left), right)
    tl.atomic_add(out + n[:, None] * K + k[None, :], acc, (n[:, None] < N) & (k[None, :] < K))


def weight_gradient(dy: Tensor, x: Tensor, **config: int) -> Tensor:
    (t, n), k = dy.shape, x.shape[1]
    out = torch.zeros(n, k, device=DEVICE)
    grid = triton.cdiv(n, config["BN"]), triton.cdiv(k, config["BK"]), config["SPLITS"]
    _weight_gradient[grid](dy, x, out, t, n, k, **config)
    return out


@triton.jit
def _experts(
    x, w, out, slots, owners, padded, gates, S, N, K, TOP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr,
):  # fmt: skip
    i, j = tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN)
    if i * BM >= tl.load(padded):
        return
    slot = tl.load(slots + i * BM + tl.arange(0, BM)).to(tl.int64)
    is_real = slot < S
    n, k = j * BN + tl.arange(0, BN), tl.arange(0, BK)
    xs = x + slot[:, None] // TOP * K + k[None, :]
    ws = w + tl.load(owners + i).to(tl.int64) * N * K + (n % N)[None, :] * K + k[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for first in range(0, K, BK):
        tokens = tl.load(xs, is_real[:, None] & (k[None, :] < K - first), 0.0)
        acc += tl.dot(tokens, tl.load(ws, k[:, None] < K - first, 0.0))
        xs += BK
        ws += BK
    acc *= tl.load(gates + slot, is_real, 0.0)[:, None]
    tl.store(out + slot[:, None] * N + n[None, :], acc, is_real[:, None] & (n[None, :] < N))


def experts(x: Tensor, w: Tensor, choices: Tensor, gates: Tensor, *routes: Tensor, **config: int) -> Tensor:
    _, n, k = w.shape
    out = empty(choices.numel(), n)
    grid = (len(routes[1]) * triton.cdiv(n, config["BN"]),)
    _experts[grid](x, w, out, *routes, gates, len(out), n, k, choices.shape[1], EXPERT_ROWS, **config)
    return out


def _routed(tokens: int, count: int, top: int, n: int, k: int) -> tuple[Tensor, ...]:
    choices = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0)).topk(top).indices
    lists = [(choices.flatten() == expert).nonzero()[:, 0] for expert in range(count)]
    lists = [F.pad(each, (0, -len(each) % EXPERT_ROWS), value=tokens * top) for each in lists]
    owners = [expert for expert, each in enumerate(lists) for _ in range(len(each) // EXPERT_ROWS)]
    routes = torch.cat(lists), torch.tensor([*owners, 0, 0]), torch.tensor([len(owners) * EXPERT_ROWS])
    gates = randn(tokens * top, dtype=torch.float32)
    return randn(tokens, k), randn(count, n, k), choices.to(DEVICE), gates, *(x.int().to(DEVICE) for x in routes)


def _expert_by_expert(x: Tensor, w: Tensor, choices: Tensor, gates: Tensor, *_: Tensor) -> Tensor:
    out = empty(choices.numel(), w.shape[1], dtype=torch.float32)
    for expert, weights in enumerate(w):
        slots = (choices.flatten() == expert).nonzero()[:, 0]
        out[slots] = x[slots // choices.shape[1]].float() @ weights.float().T
    return out * gates[:, None]


@triton.jit
def _block_scaled(x, w, x_scales, w_scales, out, M, N, K, BK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    i, j = _banded(tl.program_id(0), tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, n, k = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    rows, cols, steps = m % M, n % N, K // BK
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        left = tl.load(x + rows[:, None] * K + (step * BK + k)[None, :])
        right = tl.load(w + cols[None, :] * K + (step * BK + k)[:, None])
        of_rows, of_cols = tl.load(x_scales + rows * steps + step), tl.load(w_scales + cols // BK * steps + step)
        acc += tl.dot(left, right) * of_rows[:, None] * of_cols[None, :]
    tl.store(out + m[:, None] * N + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))


def block_scaled(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor, **config: int) -> Tensor:
    (m, k), n = x.shape, len(w)
    out = empty(m, n)
    grid = (triton.cdiv(m, config["BM"]) * triton.cdiv(n, config["BN"]),)
    _block_scaled[grid](x, w, x_scales, w_scales, out, m, n, k, GROUP, **config)
    return out


def _quantized(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    scales = (randn(rows, k // GROUP, dtype=torch.float32) for rows in (m, n // GROUP))
    return randn(m, k, dtype=torch.float8_e4m3fn), randn(n, k, dtype=torch.float8_e4m3fn), *scales


def _scaled_first(x: Tensor, w: Tensor, x_scales: Tensor, w_scales: Tensor) -> Tensor:
    w_scales = w_scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
    return (x.float() * x_scales.repeat_interleave(GROUP, 1)) @ (w.float() * w_scales).T


@triton.jit
def _four_bits(x, words, scales, out, M, N, K, G: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    xs = x + m[:, None] * K + k[None, :]
    ws = words + (k // 8)[:, None] * N + n[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK):
        levels = (tl.load(ws) >> (k % 8 * 4)[:, None]) & 15
        weights = (levels - 8).to(tl.bfloat16) * tl.load(scales + step * BK // G * N + n)[None, :]
        acc = tl.dot(tl.load(xs, m[:, None] < M, 0.0), weights, acc)
        xs += BK
        ws += BK // 8 * N
    tl.store(out + m[:, None] * N + n[None, :], acc, m[:, None] < M)


def four_bits(x: Tensor, words: Tensor, scales: Tensor, **config: int) -> Tensor:
    (m, k), n = x.shape, words.shape[1]
    out = empty(m, n)
    _four_bits[triton.cdiv(m, config["BM"]), n // config["BN"]](x, words, scales, out, m, n, k, GROUP, **config)
    return out


def _packed(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    words = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device=DEVICE)
    return randn(m, k), words, randn(k // GROUP, n)


def _unpacked_first(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
    levels = (words[:, None] >> torch.arange(0, 32, 4, device=DEVICE)[:, None]).flatten(0, 1) & 15
    return x.float() @ ((levels - 8) * scales.float().repeat_interleave(GROUP, 0))


_DENSE = configs("BM BN BK", (128, 128, 64, 4, 4), (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (64, 128, 128, 4, 4))

WORKLOADS = [
    Workload(
        _linear,
        linear,
        lambda x, w, bias: F.silu(x.float() @ w.float().T + bias),
        lambda m, n, k: (randn(m, k), randn(n, k), randn(n)),
        _DENSE,
        [(150, 144, 208), (4000, 6144, 4096), (7000, 3072, 768)],
        sizes_among(range(1000, 8000), range(1024, 8193, 128), range(512, 6145, 64)),
    ),
    Workload(
        _persistent,
        persistent,
        lambda x, w: x.float() @ w.float().T,
        lambda m, n, k: (randn(m, k), randn(n, k)),
        _DENSE,
        [(150, 144, 208), (4096, 5120, 5120), (8192, 8192, 512)],
        sizes_among(range(1024, 8193, 8), range(1024, 8193, 128), range(512, 6145, 64)),
    ),
    Workload(
        _weight_gradient,
        weight_gradient,
        lambda dy, x: dy.float().T @ x.float(),
        lambda t, n, k: (randn(t, n), randn(t, k)),
        configs("BN BK BT SPLITS", (128, 128, 64, 2, 4, 4), (128, 256, 64, 4, 8, 3), (128, 128, 64, 8, 4, 3)),
        [(300, 144, 80), (16384, 1024, 1024), (9000, 2048, 1024)],
        sizes_among(range(4000, 20000), range(512, 2561, 128), range(512, 2049, 128)),
    ),
    Workload(
        _experts,
        experts,
        _expert_by_expert,
        _routed,
        configs("BN BK", (128, 64, 4, 4), (256, 64, 8, 3), (128, 128, 8, 3)),
        [(50, 2, 2, 144, 208), (4096, 8, 2, 7168, 4096), (4096, 64, 6, 1408, 2048)],
        sizes_among(range(1024, 6000), [8, 16, 32], [2, 4], range(1024, 4097, 128), range(1024, 4097, 256)),
    ),
    Workload(
        _block_scaled,
        block_scaled,
        _scaled_first,
        _quantized,
        configs("BM BN", (128, 128, 8, 4), (64, 128, 4, 4), (128, 256, 8, 3), (64, 256, 4, 3)),
        [(150, 128, 256), (4000, 7168, 2048), (1024, 4096, 7168)],
        sizes_among(range(500, 6000), range(2048, 8193, 256), range(1024, 7169, 128)),
    ),
    Workload(
        _four_bits,
        four_bits,
        _unpacked_first,
        _packed,
        configs("BM BN BK", (16, 64, 128, 4, 4), (16, 32, 128, 4, 4), (128, 128, 64, 4, 4), (256, 128, 64, 8, 3)),
        [(10, 128, 256), (16, 14336, 4096), (1024, 4096, 4096)],
        sizes_among([1, 8, 24, 200, 700, 1500], range(4096, 12289, 128), range(2048, 6145, 128)),
    ),
]
