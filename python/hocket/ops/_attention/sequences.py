"""Where the rows of each sequence lie: side by side, packed end to end, or in pages."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct

ZERO = ct.PaddingMode.ZERO


@dataclasses.dataclass(frozen=True)
class Rows:
    """One head of one sequence. `array[*prefix]` has a row, or a single number, for each position."""

    array: ct.Array
    prefix: tuple[Any, ...]

    @property
    def length(self) -> Any:
        return self.array.shape[len(self.prefix)]

    def index(self, tile: Any) -> tuple[Any, ...]:
        return self.prefix + (tile,) + (0,) * (self.array.ndim - len(self.prefix) - 1)

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * len(self.prefix) + shape

    def load(self, tile: Any, shape: tuple[int, ...]) -> ct.Tile:
        return ct.load(self.array, self.index(tile), self.padded(shape), padding_mode=ZERO).reshape(shape)

    def store(self, tile: Any, values: ct.Tile) -> None:
        ct.store(self.array, self.index(tile), values.astype(self.array.dtype).reshape(self.padded(values.shape)))

    def add(self, tile: Any, values: ct.Tile) -> None:
        shape = self.padded(values.shape)
        self.array.tiled_view(shape).atomic_store_add(self.index(tile), values.reshape(shape))


@dataclasses.dataclass(frozen=True)
class PagedRows:
    """The same, in an array of (page, head, row, column)."""

    array: ct.Array
    pages: ct.Array
    batch: Any
    head: Any
    length: Any

    def load(self, tile: Any, shape: tuple[int, int]) -> ct.Tile:
        position = (tile * shape[0] + ct.arange(shape[0], dtype=ct.int32))[:, None]
        page, row = ct.divmod(position, self.array.shape[2])
        page = ct.gather(self.pages, (self.batch, page), mask=position < self.length, padding_value=-1)
        return ct.gather(self.array, (page, self.head, row, ct.arange(shape[1], dtype=ct.int32)[None, :]))


def exchange(tile: ct.Tile, axis: int, outer: int, inner: int) -> ct.Tile:
    """Takes the pairs along an axis of a matrix in groups of `outer` x `inner`, and transposes each group.

    Tensor cores deal pairs of columns to four lanes in turn. With an `inner` of 4, this brings each lane's together.
    """
    digits = (-1, outer, inner, 2)
    if axis == 0:
        return tile.reshape((*digits, tile.shape[1])).transpose(1, 2).reshape(tile.shape)
    return tile.reshape((tile.shape[0], *digits)).transpose(2, 3).reshape(tile.shape)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


@dataclasses.dataclass(frozen=True)
class Batch:
    """How the arrays of one side, queries or keys, hold their sequences. Bad bounds are clamped into the array.

    Attributes:
        starts: If given, arrays are (head, position, ...), and sequence i spans `starts[i]` to `starts[i + 1]`.
            If not, they are (sequence, head, position, ...).
        lengths: How many positions of each sequence are in use.
        pages: If given, `pages[i]` lists where along the first axis the parts of sequence i lie.
    """

    starts: ct.Array | None = None
    lengths: ct.Array | None = None
    pages: ct.Array | None = None

    def rows(self, array: ct.Array, batch: Any, head: Any) -> Any:
        if self.starts is not None:
            start = clamp(ct.load(self.starts, batch, ()), 0, array.shape[1])
            stop = clamp(ct.load(self.starts, batch + 1, ()), start, array.shape[1])
            return Rows(array.slice(1, start, stop), (head,))
        if self.lengths is None:
            return Rows(array, (batch, head))
        length = ct.load(self.lengths, batch, ())
        if self.pages is not None:
            return PagedRows(array, self.pages, batch, head, clamp(length, 0, self.pages.shape[1] * array.shape[2]))
        return Rows(array.slice(2, 0, clamp(length, 0, array.shape[2])), (batch, head))
