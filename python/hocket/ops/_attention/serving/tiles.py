"""A tile of queries that read one head of keys: where its rows lie, and its way through some of those keys."""

from __future__ import annotations

import dataclasses
import math
from typing import Annotated, Any

import hocket as ct
from hocket.ops._attention.exponents import LOWEST, Exponents
from hocket.ops._attention.forward import Statistics, normalized, weigh
from hocket.ops._attention.scores import ScoreFunction, Scores, Scoring
from hocket.ops._attention.sequences import Batch

# No count of sequences, positions or pages picks a kernel.
Vectors = Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0, -2))]
Pages = Annotated[
    ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0,), static_shape_dims=(-1,), static_stride_dims=(0, 2))
]
Numbers = Annotated[Any, ct.ArrayAnnotation(varying_shape_dims=(0, -1), varying_stride_dims=(0, 1, -1))]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Attributes:
    rows: Of a tile of queries. They go through `heads` neighbouring heads, for one position after another.
    depth, width: Of keys and of values.
    is_latent: The values are the first columns of the keys, and `depth` counts only the others.
    """

    rows: int
    heads: int
    keys: int
    depth: int
    width: int
    is_latent: bool

    @property
    def positions(self) -> int:
        return self.rows // self.heads


@dataclasses.dataclass(frozen=True)
class Call:
    """What all the kernels of one call take. With a latent cache, `k` has only the columns that `v` lacks."""

    q: Vectors
    k: Vectors
    v: Vectors
    out: Vectors
    lse: Numbers
    bases: Numbers
    totals: Numbers
    query_batch: Batch
    key_batch: Batch
    scoring: Scoring
    function: ct.Constant[ScoreFunction | None]
    T: ct.Constant[Tiling]


@dataclasses.dataclass(frozen=True)
class PagedCall(Call):
    """A cache keeps its layout for as long as a server runs, and with constant strides a row's address is one fma."""

    k: Pages
    v: Pages


@dataclasses.dataclass(frozen=True)
class Partial:
    """A softmax over some of the keys: for each row its weighted values, and its fields of `Statistics`."""

    sums: ct.Tile
    base: ct.Tile
    total: ct.Tile

    @staticmethod
    def of_no_keys(rows: int, width: int) -> Partial:
        total = ct.zeros((rows, 1), ct.float32)
        return Partial(ct.zeros((rows, width), ct.float32), ct.full((rows, 1), -math.inf, ct.float32), total)

    def relative_to(self, base: ct.Tile, exponents: Exponents) -> Partial:
        shrink = exponents.ratio(self.base - ct.maximum(base, LOWEST))
        return Partial(self.sums * shrink, base, self.total * shrink)

    def joined(self, other: Partial, exponents: Exponents) -> Partial:
        base = ct.maximum(self.base, other.base)
        a, b = self.relative_to(base, exponents), other.relative_to(base, exponents)
        return Partial(a.sums + b.sums, base, a.total + b.total)


def _dealt(tile: ct.Tile, digits: tuple[int, int, int]) -> ct.Tile:
    """Swaps the first two digits of each column's number, within runs of 16.

    A short tile's products are transposed, so bytes of the cache are widened in registers. In their own order, a lane
    would read them one or two at a time. In these, ldmatrix reads them.
    """
    return tile.reshape((tile.shape[0], -1, *digits)).transpose(2, 3).reshape(tile.shape)


@dataclasses.dataclass(frozen=True)
class _Scattered:
    """Some rows of one array, as `Statistics.store` takes them."""

    array: ct.Array
    index: tuple[Any, ...]
    is_own: Any

    def columns(self, first: int, count: int) -> tuple[Any, ...]:
        return (*self.index, first + ct.arange(count, dtype=ct.int32)[None, :])

    def load(self, first: int, count: int, is_dealt: bool = False) -> ct.Tile:
        at = ct.arange(count, dtype=ct.int32)[None, :]
        if is_dealt:
            at = at // 16 * 16 + at // 2 % 4 * 4 + at // 8 % 2 * 2 + at % 2
        return ct.gather(self.array, (*self.index, first + at), mask=self.is_own)

    def store(self, _: Any, values: ct.Tile) -> None:
        index = self.index if values.ndim == 1 else self.columns(0, values.shape[1])
        values = values.reshape((values.shape[0], -1)).astype(self.array.dtype)
        ct.scatter(self.array, index, values, mask=self.is_own)


@dataclasses.dataclass(frozen=True)
class QueryTile:
    """Attributes:
    band: Counts runs of `Tiling.heads` heads.
    number: Among the tiles of that band and sequence.
    """

    call: Call
    sequence: Any
    band: Any
    number: Any

    @property
    def key_head(self) -> Any:
        return self.band // (self.call.scoring.group // self.call.T.heads)

    @property
    def scoring(self) -> Scoring:
        return self.call.scoring.for_head(self.key_head)

    @property
    def queries(self) -> Any:
        """Of the whole sequence."""
        return self.call.query_batch.length(self.call.q, self.sequence)

    @property
    def live_rows(self) -> Any:
        T = self.call.T
        return min(self.queries - self.number * T.positions, T.positions) * T.heads

    def _places(self, rows: ct.Tile) -> tuple[Any, ct.Tile]:
        T = self.call.T
        heads = self.band if T.heads == 1 else self.band * T.heads + rows % T.heads
        return heads, self.number * T.positions + rows // T.heads

    def _in(self, array: ct.Array, rows: ct.Tile) -> _Scattered:
        heads, positions = self._places(rows)
        own, T = self.call.query_batch.rows(array, self.sequence, heads), self.call.T
        return _Scattered(
            own.array, (*own.prefix, positions), True if T.rows % T.heads == 0 else rows < T.positions * T.heads
        )

    def attend(self, part: Any, parts: Any) -> Partial:
        """Over one of so many equal runs of the keys that the tile sees."""
        call, T, scoring = self.call, self.call.T, self.scoring
        keys = call.key_batch.keys(call.k, call.v, self.sequence, self.key_head, scoring, self.queries)
        first = self.number * T.positions
        last = min(first + T.positions, self.queries) - 1
        start, stop = keys.tiles_seen(first, last, T.keys)
        share = ct.cdiv(max(stop - start, 0), parts)
        start += part * share

        rows = ct.arange(T.rows, dtype=ct.int32)[:, None]
        columns = ct.arange(T.keys, dtype=ct.int32)[None, :]
        heads, positions = self._places(rows)
        deals_values = T.rows < 64 and call.v.dtype.bitwidth == 8 and not T.is_latent
        deals_keys = deals_values and call.q.dtype.bitwidth == 16
        query = self._in(call.q, rows).load(T.width if T.is_latent else 0, T.depth, deals_keys)
        if T.is_latent:
            latent_query = self._in(call.q, rows).load(0, T.width)
        # Sums of 8-bit products keep 13 bits, which is too few for a row of weights.
        dtype = ct.float16 if call.v.dtype.bitwidth == 8 and not T.is_latent else call.out.dtype

        found = Partial.of_no_keys(T.rows, T.width)
        sums, base, total = found.sums, found.base, found.total
        for j in range(start, min(stop, start + share)):
            key, value = keys.load(j, T.keys, T.depth, T.width)
            key = (_dealt(key, (4, 2, 2)) if deals_keys else key).astype(query.dtype)
            products = ct.mma(query, key.transpose(), ct.zeros((T.rows, T.keys), ct.float32))
            if T.is_latent:
                products = ct.mma(latent_query, value.astype(query.dtype).transpose(), products)
            place = Scores(
                scoring, call.function, self.sequence, heads, positions, j * T.keys, columns, keys.length, keys.level
            )
            scores = place.of(scoring.scaled(products))
            if keys.hides_any(first, last, j * T.keys, T.keys):
                scores = place.visible(scores)
            weights, base, shrink = weigh(scores, scoring.exponents, base, dtype)
            total = total * shrink + ct.sum(weights, 1, keepdims=True)
            sums = ct.mma(
                weights.astype(dtype),
                (_dealt(value, (8, 2, 1)) if deals_values else value).astype(dtype),
                sums * shrink,
            )
        return Partial(_dealt(sums, (2, 8, 1)) if deals_values else sums, base, total)

    def finish(self, found: Partial, first_row: Any = 0) -> None:
        """Stores the results of some rows, once they have met all their keys."""
        call, scoring = self.call, self.scoring
        rows = first_row + ct.arange(found.sums.shape[0], dtype=ct.int32)[:, None]
        base, total, shrink = scoring.with_sinks(self._places(rows)[0], found.base, found.total)
        factor = scoring.scales.values(normalized(shrink, total), self.key_head)
        self._in(call.out, rows).store(None, found.sums * factor)
        statistics = Statistics(call.lse, call.bases, call.totals)
        statistics.store(lambda array: self._in(array, rows), None, scoring.exponents, base, total)
