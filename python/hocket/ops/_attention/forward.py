"""The forward pass: a block takes a tile of queries through all the keys that they see."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import hocket as ct
from hocket.ops._attention.scores import LOG2_E, ScoreFunction, Scores, Scoring, exp2, mask_tile, masked
from hocket.ops._attention.sequences import ZERO, Batch, exchange

LOWEST = -3.4e38


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    depth: int  # of queries and keys
    width: int  # of values
    turned: bool = False  # the values come from `turn_values`


def weigh(scores: ct.Tile, factor: Any, base: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
    """The weights 2^(scores * factor - base), the new base of each row, and what earlier weights shrink by.

    A base need not be the row's maximum. It stays until a weight would pass 2^8, so most steps shrink nothing. With 8
    bits it starts lower, which keeps small weights from vanishing.
    """
    top = ct.max(scores, 1, keepdims=True) * factor
    moves = top > base + 8
    moved = ct.where(moves, top - 6 if dtype.bitwidth == 8 else top, base)
    shrink = ct.where(moves & (base > LOWEST), exp2(base - moved), 1)
    return exp2(scores * factor - moved), moved, shrink


@functools.lru_cache(maxsize=64)
def forward_kernel(function: ScoreFunction | None, warp_groups: int | None) -> ct.kernel:
    @ct.kernel
    def attention(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        out: ct.Array,
        lse: ct.Array | None,
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        stacked: int | None,
        splits: int | None,
        T: ct.Constant[Tiles],
    ) -> None:
        """Args:
        stacked: If given, the rows of `q` are those of a whole group of heads, with so many for each.
        splits: If given, so many blocks share the keys, and `out` and `lse` have a sequence for each.
        """
        tile, head = ct.bid(0), ct.bid(1)
        batch = ct.bid(2) if splits is None else ct.bid(2) // splits
        key_head = head // scoring.group if stacked is None else head
        queries = query_batch.rows(q, batch, head)
        keys, values = key_batch.rows(k, batch, key_head), key_batch.rows(v, batch, key_head)

        first: ct.Tile | int = tile * T.queries
        rows = first + ct.arange(T.queries, dtype=ct.int32)[:, None]
        if stacked is None:
            heads, count, last = head, queries.length, min(first + T.queries, queries.length) - 1
        else:
            heads, rows = head * scoring.group + rows // stacked, rows % stacked
            count, first, last = stacked, 0, stacked - 1
        level = scoring.level(count, keys.length)
        start, stop = scoring.keys_seen(first + level, last + level, keys.length)
        start, stop = start // T.keys, ct.cdiv(stop, T.keys)
        if query_batch.starts is not None:
            stop = ct.where(first < count, stop, 0)
        if splits is not None:
            ct.grid_dependency_control_launch_dependents()
            share = ct.cdiv(max(stop - start, 0), splits)
            start += ct.bid(2) % splits * share
            stop = min(stop, start + share)

        query = queries.load(tile, (T.queries, T.depth))
        columns = ct.arange(T.keys, dtype=ct.int32)[None, :]
        base = ct.full((T.queries, 1), 0 if scoring.is_bounded else LOWEST, ct.float32)
        total = ct.zeros((T.queries, 1), ct.float32)
        acc = ct.zeros((T.queries, T.width), ct.float32)
        for j in range(start, stop):
            key = keys.load(j, (T.keys, T.depth))
            products = ct.mma(query, key.transpose(), ct.zeros((T.queries, T.keys), ct.float32))
            place = Scores(scoring, function, batch, heads, rows, j * T.keys, columns, keys.length, level)
            mask = mask_tile(scoring.mask, (batch, head, tile, j), (T.queries, T.keys))
            scores = place.visible(masked(place.of(products), mask))
            if scoring.is_bounded:
                weights = exp2(scores * scoring.factor)
                shrink: ct.Tile | int = 1
            else:
                weights, base, shrink = weigh(scores, scoring.factor, base, v.dtype)
            total = total * shrink + ct.sum(weights, 1, keepdims=True)
            weights = (exchange(weights, 1, 2, 4) if T.turned else weights).astype(v.dtype)
            value = values.load(j, (T.keys, T.width))
            acc = ct.mma(weights, value, acc * shrink, use_fast_acc=v.dtype.bitwidth == 8)

        inverse = ct.truediv(1, total, rounding_mode=ct.RoundingMode.APPROX)
        query_batch.rows(out, ct.bid(2), head).store(tile, acc * ct.where(total == 0, 0, inverse))
        if lse is not None:
            query_batch.rows(lse, ct.bid(2), head).store(tile, ((base + ct.log2(total)) / LOG2_E).reshape(T.queries))

    return attention.replace_hints(schedule=ct.Schedule(warp_groups=warp_groups))


@ct.kernel
def turn_values(v: ct.Array, turned: ct.Array, SHAPE: ct.Constant[tuple[int, int]]) -> None:
    """Copies 8-bit values into the form that wgmma reads: keys contiguous, in the order in which lanes hold weights."""
    where = ct.bid(2), ct.bid(1)
    Batch().rows(turned, *where).store(ct.bid(0), exchange(Batch().rows(v, *where).load(ct.bid(0), SHAPE), 0, 2, 4))


@ct.kernel
def merge(
    parts: ct.Array,
    part_lse: ct.Array,
    out: ct.Array,
    lse: ct.Array | None,
    SPLITS: ct.Constant[int],
    WIDTH: ct.Constant[int],
) -> None:
    """Weighs the results of the splits, which are (sequence, split, row, ...), by their shares of the softmax."""
    row, batch = ct.bid(0), ct.bid(1)
    ct.grid_dependency_control_wait()
    logs = ct.load(part_lse, (batch, 0, row), (1, SPLITS, 1), padding_mode=ct.PaddingMode.NEG_INF)
    values = ct.load(parts, (batch, 0, row, 0), (1, SPLITS, 1, WIDTH), padding_mode=ZERO).reshape((SPLITS, WIDTH))
    top = ct.maximum(ct.max(logs), LOWEST)
    weights = ct.exp(logs - top).reshape((SPLITS, 1))
    total = ct.sum(weights)
    merged = ct.sum(values * weights, 0) * ct.where(total == 0, 0, 1 / total)
    ct.store(out, (batch, row, 0), merged.astype(out.dtype).reshape((1, 1, WIDTH)))
    if lse is not None:
        ct.store(lse, (batch, row), top + ct.log(total))
