"""Floats of 4 to 8 bits, kept as bytes, with a scale for each few neighbours. The H100 must decode them to multiply."""

from __future__ import annotations

import dataclasses

import hocket as ct


@dataclasses.dataclass(frozen=True)
class Element:
    """A float with a sign, and so many bits of exponent and of fraction. Narrow ones are packed, low bits first."""

    exponent: int
    fraction: int
    largest: float
    dtype: ct.DType | None = None  # of those of 8 bits

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.fraction

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - 1

    def decode(self, packed: ct.Tile) -> ct.Tile:
        """Rows of bytes as rows of bfloat16, which is exact."""
        if self.dtype is not None:
            return ct.bitcast(packed, self.dtype).astype(ct.bfloat16)
        # Put where bfloat16 has them, the bits are the number, subnormal or not, but for the bias.
        if self.bits == 4:  # both numbers of a byte at once, in the halves of a word
            pairs = (packed.astype(ct.uint32) * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0
            moved = (pairs[:, :, None] >> ct.arange(2, dtype=ct.uint32, step=16)).reshape((packed.shape[0], -1))
        else:
            codes, sign = _regroup(packed, 8, self.bits), 1 << (self.bits - 1)
            moved = (codes & (sign - 1)) << (7 - self.fraction) | (codes & sign) << (16 - self.bits)
        return ct.bitcast(moved.astype(ct.uint16), ct.bfloat16) * 2.0 ** (127 - self.bias)

    def encode(self, x: ct.Tile) -> ct.Tile:
        """Rows of float32 as rows of bytes. It rounds to nearest even, and saturates."""
        if self.dtype is not None:
            return ct.bitcast(x.astype(self.dtype), ct.uint8)
        # The reverse: with the bias changed, the top bits of a float32 are the code.
        size = ct.minimum(abs(x), self.largest)
        binade = ct.maximum(ct.bitcast(size, ct.int32) >> 23, 128 - self.bias)
        magic = ct.bitcast((binade + 23 - self.fraction) << 23, ct.float32)  # its last bit is worth one step of ours
        codes = ct.bitcast((size + magic - magic) * 2.0 ** (self.bias - 127), ct.int32) >> (23 - self.fraction)
        return _regroup(codes | ct.where(x < 0, 1 << (self.bits - 1), 0), self.bits, 8).astype(ct.uint8)


def _regroup(fields: ct.Tile, bits: int, new_bits: int) -> ct.Tile:
    """Cuts each row's bits into fields of another width."""
    rows, count = fields.shape
    word = ct.static_eval(next(size for size in (8, 24) if size % bits == 0 and size % new_bits == 0))
    words = fields.astype(ct.int32).reshape((rows, -1, word // bits))
    if word > bits:
        words = ct.sum(words << ct.arange(word // bits, dtype=ct.int32, step=bits), 2, keepdims=True)
    parts = words >> ct.arange(word // new_bits, dtype=ct.int32, step=new_bits)
    return (parts & ((1 << new_bits) - 1)).reshape((rows, count * bits // new_bits))


ELEMENTS = {
    "e4m3": Element(4, 3, 448.0, ct.float8_e4m3fn),
    "e5m2": Element(5, 2, 57344.0, ct.float8_e5m2),
    "e3m2": Element(3, 2, 28.0),
    "e2m3": Element(2, 3, 7.5),
    "e2m1": Element(2, 1, 6.0),
}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Elements, the dtype of their scales, and how many neighbours along the depth share one."""

    element: Element
    scale: ct.DType = ct.float8_e8m0fnu
    block: int = 32

    def decode(self, packed: ct.Tile, scales: ct.Tile | None) -> ct.Tile:
        """An element times its scale has at most 6 significant bits, so this is exact within bfloat16's range."""
        values = self.element.decode(packed)
        if scales is None:
            return values
        factors = ct.bitcast(scales, self.scale).astype(ct.bfloat16)
        return (values.reshape((*scales.shape, self.block)) * factors[:, :, None]).reshape(values.shape)
