"""Attention over a sequence that is sharded across processes.

Queries stay where they are, and keys and values go round a ring. At each step a process attends to the keys that it
holds while the next ones are on their way, and merges the result into its own by their sums of weights. The backward
pass goes round once more. Given the whole row's sum, each step's gradients are plain terms of a sum, and the sums
for keys and values travel one step behind them, until they are home.

A shard is one or two chunks of the sequence. Under a causal mask, the process with the last chunk would do the most
work while the others wait. With chunks i and 2n - 1 - i, each of n processes does the same at every step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.distributed as dist

import hocket as ct
from hocket.ops._arrays import dtype_name
from hocket.ops._attention.exponents import LOWEST, exp2
from hocket.ops._attention.forward import normalized
from hocket.ops._elementwise import elementwise, widened
from hocket.torch._library import autocast_input
from hocket.torch._ops import attending


def _shares(base: ct.Tile, total: ct.Tile, other_base: ct.Tile, other_total: ct.Tile) -> tuple[ct.Tile, ...]:
    """What each of two results counts for, and then the base and the total of both."""
    top = ct.maximum(ct.maximum(base, other_base), LOWEST)
    mine, theirs = total * exp2(base - top), other_total * exp2(other_base - top)
    return normalized(mine, mine + theirs), normalized(theirs, mine + theirs), top, mine + theirs


def _blend(out: ct.Tile, other: ct.Tile, mine: ct.Tile, theirs: ct.Tile) -> tuple[ct.Tile]:
    return (widened(out) * mine + widened(other) * theirs,)


def _merge(merged: tuple[Any, ...] | None, out: Any, _: Any, *statistics: Any) -> tuple[Any, ...]:
    if merged is None:
        return out, *statistics
    mine, theirs, *of_both = elementwise(_shares, (*merged[1:], *statistics), ["float32"] * 4)
    return *elementwise(_blend, (merged[0], out, mine[..., None], theirs[..., None]), ["float32"]), *of_both


def _add(total: ct.Tile, term: ct.Tile) -> tuple[ct.Tile]:
    return (total + widened(term),)


@dataclasses.dataclass(frozen=True)
class _Ring:
    group: Any
    is_causal: bool
    is_zigzag: bool
    options: dict[str, Any]

    @property
    def size(self) -> int:
        return int(dist.get_world_size(self.group))

    def neighbour(self, distance: int) -> int:
        return int(dist.get_rank(self.group) + distance) % self.size

    def chunks(self, x: Any, axis: int = -2) -> list[Any]:
        return list(x.tensor_split(2 if self.is_zigzag else 1, axis))

    def pairs(self, step: int) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
        """Which chunk of queries sees which chunk of the keys that are here at this step, and with which options."""
        own, held = (
            (rank, 2 * self.size - 1 - rank) if self.is_zigzag else (rank,)
            for rank in (self.neighbour(0), self.neighbour(-step))
        )
        for i, queries in enumerate(own):
            for j, keys in enumerate(held):
                if keys <= queries or not self.is_causal:
                    yield i, j, attending.flattened(is_causal=self.is_causal and keys == queries, **self.options)

    def passed_on(self, tensors: list[Any]) -> Iterator[Any]:
        """Starts to send tensors to the next process. The result waits for those of the one before, as it is read.

        Gloo cannot send GPU tensors from one process to another, but every backend has this collective.
        """
        transfers = []
        for x in tensors:
            sent, received = x.contiguous().view(-1), x.new_empty(x.shape)
            sizes = ([x.numel() * (rank == self.neighbour(way)) for rank in range(self.size)] for way in (-1, 1))
            work = dist.all_to_all_single(received.view(-1), sent, *sizes, group=self.group, async_op=True)
            transfers.append((work, received))
        return ((work.wait(), received)[1] for work, received in transfers)

    def steps(self, key: Any, value: Any) -> Iterator[tuple[int, list[Any], list[Any]]]:
        for step in range(self.size):
            coming = self.passed_on([key, value]) if step + 1 < self.size else (key, value)
            yield step, self.chunks(key), self.chunks(value)
            key, value = coming


def _whole(chunks: list[Any], dtype: Any, axis: int = -2) -> Any:
    return torch.cat([x.to(dtype) for x in chunks], axis)


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, ring: _Ring) -> Any:
        queries = ring.chunks(query)
        totals: list[Any] = [None] * len(queries)
        for step, keys, values in ring.steps(key, value):
            for i, j, options in ring.pairs(step):
                totals[i] = _merge(totals[i], *attending.forward(queries[i], keys[j], values[j], *options))
        outs, *statistics = map(list, zip(*totals, strict=True))
        out = _whole(outs, torch.bfloat16 if query.itemsize == 1 else query.dtype)
        ctx.save_for_backward(query, key, value, out, *(_whole(x, torch.float32, -1) for x in statistics))
        ctx.ring = ring
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_out: Any) -> tuple[Any, ...]:
        ring, (query, key, value, out, *statistics) = ctx.ring, ctx.saved_tensors
        queries, d_outs = ring.chunks(query), ring.chunks(d_out)
        kept = list(zip(ring.chunks(out), *(ring.chunks(x, -1) for x in statistics), strict=True))

        def zeros(x: Any) -> list[Any]:
            return [chunk.new_zeros(chunk.shape, dtype=torch.float32) for chunk in ring.chunks(x)]

        d_queries, coming, count = zeros(query), iter(zeros(key) + zeros(value)), len(queries)
        for step, keys, values in ring.steps(key, value):
            terms = [
                (i, j, attending.backward(d_outs[i], [], None, *kept[i], queries[i], keys[j], values[j], *options))
                for i, j, options in ring.pairs(step)
            ]
            sums = list(coming)
            for i, j, found in terms:
                for totals, k, term in zip((d_queries, sums, sums), (i, j, count + j), found, strict=True):
                    (totals[k],) = elementwise(_add, (totals[k], term), ["float32"])
            coming = ring.passed_on(sums)
        sums = list(coming)
        return *(_whole(x, query.dtype) for x in (d_queries, sums[:count], sums[count:])), None


def ring_attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    group: Any = None,
    is_causal: bool = False,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
) -> Any:
    """This process's shard of `ops.attention`, from its shards of the queries, keys and values.

    Every process of the group calls it, with tensors of the same shapes: (..., head, position, size).

    Args:
        group: A process group. The default is the world.
        layout: With "contiguous", process i of n has the i-th of n chunks of the sequence. With "zigzag" it has chunks
            i and 2n - 1 - i of 2n, one after the other, which balances causal work.
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, torch.Tensor) or hasattr(x, "placements") or x.ndim < 2:
            raise TypeError(
                f"ring_attention: {name} must be a local tensor of two or more axes, not {type(x).__name__}"
            )
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f"ring_attention: layout must be 'contiguous' or 'zigzag', not {layout!r}")
    queries, keys = query.shape[-2], key.shape[-2]
    if is_causal and queries != keys:
        raise ValueError(f"ring_attention: is_causal needs as many queries as keys, not {queries} and {keys}")
    if layout == "zigzag" and (queries % 2 or keys % 2):
        raise ValueError(f"ring_attention: a zigzag shard needs an even length, not {queries} and {keys}")
    if query.itemsize == 1 and torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        raise NotImplementedError(f"ring_attention: {dtype_name(query.dtype)} has no backward pass; detach the inputs")
    options = {"scale": scale, "enable_gqa": enable_gqa, "softcap": softcap}
    ring = _Ring(group, bool(is_causal), layout == "zigzag" and bool(is_causal), options)
    return _RingAttention.apply(*(autocast_input(x) for x in (query, key, value)), ring)
