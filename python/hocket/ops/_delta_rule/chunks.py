"""Sequences, cut into chunks. Each chunk has a slot in the arrays that pass between the kernels."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct

CHUNK = 64  # tokens
_ZERO = ct.PaddingMode.ZERO


@dataclasses.dataclass(frozen=True)
class Sequence:
    """`start` and `stop` are None where it is a whole item of the batch."""

    item: Any
    start: Any
    stop: Any
    first_slot: Any
    chunks: Any

    def _within(self, x: ct.Array) -> ct.Array:
        return x if self.start is None else x.slice(1, self.start, self.stop)

    def load(self, x: ct.Array, chunk: Any, head: Any, width: int, part: Any = 0) -> ct.Tile:
        """(token, feature), from (batch, token, head, feature)."""
        tile = ct.load(self._within(x), (self.item, chunk, head, part), (1, CHUNK, 1, width), padding_mode=_ZERO)
        return tile.reshape((CHUNK, width))

    def store(self, x: ct.Array, chunk: Any, head: Any, tile: ct.Tile, part: Any = 0) -> None:
        ct.store(self._within(x), (self.item, chunk, head, part), tile.astype(x.dtype)[None, :, None, :])


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Packed ones have `bounds`, and the tokens past the last bound are one more sequence."""

    length: Any
    bounds: Any

    def _bound(self, number: Any) -> Any:
        given = ct.gather(self.bounds, number, padding_value=self.length)
        return ct.where(number == 0, 0, ct.minimum(ct.maximum(given, 0), self.length).astype(ct.int32))

    def numbered(self, number: Any) -> Sequence:
        if self.bounds is None:
            chunks = ct.cdiv(self.length, CHUNK)
            return Sequence(number, None, None, number * chunks, chunks)
        start = self._bound(number)
        stop = ct.maximum(self._bound(number + 1), start)
        return Sequence(0, start, stop, start // CHUNK + number, ct.cdiv(stop - start, CHUNK))

    def with_slot(self, slot: Any) -> Sequence:
        """The last that starts at or before the slot, which may lie past its chunks."""
        if self.bounds is None:
            return self.numbered(slot // ct.cdiv(self.length, CHUNK))
        low, high = ct.int32(0), self.bounds.shape[0]
        while high - low > 1:
            middle = (low + high) // 2
            is_reached = self._bound(middle) // CHUNK + middle <= slot
            low, high = ct.where(is_reached, middle, low), ct.where(is_reached, high, middle)
        return self.numbered(low)


def load_matrix(x: ct.Array, slot: Any, head: Any, shape: tuple[int, int], index: tuple[Any, Any] = (0, 0)) -> ct.Tile:
    return ct.load(x, (slot, head, *index), (1, 1, *shape), padding_mode=_ZERO).reshape(shape)


def store_matrix(x: ct.Array, slot: Any, head: Any, tile: ct.Tile, index: tuple[Any, Any] = (0, 0)) -> None:
    ct.store(x, (slot, head, *index), tile.astype(x.dtype)[None, None])
