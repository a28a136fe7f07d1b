"""Weights of 4 bits, in the order in which threads can decode them fastest.

A thread gives tensor cores two neighbours along the depth in one register, and then two that lie 8 further on. So of
each 32 elements, word t holds those at 8j + 2t and the next, for j from 0 to 3, and holds them 16 bits apart. One shift
and one mask then make a register. Scales lie with their rows side by side, so that TMA can take the few of a step.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._products.encodings import by_blocks

RUN = 32  # elements, which are reordered among themselves
SYMMETRIC = 8  # the zero point of integers that have none of their own
_BOTH = 0x10001  # halves of a word

# From each of these on, the floats are the integers, and their bits count up.
_COUNTING = {ct.bfloat16: 0x4300, ct.float16: 0x6400}

# An e2m1 is read as a subnormal bfloat16, which has these bits. Three pairs of a word get there by a rotation. The last
# lies there already, but for its lowest bit.
_FIELDS, _LOWEST, _ASIDE = 0x81C0 * _BOTH, 0x40 * _BOTH, 8
_ROTATIONS = 6, 2, 28, 0


def _pair_numbers() -> ct.Tile:
    return ct.arange(4, dtype=ct.uint32)[:, None]


def _rotated(words: ct.Tile, by: ct.Tile) -> ct.Tile:
    return words << by | words >> (32 - by)


def _pairs(codes: ct.Tile) -> ct.Tile:
    """(row, element) as (row, run, j, t), with the two of a pair in the halves of a word."""
    halves = codes.reshape((codes.shape[0], -1, 4, 4, 2))
    return ct.sum(halves << ct.arange(2, dtype=ct.uint32, step=16), 4)


def _elements(pairs: ct.Tile, dtype: ct.DType) -> ct.Tile:
    halves = pairs[..., None] >> ct.arange(2, dtype=ct.uint32, step=16)
    return ct.bitcast(halves.astype(ct.uint16).reshape((pairs.shape[0], -1)), dtype)


def _runs(words: ct.Tile) -> ct.Tile:
    return ct.bitcast(words, ct.uint32).reshape((words.shape[0], -1, 1, 4))


@dataclasses.dataclass(frozen=True)
class Packing:
    """How many neighbours share a scale, and the dtype that they are decoded to."""

    block: int
    dtype: ct.DType = ct.bfloat16
    bits = 4
    stored_bits = 32  # of an element of the array


@dataclasses.dataclass(frozen=True)
class PackedIntegers(Packing):
    """An element stands for `(code - zero) * scale`, rounded once."""

    def pack(self, codes: ct.Tile) -> ct.Tile:
        return ct.sum(_pairs(codes) << 4 * _pair_numbers(), 2).reshape((codes.shape[0], -1))

    def decode(self, words: ct.Tile, scales: ct.Tile, zeros: Any = None) -> ct.Tile:
        first = ct.static_eval(_COUNTING[self.dtype])
        raised = _elements((_runs(words) >> 4 * _pair_numbers()) & 15 * _BOTH | first * _BOTH, self.dtype)
        zeros = ct.full(scales.shape, SYMMETRIC, ct.uint16) if zeros is None else zeros.astype(ct.uint16)
        centred = by_blocks(ct.sub, raised, ct.bitcast(zeros | first, self.dtype))
        return by_blocks(ct.mul, centred, scales.astype(self.dtype))


@dataclasses.dataclass(frozen=True)
class PackedSymmetric(PackedIntegers):
    """The zero point is 8, so its product with a scale is exact, and one fma makes an element.

    Either half of a byte is read where it lies, as a subnormal bfloat16. A scale is a bfloat16 that makes up for that
    `bias` too. A factor for each row brings scales in range.
    """

    bias = 133

    def pack_scales(self, scales: ct.Tile) -> ct.Tile:
        return scales.astype(ct.bfloat16)

    def decode(self, words: ct.Tile, scales: ct.Tile, zeros: None = None) -> ct.Tile:
        least = ct.static_eval(2.0**-self.bias)
        if self.dtype != ct.bfloat16:
            return PackedIntegers.decode(self, words, scales * least)
        pairs = (_runs(words) >> _pair_numbers() // 2 * 8) & (15 * _BOTH << _pair_numbers() % 2 * 4)
        codes = _elements(pairs, self.dtype).reshape((*scales.shape, -1, 2, 8))
        spread = ct.broadcast_to(scales[:, :, None, None, None], codes.shape)
        steps = spread * ct.astile((1, 1 / 16), dtype=self.dtype)[:, None]
        return ct.fma(codes, steps, spread * (-SYMMETRIC * least)).reshape((words.shape[0], -1))


@dataclasses.dataclass(frozen=True)
class PackedFloats(Packing):
    """e2m1. A scale is 8 bits out of a bfloat16 that makes up for the `bias` of subnormals too: its exponent in blocks
    of 32, and in blocks of 16 the lower five bits of that and three of its fraction. A factor for each row brings
    scales in range."""

    bias = 126

    def pack(self, codes: ct.Tile) -> ct.Tile:
        pairs, rotations = _pairs(codes) * 0x1040 & _FIELDS, ct.astile(_ROTATIONS, dtype=ct.uint32)[:, None]
        last = pairs & (_FIELDS ^ _LOWEST) | (pairs & _LOWEST) << _ASIDE
        placed = ct.where(_pair_numbers() < 3, _rotated(pairs, 32 - rotations), last)
        return ct.sum(placed, 2).reshape((codes.shape[0], -1))

    def pack_scales(self, scales: ct.Tile) -> ct.Tile:
        return (ct.bitcast(abs(scales).astype(ct.bfloat16), ct.uint16) >> (7 if self.block == 32 else 4)).astype(
            ct.uint8
        )

    def decode(self, words: ct.Tile, scales: ct.Tile, zeros: None = None) -> ct.Tile:
        runs, rotations = _runs(words), ct.astile(_ROTATIONS, dtype=ct.uint32)[:, None]
        last = runs & (_FIELDS ^ _LOWEST) | (runs >> _ASIDE) & _LOWEST
        pairs = ct.where(_pair_numbers() < 3, _rotated(runs, rotations) & _FIELDS, last)
        codes = scales.astype(ct.uint32)
        twice = codes * (_BOTH << 7) if self.block == 32 else codes * (_BOTH << 4) + 0x7000 * _BOTH
        factors = _elements(ct.broadcast_to(twice[:, :, None], (*twice.shape, self.block // 2)), ct.bfloat16)
        return (_elements(pairs, ct.bfloat16) * factors).astype(self.dtype)
