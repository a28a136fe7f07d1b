"""The operands of a product, as a kernel reads them. Left or right, each is (batch..., row, depth)."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._products.encodings import Encoding
from hocket.ops._products.places import KEPT, Place

SCALED_DEPTH = 128  # of a block that has a float32 scale


@dataclasses.dataclass(frozen=True)
class Operand:
    """Attributes:
    scales: With an encoding, its scales as bytes. With none, float32 factors for blocks of 128 along the depth,
        which multiply each step's product and not its operands.
    scale_rows: How many rows such a block has.
    """

    values: Any
    scales: Any = None
    encoding: ct.Constant[Encoding | None] = None
    scale_rows: ct.Constant[int] = 1

    @property
    def rows(self) -> Any:
        return self.values.shape[-2]

    @property
    def depth(self) -> Any:
        if self.encoding is None:
            return self.values.shape[-1]
        return self.values.shape[-1] * 8 // self.encoding.element.bits

    @property
    def has_factors(self) -> bool:
        return self.scales is not None and self.encoding is None

    def tile(self, place: Place, row: Any, step: Any, shape: tuple[int, int], eviction: ct.Eviction = KEPT) -> ct.Tile:
        rows, depth = shape
        if self.encoding is None:
            values = self.values if place.depth_span is None else self.values.slice(-1, *place.depth_span)
            return place.load(values, (row, place.origin + step * depth), shape, eviction)
        size, blocks = depth * self.encoding.element.bits // 8, depth // self.encoding.block
        scales = None if self.scales is None else place.load(self.scales, (row, step * blocks), (rows, blocks))
        return self.encoding.decode(place.load(self.values, (row, step * size), (rows, size), eviction), scales)

    def factors(self, place: Place, row: Any, step: Any, rows: int) -> ct.Tile | None:
        """A column that multiplies the rows of this step's tile."""
        if self.scales is None or self.encoding is not None:
            return None
        return place.load(self.scales, (row // self.scale_rows, step), (ct.cdiv(rows, self.scale_rows), 1))
