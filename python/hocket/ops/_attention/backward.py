"""The backward pass: a block holds a tile of keys, and takes it through all the queries that see it.

Scores lie as (key, query), so that the gradients of keys and values are products with computed left operands. The
gradient of the queries is summed over blocks, in float32 and in no fixed order. For a fixed order, or where clearing
and rounding those sums would take longer, another kernel finds it from the scores anew. That one runs first, and
where it has room, finds each query's offsets too.

A block goes from the last queries to the first, and takes all heads of a group at each. So the blocks of one head of
keys keep pace with each other, even under a causal mask, and share what they read in L2.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import hocket as ct
from hocket.ops._attention.exponents import exp2
from hocket.ops._attention.forward import Statistics, Tiles
from hocket.ops._attention.masks import MaskTile
from hocket.ops._attention.scores import ScoreFunction, Scores, Scoring
from hocket.ops._attention.sequences import Batch, Rows, exchange

_SMALL = 256  # a base up to this loses nothing much when a logarithm is added to it
RUN = 128  # positions, which every tile of queries divides


@dataclasses.dataclass(frozen=True)
class Offsets:
    """Arrays of what each query subtracts. Each packed sequence starts a `RUN` of its own, as TMA needs.

    Attributes:
        bases, logs: From its exponents, one after the other.
        deltas: From the gradients of its weights. They are negated, so that a product can start from them.
        has_bases: If given, small bases have been added to the logs, and this says which tiles have any other.
        tile: The queries in each of those.
    """

    bases: ct.Array
    logs: ct.Array
    deltas: ct.Array
    has_bases: ct.Array | None
    tile: ct.Constant[int]

    def rows(self, array: Any, query_batch: Batch, q: ct.Array, batch: Any, head: Any, each: int = 1) -> Rows:
        """Of one of the arrays, which has a number for `each` so many queries."""
        if query_batch.starts is None:
            return Rows(array, (batch, head))
        return Rows(array, (head,), (query_batch.span(batch, q.shape[1])[0] // RUN + batch + 1, RUN // each))

    def load(self, query_batch: Batch, q: ct.Array, batch: Any, head: Any, tile: Any, size: int) -> tuple[ct.Tile, ...]:
        """The bases, the logs and the deltas of a tile."""
        arrays = self.bases, self.logs, self.deltas
        return tuple(self.rows(x, query_batch, q, batch, head).load(tile, (size,)) for x in ct.static_iter(arrays))


@dataclasses.dataclass(frozen=True)
class Results:
    """Those of the forward pass, and the gradient of its log-sum-exp."""

    out: ct.Array
    statistics: Statistics
    d_lse: ct.Array | None

    def find_offsets(
        self, offsets: Offsets, query_batch: Batch, batch: Any, head: Any, tile: Any, delta: ct.Tile
    ) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
        """Stores those of a tile of queries, and gives them. `delta` sums each row of `out * d_out`."""

        def given(array: ct.Array) -> ct.Tile:
            return query_batch.rows(array, batch, head).load(tile, delta.shape)

        def found(array: ct.Array, each: int = 1) -> Rows:
            return offsets.rows(array, query_batch, self.out, batch, head, each)

        base, total, delta = given(self.statistics.bases), given(self.statistics.totals), -delta
        if self.d_lse is not None:  # that of a log-sum-exp of -inf is often NaN
            delta += ct.where(total == 0, 0, given(self.d_lse))
        base, log = ct.where(total == 0, 0, base), ct.where(total == 0, math.inf, ct.log2(total))
        if offsets.has_bases is not None:
            is_large = abs(base) > _SMALL
            base, log = ct.where(is_large, base, 0), ct.where(is_large, log, base + log)
            flags = ct.max(is_large.astype(ct.int32).reshape((-1, offsets.tile)), 1)
            found(offsets.has_bases, offsets.tile).store(tile, flags)
        found(offsets.bases).store(tile, base)
        found(offsets.logs).store(tile, log)
        found(offsets.deltas).store(tile, delta)
        return base, log, delta


@dataclasses.dataclass(frozen=True)
class Order:
    """For tiles of uneven work. The grid is (head of a team, tile, team), so the longest blocks of a team start first.

    A team has few enough heads for L2 to hold what they read. Only the first team may be short of some.

    Attributes:
        heads: Of each sequence.
        idle: The places of that team that have no head.
    """

    heads: int
    idle: int

    def place(self) -> tuple[Any, Any, Any]:
        """This block's tile, head and sequence. An idle one gets a tile past the end."""
        number = ct.bid(2) * ct.num_blocks(0) + ct.bid(0) - self.idle
        sequence, head = ct.divmod(ct.maximum(number, 0), self.heads)
        return ct.num_blocks(1) if number < 0 else ct.bid(1), head, sequence


def weight_gradients(products: ct.Tile, delta: ct.Tile, scoring: Scoring, of_queries: Any, of_keys: Any) -> ct.Tile:
    """From the products of values and the output's gradient, and the words of dropout."""
    if scoring.dropout is None:
        return products + delta
    return ct.fma(products, ct.where(scoring.dropout.keeps(of_queries, of_keys), scoring.dropout.gain, 0), delta)


def product_gradients(
    weights: ct.Tile, d_weights: ct.Tile, scores: ct.Tile, scaled: ct.Tile, scoring: Scoring
) -> ct.Tile:
    """But for the factor `scoring.scale`."""
    d_scores = weights * d_weights
    return d_scores if scoring.is_plain else ct.where(weights == 0, 0, d_scores * scoring.slope(scores, scaled))


def _from_last(axis: int) -> ct.Tile:
    """A kernel that goes this way ends where the next one starts, and starts where the last one ended: in L2."""
    return ct.num_blocks(axis) - 1 - ct.bid(axis)


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Finds the offsets, and clears the sums."""

    results: Results
    d_out: ct.Array
    offsets: Offsets
    sums: ct.Array | None
    query_batch: Batch

    def of(self, batch: Any, head: Any, tile: Any, T: Tiles) -> None:
        out = self.query_batch.rows(self.results.out, batch, head).load(tile, (T.queries, T.width))
        gradient = self.query_batch.rows(self.d_out, batch, head).load(tile, out.shape)
        if self.sums is not None:
            self.query_batch.rows(self.sums, batch, head).store(tile, ct.zeros((T.queries, T.depth), ct.float32))
        delta = ct.sum(out.astype(ct.float32) * gradient.astype(ct.float32), 1)
        self.results.find_offsets(self.offsets, self.query_batch, batch, head, tile, delta)


@ct.kernel
def prepare(work: Preparation, heads: int, T: ct.Constant[Tiles]) -> None:
    """Takes only so many `heads`, counted through the sequences."""
    ct.grid_dependency_control_launch_dependents()
    head, layer = _from_last(1), _from_last(2)
    if layer * ct.num_blocks(1) + head < heads:
        batch = work.query_batch.sequence(layer)
        length = work.query_batch.rows(work.d_out, batch, head).length
        work.query_batch.deal(lambda tile: work.of(batch, head, tile, T), length, T.queries)


@ct.kernel(schedule=ct.Schedule(warp_groups=8))
def prepare_beside(work: Preparation, first: int, T: ct.Constant[Tiles]) -> None:
    """A few blocks take the heads from the `first` on. The other SMs start on those before it meanwhile."""
    ct.grid_dependency_control_launch_dependents()
    sequences, heads, length, _ = work.d_out.shape
    tiles = ct.cdiv(length, T.queries)
    for number in range(first * tiles + ct.bid(0), sequences * heads * tiles, ct.num_blocks(0)):
        batch, head = ct.divmod(number // tiles, heads)
        work.of(batch, head, number % tiles, T)


@functools.lru_cache(maxsize=64)
def backward_kernel(function: ScoreFunction | None, schedule: ct.Schedule | None) -> ct.kernel:
    @ct.kernel(schedule=schedule)
    def attention_backward(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        d_out: ct.Array,
        offsets: Offsets,
        sums: ct.Array | None,
        d_k: ct.Array,
        d_v: ct.Array,
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        splits: int | None,
        order: Order | None,
        prepared: int | None,
        T: ct.Constant[Tiles],
        IS_FRUGAL: ct.Constant[bool],
    ) -> None:
        """Args:
        splits: If given, so many blocks take turns at the steps, and `d_k` and `d_v` have a head for each.
        order: If not given, the grid is (tile, head, sequence).
        prepared: If given, the blocks past so many heads of keys, through the sequences, await the kernel before.
        IS_FRUGAL: The weights are kept only as they are rounded for their product, which saves registers.
        """
        own_tile, own_head, layer = (ct.bid(0), ct.bid(1), ct.bid(2)) if order is None else order.place()
        batch, sharers = key_batch.sequence(layer), 1 if splits is None else splits
        key_head, part = own_head // sharers, own_head % sharers
        if prepared is not None:
            if layer * k.shape[-3] + key_head >= prepared:
                ct.grid_dependency_control_wait()
            ct.grid_dependency_control_launch_dependents()
        queries, gradients, d_queries = query_batch.all_rows((q, d_out, sums), batch, 0)
        count, of_offsets = queries.length, offsets.rows(offsets.bases, query_batch, q, batch, 0)
        flags = offsets.rows(offsets.has_bases, query_batch, q, batch, 0, offsets.tile)
        keys = key_batch.keys(k, v, batch, key_head, scoring, count)
        d_keys, d_values = key_batch.all_rows((d_k, d_v), batch, own_head)
        level, exponents, dropout = keys.level, scoring.exponents, scoring.dropout

        def across(array: ct.Array, head: ct.Tile, i: ct.Tile) -> ct.Tile:
            return dataclasses.replace(of_offsets, array=array).of_head(head).load(i, (T.queries,))[None, :]

        def differentiate(tile: ct.Tile) -> None:
            first = tile * T.keys
            start, stop = keys.tiles_seeing(first, first + T.keys - 1, count, T.queries)
            # Packed keys need no test, but then the producer would keep the places of the first step, and spill.
            if key_batch.is_cache or key_batch.starts is not None or order is not None:
                stop = ct.where(first < keys.length, stop, 0)
            key, value = keys.keys.load(tile, (T.keys, T.depth)), keys.values.load(tile, (T.keys, T.width))
            rows = ct.arange(T.keys, dtype=ct.int32)[:, None]
            zeros = ct.zeros((T.keys, T.queries), ct.float32)
            d_key, d_value = ct.zeros(key.shape, ct.float32), ct.zeros(value.shape, ct.float32)
            for turn in range(ct.cdiv(scoring.group * (stop - start) - part, sharers)):
                step = turn * sharers + part
                head, i = (
                    key_head * scoring.group + step % scoring.group,
                    stop - 1 - step // scoring.group,
                )
                mask = MaskTile.at(scoring.mask, batch, head, i, tile)
                if not mask.shows_any:
                    continue
                query = queries.of_head(head).load(i, (T.queries, T.depth))
                base, log = across(offsets.bases, head, i), across(offsets.logs, head, i)
                has_bases = flags.array is not None and ct.load(flags.array, flags.of_head(head).index(i, 1), ()) != 0
                gradient = gradients.of_head(head).load(i, (T.queries, T.width))
                delta = across(offsets.deltas, head, i)
                products = ct.mma(key, query.transpose(), zeros)

                columns = i * T.queries + ct.arange(T.queries, dtype=ct.int32)[None, :]
                place = Scores(scoring, function, batch, head, columns, first, rows, keys.length, level)
                scaled = scoring.scaled(products)
                scores = place.of(scaled)
                shown = mask.applied(scores, is_transposed=True)
                if keys.hides_any(i * T.queries, (i + 1) * T.queries - 1, first, T.keys) | has_bases:
                    shown = place.visible(shown)
                    if has_bases:
                        shown = exponents.bits(shown, base) * (1 / scoring.factor)
                if offsets.has_bases is None:
                    weights = exp2(exponents.bits(shown, base) - log)
                else:
                    weights = exp2(ct.fma(shown, scoring.factor, -log))
                if function is not None:  # which may give anything past the last query
                    weights = ct.where(columns < count, weights, 0)

                if dropout is None:
                    rounded = weights.astype(q.dtype)
                    d_weights = ct.mma(value, gradient.transpose(), ct.broadcast_to(delta, zeros.shape))
                    d_value = ct.mma(rounded, gradient, d_value)
                    weights = rounded.astype(ct.float32) if IS_FRUGAL else weights
                else:  # the sign of a weight says whether it stays, which takes no registers
                    of_keys = key_batch.words(scoring, batch, head, tile, T.keys).transpose()
                    of_queries = query_batch.rows(dropout.queries, batch, head).load(i, (T.queries,))[None, :]
                    signed = ct.where(dropout.keeps(of_queries, of_keys), weights, -weights)
                    rounded = ct.maximum(signed, 0, propagate_nan=True).astype(q.dtype)
                    d_weights = ct.mma(value, gradient.transpose(), zeros)
                    d_value = ct.mma(rounded, gradient, d_value)
                    weights, d_weights = abs(signed), ct.fma(d_weights, ct.where(signed > 0, dropout.gain, 0), delta)
                d_scores = product_gradients(weights, d_weights, scores, scaled, scoring).astype(q.dtype)

                if sums is not None:
                    d_query = ct.mma(d_scores.transpose(), key, ct.zeros(query.shape, ct.float32))
                d_key = ct.mma(d_scores, query, d_key)
                if d_queries is not None:
                    d_queries.of_head(head).add(i, exchange(d_query))

            d_keys.store(tile, d_key * scoring.scale)
            d_values.store(tile, d_value if dropout is None else d_value * dropout.gain)

        if order is None:
            key_batch.deal(differentiate, keys.length, T.keys)
        else:
            differentiate(own_tile)

    return attention_backward


@ct.kernel
def round_sums(sums: ct.Array, d_q: ct.Array, scale: float, SHAPE: ct.Constant[tuple[int, int]]) -> None:
    ct.grid_dependency_control_wait()
    total = exchange(ct.load(sums, (_from_last(0), 0), SHAPE))
    ct.store(d_q, (_from_last(0), 0), (total * scale).astype(d_q.dtype))


@dataclasses.dataclass(frozen=True)
class Unrounded:
    """The gradient of the queries as `round_sums` would find it, for a caller whose next kernel reads it anyway.

    Attributes:
        sums: (sequence, position, head, depth).
    """

    sums: ct.Array
    scale: float
    depth: ct.Constant[int]

    @property
    def shape(self) -> Any:
        return self.sums.shape

    def load(self, offset: tuple[Any, ...], rows: int) -> ct.Tile:
        """Of one head, from a sequence and a position."""
        sums = ct.load_at(self.sums, (*offset, 0), (1, rows, 1, self.depth), padding_mode=ct.PaddingMode.ZERO)
        return exchange(sums.reshape((rows, self.depth))) * self.scale


@ct.kernel
def add_parts(parts: tuple[ct.Array, ...], totals: tuple[ct.Array, ...], T: ct.Constant[Tiles]) -> None:
    """Adds up, in their order, the gradients of keys and values that several blocks have found."""
    tile, head, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    splits = parts[0].shape[1] // totals[0].shape[1]
    for side, size in ct.static_iter(enumerate((T.depth, T.width))):
        total = ct.zeros((T.keys, size), ct.float32)
        for part in range(head * splits, (head + 1) * splits):
            total += Rows(parts[side], (batch, part)).load(tile, total.shape)
        Rows(totals[side], (batch, head)).store(tile, total)


@functools.lru_cache(maxsize=64)
def query_kernel(function: ScoreFunction | None, schedule: ct.Schedule | None) -> ct.kernel:
    @ct.kernel(schedule=schedule)
    def attention_backward_queries(
        q: ct.Array,
        k: ct.Array,
        v: ct.Array,
        d_out: ct.Array,
        offsets: Offsets,
        results: Results | None,
        d_q: ct.Array,
        query_batch: Batch,
        key_batch: Batch,
        scoring: Scoring,
        T: ct.Constant[Tiles],
    ) -> None:
        """With `results`, it finds the offsets."""
        head, batch = ct.bid(1), query_batch.sequence(ct.bid(2))
        queries = query_batch.rows(q, batch, head)
        keys = key_batch.keys(k, v, batch, head // scoring.group, scoring, queries.length)

        def own(array: ct.Array) -> Rows:
            return query_batch.rows(array, batch, head)

        def offsets_of(tile: ct.Tile, gradient: ct.Tile) -> tuple[ct.Tile, ...]:
            if results is None:
                return offsets.load(query_batch, q, batch, head, tile, T.queries)
            # The diagonal of a product takes no longer than the sums would, and its operands are loaded ahead.
            out, at = own(results.out).load(tile, gradient.shape), ct.arange(T.queries, dtype=ct.int32)
            pairs = ct.mma(gradient, out.transpose(), ct.zeros((T.queries, T.queries), ct.float32))
            delta = ct.sum(ct.where(at[:, None] == at[None, :], pairs, 0), 1)
            return results.find_offsets(offsets, query_batch, batch, head, tile, delta)

        def differentiate(tile: ct.Tile) -> None:
            first = tile * T.queries
            query = queries.load(tile, (T.queries, T.depth))
            gradient = own(d_out).load(tile, (T.queries, T.width))
            base, log, delta = offsets_of(tile, gradient)
            base, log, delta = base[:, None], log[:, None], delta[:, None]
            words = None if scoring.dropout is None else own(scoring.dropout.queries).load(tile, (T.queries,))[:, None]
            rows = first + ct.arange(T.queries, dtype=ct.int32)[:, None]
            columns = ct.arange(T.keys, dtype=ct.int32)[None, :]
            zeros = ct.zeros((T.queries, T.keys), ct.float32)
            d_query = ct.zeros(query.shape, ct.float32)
            last = min(first + T.queries, queries.length) - 1
            start, stop = keys.tiles_seen(first, last, T.keys)
            for j in range(start, stop):
                mask = MaskTile.at(scoring.mask, batch, head, tile, j)
                if not mask.shows_any:
                    continue
                key = keys.keys.load(j, (T.keys, T.depth))
                products = ct.mma(query, key.transpose(), zeros)
                d_weights = ct.mma(gradient, keys.values.load(j, (T.keys, T.width)).transpose(), zeros)
                place = Scores(scoring, function, batch, head, rows, j * T.keys, columns, keys.length, keys.level)
                scaled = scoring.scaled(products)
                scores = place.of(scaled)
                shown = mask.applied(scores)
                if keys.hides_any(first, last, j * T.keys, T.keys):
                    shown = place.visible(shown)
                weights = exp2(scoring.exponents.bits(shown, base) - log)
                d_weights = weight_gradients(
                    d_weights, delta, scoring, words, key_batch.words(scoring, batch, head, j, T.keys)
                )
                d_scores = product_gradients(weights, d_weights, scores, scaled, scoring)
                d_query = ct.mma(d_scores.astype(q.dtype), key, d_query)
            own(d_q).store(tile, d_query * scoring.scale)

        query_batch.deal(differentiate, queries.length, T.queries)

    return attention_backward_queries
