"""The backward pass: a block holds a tile of keys, and takes it through all the queries that see it.

Scores lie as (key, query), so that the gradients of keys and values are products with computed left operands. The
gradient of the queries is summed over blocks, in float32 and in no fixed order. The columns of those sums are
shuffled, so that each lane has whole 16-byte units to write.
"""

from __future__ import annotations

import functools
import math

import hocket as ct
from hocket.ops._attention.forward import Tiles
from hocket.ops._attention.scores import LOG2_E, ScoreFunction, Scores, Scoring, exp2, mask_tile, masked
from hocket.ops._attention.sequences import Batch, exchange


@ct.kernel
def prepare(
    out: ct.Array,
    d_out: ct.Array,
    lse: ct.Array,
    d_lse: ct.Array | None,
    bases: ct.Array,
    deltas: ct.Array,
    sums: ct.Array,
    T: ct.Constant[Tiles],
) -> None:
    """Finds what each row subtracts from its scores and from their gradients, and clears the sums."""
    tile, where = ct.bid(0), (ct.bid(2), ct.bid(1))
    every = Batch()
    both = every.rows(out, *where).load(tile, (T.queries, T.width)).astype(ct.float32)
    delta = ct.sum(both * every.rows(d_out, *where).load(tile, both.shape).astype(ct.float32), 1)
    if d_lse is not None:
        delta -= every.rows(d_lse, *where).load(tile, (T.queries,))
    logs = every.rows(lse, *where).load(tile, (T.queries,))
    every.rows(bases, *where).store(tile, ct.where(logs == -math.inf, math.inf, logs * LOG2_E))
    every.rows(deltas, *where).store(tile, delta)
    every.rows(sums, *where).store(tile, ct.zeros((T.queries, T.depth), ct.float32))


@functools.lru_cache(maxsize=64)
def backward_kernel(function: ScoreFunction | None) -> ct.kernel:
    @ct.kernel
    def attention_backward(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        d_out: ct.Array,
        bases: ct.Array,
        deltas: ct.Array,
        sums: ct.Array,
        d_k: ct.Array,
        d_v: ct.Array,
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        T: ct.Constant[Tiles],
    ) -> None:
        tile, key_head, batch = ct.bid(0), ct.bid(1), ct.bid(2)
        keys = key_batch.rows(k, batch, key_head)
        count = query_batch.rows(q, batch, 0).length
        level = scoring.level(count, keys.length)
        first = tile * T.keys
        start, stop = scoring.queries_seeing(first - level, first + T.keys - 1 - level, count)
        if key_batch.starts is not None:
            stop = ct.where(first < keys.length, stop, 0)

        key = keys.load(tile, (T.keys, T.depth))
        value = key_batch.rows(v, batch, key_head).load(tile, (T.keys, T.width))
        rows = ct.arange(T.keys, dtype=ct.int32)[:, None]
        zeros = ct.zeros((T.keys, T.queries), ct.float32)
        d_key, d_value = ct.zeros(key.shape, ct.float32), ct.zeros(value.shape, ct.float32)
        start, stop = start // T.queries, ct.cdiv(stop, T.queries)
        for step in range(start, stop + (scoring.group - 1) * (stop - start)):  # all heads, so that it never drains
            member = 0 if scoring.group == 1 else (step - start) // (stop - start)
            head, i = key_head * scoring.group + member, step - member * (stop - start)
            query = query_batch.rows(q, batch, head).load(i, (T.queries, T.depth))
            base = query_batch.rows(bases, batch, head).load(i, (T.queries,))[None, :]
            gradient = query_batch.rows(d_out, batch, head).load(i, (T.queries, T.width))
            delta = query_batch.rows(deltas, batch, head).load(i, (T.queries,))[None, :]
            mask = mask_tile(scoring.mask, (batch, head, i, tile), (T.queries, T.keys))
            products = ct.mma(key, query.transpose(), zeros)

            columns = i * T.queries + ct.arange(T.queries, dtype=ct.int32)[None, :]
            place = Scores(scoring, function, batch, head, columns, first, rows, keys.length, level)
            scores = place.of(products)
            shown = masked(scores, None if mask is None else mask.transpose())
            seen_by_all = scoring.keys_seen((i + 1) * T.queries - 1 + level, i * T.queries + level, keys.length)
            if first < seen_by_all[0] or seen_by_all[1] - T.keys < first:
                shown = place.visible(shown)
            weights = exp2(shown * scoring.factor - base)
            if function is not None:  # which may give anything past the last query
                weights = ct.where(columns < count, weights, 0)

            rounded = weights.astype(q.dtype)
            d_weights = ct.mma(value, gradient.transpose(), ct.broadcast_to(-delta, zeros.shape))
            d_value = ct.mma(rounded, gradient, d_value)
            d_scores = weights * d_weights
            if not scoring.is_plain:
                d_scores = ct.where(weights == 0, 0, d_scores * ct.derivative(scores, products))
            d_scores = d_scores.astype(q.dtype)

            d_query = ct.mma(d_scores.transpose(), key, ct.zeros(query.shape, ct.float32))
            d_key = ct.mma(d_scores, query, d_key)
            query_batch.rows(sums, batch, head).add(i, exchange(d_query, 1, 4, 4))

        key_batch.rows(d_k, batch, key_head).store(tile, d_key * scoring.gain)
        key_batch.rows(d_v, batch, key_head).store(tile, d_value)

    return attention_backward


@ct.kernel
def round_sums(sums: ct.Array, d_q: ct.Array, scale: float, SHAPE: ct.Constant[tuple[int, int]]) -> None:
    total = exchange(ct.load(sums, (ct.bid(0), 0), SHAPE), 1, 4, 4)
    ct.store(d_q, (ct.bid(0), 0), (total * scale).astype(d_q.dtype))
