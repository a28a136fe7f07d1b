"""The forward pass: a block takes a tile of queries through all the keys that they see."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import hocket as ct
from hocket.ops._attention.exponents import LOWEST, Exponents, exp2
from hocket.ops._attention.masks import MaskTile
from hocket.ops._attention.scores import ScoreFunction, Scores, Scoring
from hocket.ops._attention.sequences import ZERO, Batch, GroupedRows, Rows


@dataclasses.dataclass(frozen=True)
class Tiles:
    queries: int
    keys: int
    depth: int  # of queries and keys
    width: int  # of values
    heads: int = 1  # of one group, to which the queries belong in equal shares
    keeps_bases: bool = False  # see `weigh_by_old_bases`

    @property
    def positions(self) -> int:
        return self.queries // self.heads


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Arrays with a float32 for each query, or None where that is not wanted.

    Attributes:
        lse: The log-sum-exp of its scores.
        bases, totals: What was subtracted from its exponents, and the sum of its weights. They hold what the
            log-sum-exp of large scores has rounded away.
    """

    lse: Any = None
    bases: Any = None
    totals: Any = None

    def store(self, rows: Any, tile: Any, exponents: Exponents, base: ct.Tile, total: ct.Tile) -> None:
        if self.lse is not None:
            rows(self.lse).store(tile, exponents.log_sum_exp(base, total).reshape(-1))
        if self.bases is not None:
            rows(self.bases).store(tile, base.reshape(-1))
            rows(self.totals).store(tile, total.reshape(-1))


def _base_of(scores: ct.Tile, exponents: Exponents, dtype: ct.DType) -> ct.Tile:
    """In float16 the largest weight starts at 2^6, which keeps many small ones from vanishing beside it."""
    top = exponents.base_for(ct.max(scores, 1, keepdims=True))
    return top - 6 / exponents.unit if dtype == ct.float16 else top


def _weights(scores: ct.Tile, exponents: Exponents, base: ct.Tile) -> ct.Tile:
    return exp2(exponents.bits(scores, ct.maximum(base, LOWEST)))


def weigh(scores: ct.Tile, exponents: Exponents, base: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
    """The weights, the new base of each row, and what earlier weights shrink by.

    A base need not be the row's maximum. It stays until the weights have grown 2^8 times, so most steps shrink nothing.
    """
    top = _base_of(scores, exponents, dtype)
    rise = top - base
    moves = rise > 8 / exponents.unit
    moved = ct.where(moves, top, base)
    shrink = ct.where(moves & (base > -math.inf), exponents.ratio(-abs(rise)), 1)
    return _weights(scores, exponents, moved), moved, shrink


def weigh_by_old_bases(scores: ct.Tile, exponents: Exponents, base: ct.Tile, dtype: ct.DType) -> tuple[ct.Tile, ...]:
    """The same with rounded weights, and then their sums. Most steps need no maximum.

    A row keeps its base while a step's weights add up to no more than float16 could hold. The compiler skips the other
    side of each `where`, in a warp that has no row for it.
    """
    weights = _weights(scores, exponents, base)
    rounded, sums = weights.astype(dtype), ct.sum(weights, 1, keepdims=True)
    moves = (base == -math.inf) | (sums > 2.0**15)
    moved = ct.where(moves, _base_of(scores, exponents, dtype), base)
    shrink = ct.where(moves, ct.where(base > -math.inf, exponents.ratio(base - moved), 1), 1)
    weights = _weights(scores, exponents, moved)
    rounded = ct.where(moves, weights.astype(dtype), rounded)
    return rounded, moved, shrink, ct.where(moves, ct.sum(weights, 1, keepdims=True), sums)


def normalized(sums: ct.Tile | float, total: ct.Tile) -> ct.Tile:
    return ct.mul(sums, ct.where(total == 0, 0, ct.truediv(1, total, rounding_mode=ct.RoundingMode.APPROX)))


@functools.lru_cache(maxsize=64)
def forward_kernel(function: ScoreFunction | None, schedule: ct.Schedule | None) -> ct.kernel:
    @ct.kernel(schedule=schedule)
    def attention(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        out: ct.Array,
        statistics: Statistics,
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        stacked: int | None,
        splits: int | None,
        T: ct.Constant[Tiles],
    ) -> None:
        """Args:
        stacked: If given, the rows of `q` are those of a whole group of heads, with so many for each.
        splits: If given, so many blocks share the keys, and the results have a sequence for each.
        """
        head, part = ct.bid(1), query_batch.sequence(ct.bid(2))
        batch = part if splits is None else part // splits
        key_head = head // (scoring.group // T.heads) if stacked is None else head
        queries = query_batch.rows(q, batch, head)
        count = queries.length if stacked is None else stacked
        keys = key_batch.keys(k, v, batch, key_head, scoring, count)
        # Sums of 8-bit products keep 13 bits, which is too few for a row of weights.
        dtype = ct.float16 if v.dtype.bitwidth == 8 else v.dtype

        # No other block reads these queries. Where they are as many as the keys, they would push those out of L2.
        # Beside more than two warp groups, the producer has no registers for a policy.
        eviction = ct.Eviction.FIRST if scoring.group == 1 and T.queries <= 128 else ct.Eviction.NORMAL

        def results(array: ct.Array) -> GroupedRows:
            return GroupedRows(query_batch.rows(array, part, head), T.heads)

        def attend(tile: ct.Tile) -> None:
            first: ct.Tile | int = tile * T.positions
            at = ct.arange(T.queries, dtype=ct.int32)[:, None]
            heads, rows = (
                (head, first + at) if T.heads == 1 else (head * T.heads + at // T.positions, first + at % T.positions)
            )
            if stacked is None:
                last = min(first + T.positions, count) - 1
            else:
                heads, rows = head * scoring.group + rows // stacked, rows % stacked
                first, last = 0, stacked - 1
            start, stop = keys.tiles_seen(first, last, T.keys)
            if splits is not None:
                ct.grid_dependency_control_launch_dependents()
                share = ct.cdiv(max(stop - start, 0), splits)
                start += part % splits * share
                stop = min(stop, start + share)
            steps = stop - start
            if splits is None and scoring.mask is None and query_batch.starts is None:
                steps = max(steps, 1)  # a step that sees nothing does no harm, and the loop needs no branch around it

            query = GroupedRows(queries, T.heads).load(tile, (T.queries, T.depth), eviction)
            dropout = scoring.dropout
            words = (
                None
                if dropout is None
                else query_batch.rows(dropout.queries, batch, head).load(tile, (T.queries,))[:, None]
            )
            columns = ct.arange(T.keys, dtype=ct.int32)[None, :]
            base = ct.full((T.queries, 1), -math.inf, ct.float32)
            total = ct.zeros((T.queries, 1), ct.float32)
            acc = ct.zeros((T.queries, T.width), ct.float32)
            for step in range(steps):
                j = start + step
                mask = MaskTile.at(scoring.mask, batch, head * T.heads, tile, j)
                if not mask.shows_any:
                    continue
                key, value = keys.load(j, T.keys, T.depth, T.width)
                products = ct.mma(query, key.transpose(), ct.zeros((T.queries, T.keys), ct.float32))
                place = Scores(scoring, function, batch, heads, rows, j * T.keys, columns, keys.length, keys.level)
                scores = mask.applied(place.of(scoring.scaled(products)))
                if keys.hides_any(first, last, j * T.keys, T.keys):
                    scores = place.visible(scores)
                if T.keeps_bases:
                    weights, base, shrink, sums = weigh_by_old_bases(scores, scoring.exponents, base, dtype)
                else:
                    weights, base, shrink = weigh(scores, scoring.exponents, base, dtype)
                    sums = ct.sum(weights, 1, keepdims=True)
                total = total * shrink + sums
                if dropout is not None:
                    weights = ct.where(
                        dropout.keeps(words, key_batch.words(scoring, batch, head, j, T.keys)), weights, 0
                    )
                weights = weights.astype(dtype)
                # In float32, the weights' own errors dwarf those of the faster split.
                acc = ct.mma(weights, value.astype(dtype), acc * shrink, use_fast_acc=dtype == ct.float32)

            base, total, gain = scoring.with_sinks(heads, base, total) if splits is None else (base, total, 1.0)
            gain = gain if dropout is None else gain * dropout.gain
            results(out).store(tile, acc * normalized(gain, total))
            statistics.store(results, tile, scoring.exponents, base, total)

        query_batch.deal(attend, count, T.positions)

    return attention


@ct.kernel
def widen(v: ct.Array, wide: ct.Array, SHAPE: ct.Constant[tuple[int, int]]) -> None:
    where = ct.bid(2), ct.bid(1)
    Rows(wide, where).store(ct.bid(0), Rows(v, where).load(ct.bid(0), SHAPE))


@ct.kernel
def merge(
    parts: ct.Array,
    of_parts: Statistics,
    out: ct.Array,
    statistics: Statistics,
    scoring: Scoring,
    queries: int,
    SPLITS: ct.Constant[int],
    WIDTH: ct.Constant[int],
) -> None:
    """Weighs the results of the splits, which are (sequence, split, row, ...), by their shares of the softmax.

    Each head has so many `queries` among the rows.
    """
    row, batch = ct.bid(0), ct.bid(1)
    ct.grid_dependency_control_wait()
    bases = ct.load(of_parts.bases, (batch, 0, row), (1, SPLITS, 1), padding_mode=ct.PaddingMode.NEG_INF)
    totals = ct.load(of_parts.totals, (batch, 0, row), (1, SPLITS, 1), padding_mode=ZERO)
    values = ct.load(parts, (batch, 0, row, 0), (1, SPLITS, 1, WIDTH), padding_mode=ZERO).reshape((SPLITS, WIDTH))
    base = ct.maximum(ct.max(bases), LOWEST)
    weights = (totals * scoring.exponents.ratio(bases - base)).reshape((SPLITS, 1))
    base, total, shrink = scoring.with_sinks(row // queries, base, ct.sum(weights))
    Rows(out, (batch,)).store(row, ct.sum(values * normalized(weights * shrink, total), 0, keepdims=True))
    statistics.store(lambda array: Rows(array, (batch,)), row, scoring.exponents, base, total)
