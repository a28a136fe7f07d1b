"""What becomes of a tile of sums. An ending that has `shares` is handed a column of them."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._elementwise import widened
from hocket.ops._products.places import ZERO, Place, Tiles


def _unzipped(x: ct.Tile) -> tuple[ct.Tile, ...]:
    """The even columns, and the odd."""
    shape = x.shape[0], x.shape[1] // 2
    return tuple(x.reshape((*shape, 2))[:, :, k : k + 1].reshape(shape) for k in ct.static_iter(range(2)))


def _zipped(even: ct.Tile, odd: ct.Tile) -> ct.Tile:
    return ct.cat((even[:, :, None], odd[:, :, None]), 2).reshape((even.shape[0], -1))


def _bias(bias: ct.Array, place: Place, sums: ct.Tile) -> ct.Tile:
    return place.load(bias, (0, place.column), (1, sums.shape[1])).astype(sums.dtype)


@dataclasses.dataclass(frozen=True)
class Shares:
    """How much each pair counts for its token."""

    weights: ct.Array
    pairs: ct.Array

    def of_rows(self, first: Any, stop: Any, count: int) -> ct.Tile:
        """A column."""
        rows = first + ct.arange(count, dtype=ct.int32)
        pairs = ct.gather(self.pairs, rows, mask=rows < stop, padding_value=-1)
        return ct.gather(self.weights, pairs)[:, None]


@dataclasses.dataclass(frozen=True)
class Stored:
    """The sums as they are, or with each pair's share of a bias."""

    out: ct.Array
    bias: Any = None
    shares: Any = None

    def finish(self, _: None, place: Place, sums: tuple[ct.Tile, ...], share: Any, T: Tiles) -> None:
        total = sums[0] if self.bias is None else sums[0] + share * _bias(self.bias, place, sums[0])
        place.store(self.out, total)


@dataclasses.dataclass(frozen=True)
class Activated:
    """Stores the activation times the pair's share, and its inputs if they are `kept`.

    The inputs are rounded first, or the backward pass could find them on the other side of a clamp.
    """

    out: ct.Array
    kept: tuple[ct.Array, ...]
    biases: tuple[ct.Array, ...]
    shares: Shares
    interleaved: ct.Constant[bool]

    def finish(self, activation: Any, place: Place, sums: tuple[ct.Tile, ...], share: ct.Tile, T: Tiles) -> None:
        if len(self.biases) > 0:
            sums = tuple(x + _bias(bias, place, x) for x, bias in ct.static_iter(zip(sums, self.biases, strict=True)))
        inputs = tuple(x.astype(self.out.dtype) for x in ct.static_iter(sums))
        for array, x in ct.static_iter(zip(self.kept, inputs, strict=False)):
            place.store(array, x, ct.Eviction.FIRST)
        inputs = tuple(widened(x) for x in ct.static_iter(inputs))
        if self.interleaved:
            place, inputs = dataclasses.replace(place, column=place.column // 2), _unzipped(inputs[0])
        place.store(self.out, ct.broadcast_to(ct.elementwise(activation, *inputs), inputs[0].shape) * share)


@dataclasses.dataclass(frozen=True)
class Differentiated:
    """From the gradient of the shared activation, to those of its inputs and of the share.

    It goes through the columns in `T.parts`, so that only one part's inputs are in registers.

    Attributes:
        d_shares: (tile of columns, row). Each tile gives a term.
        is_ragged: The last tile reaches past the columns, where the activation need not be finite.
    """

    kept: tuple[ct.Array, ...]
    d_kept: tuple[ct.Array, ...]
    shares: Shares
    d_shares: ct.Array
    interleaved: ct.Constant[bool]
    is_ragged: ct.Constant[bool]

    def finish(self, activation: Any, place: Place, sums: tuple[ct.Tile, ...], share: ct.Tile, T: Tiles) -> None:
        width, d_share = T.columns // T.parts, ct.zeros(T.rows, share.dtype)
        for k in ct.static_iter(range(0, T.columns, width)):
            part = dataclasses.replace(place, column=place.column + k)
            d_share += self._finish_part(activation, part, sums[0][:, k : k + width], share)
        rows = place.row + ct.arange(T.rows, dtype=ct.int32)
        ct.scatter(self.d_shares, (place.column // T.columns, rows), d_share, mask=rows < place.row_limit)

    def _finish_part(self, activation: Any, place: Place, outer: ct.Tile, share: ct.Tile) -> ct.Tile:
        spread = 2 if self.interleaved else 1
        place, shape = (
            dataclasses.replace(place, column=place.column * spread),
            (outer.shape[0], outer.shape[1] * spread),
        )
        inputs = tuple(
            widened(
                ct.load_at(
                    x, (place.row, place.column), shape, padding_mode=ZERO, eviction=ct.Eviction.FIRST, latency=10
                )
            )
            for x in ct.static_iter(self.kept)
        )
        inputs = _unzipped(inputs[0]) if self.interleaved else inputs
        result = ct.broadcast_to(ct.astype(activation(*inputs), outer.dtype), outer.shape)
        found = tuple(outer * (share * ct.derivative(result, x)) for x in ct.static_iter(inputs))
        found = (_zipped(*found),) if self.interleaved else found
        if self.is_ragged:
            columns = place.column + ct.arange(outer.shape[1], dtype=ct.int32) * spread
            result = ct.where(columns < self.kept[0].shape[1], result, 0)
        d_share = ct.sum(outer * result, 1)  # before the stores, which then leave no float32 alive
        for array, x in ct.static_iter(zip(self.d_kept, found, strict=True)):
            place.store(array, x)
        return d_share
