"""The operands of a product, as a kernel reads them. Left or right, each is (batch..., row, depth)."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._products.places import KEPT, Place

SCALED_DEPTH = 128  # of a block that has a float32 scale


@dataclasses.dataclass(frozen=True)
class Operand:
    """Attributes:
    scales: With an encoding, its scales as bytes. With none, float32 factors for blocks of 128 along the depth,
        which multiply each step's product and not its operands.
    encoding: An `Encoding` or a `Packing`.
    scale_rows: How many rows such a block has.
    zeros: Those of the blocks of packed integers.
    wholes: A column of float32, which multiplies the rows' finished sums. Only a right operand has one.
    is_settled: No kernel that may still be running writes it.
    """

    values: Any
    scales: Any = None
    encoding: ct.Constant[Any] = None
    scale_rows: ct.Constant[int] = 1
    zeros: Any = None
    wholes: Any = None
    is_settled: ct.Constant[bool] = False

    @property
    def rows(self) -> Any:
        return self.values.shape[-2]

    @property
    def depth(self) -> Any:
        if self.encoding is None:
            return self.values.shape[-1]
        return self.values.shape[-1] * self.encoding.stored_bits // self.encoding.bits

    @property
    def has_factors(self) -> bool:
        return self.scales is not None and self.encoding is None

    @property
    def arrays(self) -> tuple[Any, ...]:
        """Those that its tiles are made of."""
        return self.values, self.scales, self.zeros

    @property
    def settled_arrays(self) -> tuple[Any, ...]:
        return self.arrays if self.is_settled else ()

    def tile(self, place: Place, row: Any, step: Any, shape: tuple[int, int], eviction: ct.Eviction = KEPT) -> ct.Tile:
        if self.encoding is not None:
            return self.encoding.decode(*self._stored(place, row, step, shape, eviction))
        values = self.values if place.depth_span is None else self.values.slice(-1, *place.depth_span)
        return place.load(values, (row, place.origin + step * shape[1]), shape, eviction)

    def scaled_tile(
        self, place: Place, row: Any, step: Any, shape: tuple[int, int], eviction: ct.Eviction
    ) -> tuple[ct.Tile, ct.Tile]:
        """Elements and their scales, for `ct.mma_scaled`."""
        packed, scales, _ = self._stored(place, row, step, shape, eviction)
        return self.encoding.element.unpack(packed), ct.bitcast(scales, self.encoding.scale)

    def _stored(
        self, place: Place, row: Any, step: Any, shape: tuple[int, int], eviction: ct.Eviction
    ) -> tuple[Any, ...]:
        """The values, scales and zeros of an encoded tile. A span of the depth has whole blocks."""
        block = self.encoding.block

        def load(array: Any, size: int) -> Any:
            """`size` of its elements belong to a block."""
            if array is None:
                return None
            if place.depth_span is not None:
                array = array.slice(-1, place.depth_span[0] // block * size, place.depth_span[1] // block * size)
            width = shape[1] // block * size
            return place.load(array, (row, step * width), (shape[0], width), eviction if size > 1 else KEPT)

        size = block * self.encoding.bits // self.encoding.stored_bits
        return load(self.values, size), load(self.scales, 1), load(self.zeros, 1)

    def whole_factors(self, place: Place, row: Any, rows: int) -> ct.Tile | None:
        """A column that multiplies the finished sums of these rows."""
        return None if self.wholes is None else place.load(self.wholes, (row, 0), (rows, 1))

    def factors(self, place: Place, row: Any, step: Any, rows: int) -> ct.Tile | None:
        """A column that multiplies the rows of this step's tile."""
        if self.scales is None or self.encoding is not None:
            return None
        return place.load(self.scales, (row // self.scale_rows, step), (ct.cdiv(rows, self.scale_rows), 1))
