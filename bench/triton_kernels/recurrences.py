"""Linear attention with a decay, a chunk at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triton_kernels.workload import Workload, configs, randn, sizes_among

CHUNK = 64


@triton.jit
def _chunked(q, k, v, gates, out, T, H: tl.constexpr, D: tl.constexpr, BT: tl.constexpr, BV: tl.constexpr):
    batch, head, first = tl.program_id(1) // H, tl.program_id(1) % H, tl.program_id(0) * BV
    start = batch.to(tl.int64) * T * H + head
    t = tl.arange(0, BT)
    state = tl.zeros((D, BV), tl.float32)
    for chunk in range(tl.cdiv(T, BT)):
        at = chunk * BT
        qs = tl.make_block_ptr(q + start * D, (T, D), (H * D, 1), (at, 0), (BT, D), (1, 0))
        ks = tl.make_block_ptr(k + start * D, (D, T), (1, H * D), (0, at), (D, BT), (0, 1))
        vs = tl.make_block_ptr(v + start * D, (T, D), (H * D, 1), (at, first), (BT, BV), (1, 0))
        outs = tl.make_block_ptr(out + start * D, (T, D), (H * D, 1), (at, first), (BT, BV), (1, 0))
        queries, keys = tl.load(qs, boundary_check=(0, 1)), tl.load(ks, boundary_check=(0, 1))
        values = tl.load(vs, boundary_check=(0, 1))
        decay = tl.load(gates + start + (at + t) * H, at + t < T, 0.0)
        last = tl.load(gates + start + (tl.minimum(at + BT, T) - 1) * H)
        scores = tl.where(t[:, None] >= t[None, :], tl.dot(queries, keys) * tl.exp(decay[:, None] - decay[None, :]), 0)
        result = tl.dot(queries, state.to(queries.dtype)) * tl.exp(decay)[:, None]
        result += tl.dot(scores.to(values.dtype), values)
        tl.store(outs, result.to(values.dtype), boundary_check=(0, 1))
        state = state * tl.exp(last) + tl.dot(keys, (values * tl.exp(last - decay)[:, None]).to(keys.dtype))


def linear_attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor, **config: int) -> Tensor:
    """The gates are logarithms, summed from the start of their chunk."""
    out, (batch, t, heads, d) = torch.empty_like(v), q.shape
    _chunked[d // config["BV"], batch * heads](q, k, v, gates, out, t, heads, d, CHUNK, **config)
    return out


def _gated(*shape: int) -> tuple[Tensor, ...]:
    steps = -randn(*shape[:3], dtype=torch.float32).abs() / 50
    return randn(*shape), randn(*shape), randn(*shape), torch.cat([x.cumsum(1) for x in steps.split(CHUNK, 1)], 1)


def _all_at_once(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    q, k, v, gates = (x.float().transpose(1, 2) for x in (q, k, v, gates))
    ends = gates[..., CHUNK - 1 :: CHUNK].cumsum(-1).repeat_interleave(CHUNK, -1)
    gates = gates + torch.nn.functional.pad(ends, (CHUNK, 0))[..., : gates.shape[-1]]
    outs = [(q[i] @ k[i].mT * (g[:, :, None] - g[:, None]).exp()).tril() @ v[i] for i, g in enumerate(gates)]
    return torch.stack(outs).transpose(1, 2)


WORKLOADS = [
    Workload(
        _chunked,
        linear_attention,
        _all_at_once,
        _gated,
        configs("BV", (64, 4, 3), (32, 4, 3), (64, 8, 2), (64, 4, 2)),
        [(1, 150, 2, 64), (4, 4096, 16, 128), (16, 2000, 16, 64)],
        sizes_among(range(4, 17), range(1000, 3000), [8, 12, 16], [64, 128]),
    )
]
