"""Causal attention: over packed sequences, over pages, and its gradients."""

import itertools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from triton_kernels.workload import DEVICE, Workload, configs, lengths_up_to, randn, sizes_among

LOG2_E = 1.4426950408889634
PAGE = 16


@triton.jit
def _fold_in(scores, values, top, total, acc):
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * kept + tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, acc * kept[:, None])


@triton.jit
def _packed(q, k, v, out, starts, scale, ldq, ldk, GROUP: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):  # noqa: E501  # fmt: skip
    first, head = tl.program_id(0) * BM, tl.program_id(1)
    start = tl.load(starts + tl.program_id(2))
    length = tl.load(starts + tl.program_id(2) + 1) - start
    if first >= length:
        return
    m, d = first + tl.arange(0, BM), tl.arange(0, D)
    of_queries = (start + m[:, None]) * ldq + head * D + d[None, :]
    queries = tl.load(q + of_queries, m[:, None] < length, 0.0)
    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for at in range(0, tl.minimum(first + BM, length), BN):
        n = at + tl.arange(0, BN)
        keys = tl.load(k + (start + n[None, :]) * ldk + head // GROUP * D + d[:, None], n[None, :] < length, 0.0)
        scores = tl.where(m[:, None] >= n[None, :], tl.dot(queries, keys) * scale, -float("inf"))
        values = tl.load(v + (start + n[:, None]) * ldk + head // GROUP * D + d[None, :], n[:, None] < length, 0.0)
        top, total, acc = _fold_in(scores, values, top, total, acc)
    tl.store(out + of_queries, acc / total[:, None], m[:, None] < length)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, **config: int) -> Tensor:
    out, (_, heads, d) = torch.empty_like(q), q.shape
    grid = triton.cdiv(longest, config["BM"]), heads, len(starts) - 1
    _packed[grid](q, k, v, out, starts, LOG2_E / d**0.5, q.stride(0), k.stride(0), heads // k.shape[1], d, **config)
    return out


def _sequences(count: int, longest: int, heads: int, kv_heads: int, d: int) -> tuple[Tensor | int, ...]:
    starts = F.pad(lengths_up_to(longest, count).cumsum(0), (1, 0))
    return *(randn(int(starts[-1]), h, d) for h in (heads, kv_heads, kv_heads)), starts.int().to(DEVICE), longest


def _attend(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Tensor:
    """Heads are the last axis but one."""
    q, k, v = (x.float().transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True).transpose(-2, -3)


def _sequence_by_sequence(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, _: int) -> Tensor:
    return torch.cat([_attend(q[a:b], k[a:b], v[a:b], True) for a, b in itertools.pairwise(starts.tolist())])


@triton.jit
def _paged(
    q, k, v, out, table, lengths, scale, pages, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BN: tl.constexpr,
):  # fmt: skip
    request, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    length = tl.load(lengths + request)
    g, d = tl.arange(0, 16), tl.arange(0, D)
    of_queries = ((request * heads + head) * GROUP + g[:, None]) * D + d[None, :]
    queries = tl.load(q + of_queries, g[:, None] < GROUP, 0.0)
    top, total = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, D), tl.float32)
    for at in range(0, length, BN):
        n = at + tl.arange(0, BN)
        page = tl.load(table + request * pages + n // PAGE, n < length, 0).to(tl.int64)
        rows = ((page * PAGE + n % PAGE) * heads + head) * D
        keys = tl.load(k + rows[None, :] + d[:, None], n[None, :] < length, 0.0)
        scores = tl.where(n[None, :] < length, tl.dot(queries, keys) * scale, -float("inf"))
        values = tl.load(v + rows[:, None] + d[None, :], n[:, None] < length, 0.0)
        top, total, acc = _fold_in(scores, values, top, total, acc)
    tl.store(out + of_queries, acc / total[:, None], g[:, None] < GROUP)


def paged_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **config: int) -> Tensor:
    out, (requests, heads, d), kv_heads = torch.empty_like(q), q.shape, k.shape[2]
    sizes = table.shape[1], heads // kv_heads, d, PAGE
    _paged[requests, kv_heads](q, k, v, out, table, lengths, LOG2_E / d**0.5, *sizes, **config)
    return out


def _pages(requests: int, longest: int, heads: int, kv_heads: int, d: int) -> tuple[Tensor, ...]:
    pages = requests * longest // PAGE
    table = torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(requests, -1)
    k, v = (randn(pages, PAGE, kv_heads, d) for _ in range(2))
    return randn(requests, heads, d), k, v, table, lengths_up_to(longest, requests).int().to(DEVICE)


def _request_by_request(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    caches = ([x[pages].flatten(0, 1)[:length] for x in (k, v)] for pages, length in zip(table, lengths, strict=True))
    return torch.cat([_attend(query[None], *cache, False) for query, cache in zip(q, caches, strict=True)])


@triton.jit
def _rows(x, first, S, ROWS: tl.constexpr, D: tl.constexpr):
    return tl.make_block_ptr(x + tl.program_id(1).to(tl.int64) * S * D, (S, D), (D, 1), (first, 0), (ROWS, D), (1, 0))


@triton.jit
def _key_gradients(q, k, v, do, lse, delta, dk, dv, scale, S, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    first = tl.program_id(0) * BN
    n = first + tl.arange(0, BN)
    keys = tl.load(_rows(k, first, S, BN, D), boundary_check=(0,))
    values = tl.load(_rows(v, first, S, BN, D), boundary_check=(0,))
    of_keys, of_values = tl.zeros((BN, D), tl.float32), tl.zeros((BN, D), tl.float32)
    qs, dos = _rows(q, first // BM * BM, S, BM, D), _rows(do, first // BM * BM, S, BM, D)
    for at in range(first // BM * BM, S, BM):
        m = at + tl.arange(0, BM)
        queries, outer = tl.load(qs, boundary_check=(0,)), tl.load(dos, boundary_check=(0,))
        tops = tl.load(lse + tl.program_id(1) * S + m, m < S, 0.0)
        weights = tl.exp(tl.dot(keys, tl.trans(queries)) * scale - tops[None, :])
        weights = tl.where(m[None, :] >= n[:, None], weights, 0.0)
        of_values += tl.dot(weights.to(outer.dtype), outer)
        inner = tl.dot(values, tl.trans(outer)) - tl.load(delta + tl.program_id(1) * S + m, m < S, 0.0)[None, :]
        of_keys += tl.dot((weights * inner).to(queries.dtype), queries)
        qs, dos = tl.advance(qs, (BM, 0)), tl.advance(dos, (BM, 0))
    tl.store(_rows(dk, first, S, BN, D), (of_keys * scale).to(keys.dtype), boundary_check=(0,))
    tl.store(_rows(dv, first, S, BN, D), of_values.to(keys.dtype), boundary_check=(0,))


def key_gradients(q: Tensor, *others: Tensor, **config: int) -> Tensor:
    out, (heads, s, d) = q.new_empty(2, *q.shape), q.shape
    _key_gradients[triton.cdiv(s, config["BN"]), heads](q, *others, *out, d**-0.5, s, d, **config)
    return out


def _causal_scores(q: Tensor, k: Tensor) -> Tensor:
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    return scores + torch.full_like(scores[0], -torch.inf).triu(1)


def _saved(heads: int, s: int, d: int) -> tuple[Tensor, ...]:
    q, k, v, do = (randn(heads, s, d) for _ in range(4))
    scores = _causal_scores(q, k)
    return q, k, v, do, scores.logsumexp(-1), (scores.softmax(-1) @ v.float() * do).sum(-1)


def _by_autograd(q: Tensor, k: Tensor, v: Tensor, do: Tensor, *_: Tensor) -> Tensor:
    k, v = k.float().requires_grad_(), v.float().requires_grad_()
    return torch.stack(torch.autograd.grad(_causal_scores(q, k).softmax(-1) @ v, (k, v), do.float()))


WORKLOADS = [
    Workload(
        _packed,
        packed_attention,
        _sequence_by_sequence,
        _sequences,
        configs("BM BN", (128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 3), (128, 64, 4, 3)),
        [(2, 200, 2, 1, 64), (8, 4096, 32, 8, 128), (32, 1024, 16, 16, 64)],
        sizes_among(range(6, 25), range(768, 4097), [16, 32], [4, 8, 16], [64, 128]),
    ),
    Workload(
        _paged,
        paged_attention,
        _request_by_request,
        _pages,
        configs("BN", (64, 4, 3), (32, 4, 4), (128, 4, 3), (128, 8, 2)),
        [(2, 160, 4, 1, 64), (64, 4096, 32, 8, 128), (256, 1024, 28, 4, 128)],
        sizes_among(range(32, 160), range(768, 4097, 16), [16, 32, 64], [4, 8], [64, 128]),
    ),
    Workload(
        _key_gradients,
        key_gradients,
        _by_autograd,
        _saved,
        configs("BM BN", (64, 128, 8, 3), (32, 128, 8, 4), (64, 64, 4, 3), (32, 64, 4, 4)),
        [(1, 150, 64), (32, 4096, 128), (96, 2000, 64)],
        sizes_among(range(24, 65), range(1024, 3500), [64, 128]),
    ),
]
