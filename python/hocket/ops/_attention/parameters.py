"""The gradients of what else the scores depend on: sinks, a mask of numbers, and the arrays of a score function."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import hocket as ct
from hocket.ops._attention.backward import RUN, Offsets, weight_gradients
from hocket.ops._attention.exponents import exp2
from hocket.ops._attention.forward import Tiles
from hocket.ops._attention.masks import MaskTile
from hocket.ops._attention.scores import ScoreFunction, Scores, Scoring
from hocket.ops._attention.sequences import Batch


@ct.kernel
def sink_gradients(offsets: Offsets, query_batch: Batch, q: ct.Array, scoring: Scoring, shares: ct.Array) -> None:
    """A sink has no value, so the gradient of its weight is just the delta. `shares` is (sequence, head)."""
    head, batch = ct.bid(0), ct.bid(1)
    sink, total = scoring.sink(head), ct.zeros((RUN,), ct.float32)
    count = query_batch.rows(q, batch, head).length
    for tile in range(ct.cdiv(count, RUN)):
        base, log, delta = offsets.load(query_batch, q, batch, head, tile, RUN)
        terms = exp2(scoring.exponents.bits(sink, base) - log) * delta
        total += ct.where(tile * RUN + ct.arange(RUN, dtype=ct.int32) < count, terms, 0)
    ct.store(shares, (batch, head), ct.sum(total))


@dataclasses.dataclass(frozen=True)
class Sharing:
    """The axes of the scores along which a block takes all the tiles. The grid has the others."""

    sequences: bool
    heads: bool
    queries: bool
    keys: bool


def _own(is_shared: bool, block: Any, count: Any) -> tuple[Any, Any]:
    """The first of a block's places along an axis, and how many it has."""
    return (0, count) if is_shared else (block, 1)


@functools.lru_cache(maxsize=64)
def score_kernel(function: ScoreFunction | None) -> ct.kernel:
    @ct.kernel
    def attention_backward_scores(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        d_out: ct.Array,
        offsets: Offsets,
        d_mask: ct.Array | None,
        totals: tuple[ct.Array | None, ...],
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        T: ct.Constant[Tiles],
        SHARED: ct.Constant[Sharing],
    ) -> None:
        """A block finds the gradients of all the scores that one tile of the mask is added to, and sums them in order.

        Args:
            totals: For each of the function's arrays, if given: what its gradient is added to.
        """
        across = 1 if d_mask is None else ct.cdiv(d_mask.shape[3], T.keys)
        down, column = ct.divmod(ct.bid(0), across)
        first_batch, batches = _own(SHARED.sequences, query_batch.sequence(ct.bid(2)), q.shape[0])
        first_head, heads = _own(SHARED.heads, ct.bid(1), q.shape[-3])
        count = query_batch.rows(q, first_batch, 0).length
        zeros = ct.zeros((T.queries, T.keys), ct.float32)

        def gradients(batch: Any, head: Any, i: Any, j: Any, keys: Any, mask: MaskTile) -> ct.Tile:
            def own(array: ct.Array, shape: tuple[int, ...]) -> ct.Tile:
                return query_batch.rows(array, batch, head).load(i, shape)

            query, gradient = own(q, (T.queries, T.depth)), own(d_out, (T.queries, T.width))
            products = ct.mma(query, keys.keys.load(j, (T.keys, T.depth)).transpose(), zeros)
            d_weights = ct.mma(gradient, keys.values.load(j, (T.keys, T.width)).transpose(), zeros)
            base, log, delta = offsets.load(query_batch, q, batch, head, i, T.queries)
            base, log, delta = base[:, None], log[:, None], delta[:, None]
            rows = i * T.queries + ct.arange(T.queries, dtype=ct.int32)[:, None]
            columns = ct.arange(T.keys, dtype=ct.int32)[None, :]
            place = Scores(scoring, function, batch, head, rows, j * T.keys, columns, keys.length, keys.level)
            scores = place.of(scoring.scaled(products))
            weights = exp2(scoring.exponents.bits(place.visible(mask.applied(scores)), base) - log)
            words = None if scoring.dropout is None else own(scoring.dropout.queries, (T.queries,))[:, None]
            d_weights = weight_gradients(
                d_weights, delta, scoring, words, key_batch.words(scoring, batch, head, j, T.keys)
            )
            d_scores = ct.where((rows < count) & (weights != 0), weights * d_weights, 0)
            for total, array in ct.static_iter(zip(totals, scoring.extras, strict=True)):
                if total is not None:
                    ct.add_gradient(total, scores, d_scores, array)
            return d_scores

        def differentiate(tile: ct.Tile) -> None:
            first_i, rows = _own(SHARED.queries, tile, ct.cdiv(count, T.queries))
            longest = key_batch.rows(k, first_batch, 0).length
            first_j, columns = _own(SHARED.keys, column, ct.cdiv(longest, T.keys))
            total = zeros
            for step in range(batches * heads * rows * columns):
                j, i = first_j + step % columns, first_i + step // columns % rows
                layer, head = ct.divmod(step // (columns * rows), heads)
                batch, head = first_batch + layer, first_head + head
                keys = key_batch.keys(k, v, batch, head // scoring.group, scoring, count)
                start, stop = keys.tiles_seen(i * T.queries, min((i + 1) * T.queries, count) - 1, T.keys)
                mask = MaskTile.at(scoring.mask, batch, head, i, j)
                if (start <= j) & (j < stop) & mask.shows_any:
                    total += gradients(batch, head, i, j, keys, mask)
            if d_mask is not None:
                total = ct.sum(total, 0, keepdims=True) if SHARED.queries else total
                total = ct.sum(total, 1, keepdims=True) if SHARED.keys else total
                ct.store(d_mask, (ct.bid(2), ct.bid(1), tile, column), total.astype(d_mask.dtype)[None, None, :, :])

        if d_mask is None:
            query_batch.deal(differentiate, count, T.queries)
        else:
            differentiate(down)

    return attention_backward_scores
