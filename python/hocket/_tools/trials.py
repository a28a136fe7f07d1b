"""The kernels of the self-test. Their inputs are small numbers, whose sums are exact in any order.

Each has more tiles than resident blocks, more steps than slots, and ragged edges.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import hocket as ct

Host = np.ndarray[Any, Any]
Int = ct.Constant[int]
Flag = ct.Constant[bool]

_ZERO = ct.PaddingMode.ZERO
_STEPS = 9
_SHARING = ct.Schedule(cluster=2, blocks_per_sm=1)
_BF16, _E4M3, _E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
_E2M3, _E3M2 = ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn


@dataclass(frozen=True)
class Trial:
    """A launch whose last array starts as zeros, and must end as `expected`."""

    kernel: ct.kernel
    grid: tuple[int, int]
    arrays: tuple[Host, ...]
    constants: tuple[object, ...]
    expected: Host


def _factor(x: ct.Array, i: Any, k: Any, side: int, depth: int, is_across: bool) -> ct.Tile:
    """A tile of `side` rows by `depth`, from an array that may hold its transpose."""
    if is_across:
        tile = ct.load(x, (k, i), (depth, side), padding_mode=_ZERO).transpose()
    else:
        tile = ct.load(x, (i, k), (side, depth), padding_mode=_ZERO)
    return tile.astype(ct.tfloat32) if x.dtype == ct.float32 else tile


@ct.kernel
def _product(a: ct.Array, b: ct.Array, c: ct.Array, m: Int, n: Int, k: Int, across: Int, adds: Flag, gain: Int) -> None:
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((m, n), c.dtype)
    for step in range(ct.cdiv(a.shape[1 - across % 2], k)):
        left, right = _factor(a, i, step, m, k, across % 2 == 1), _factor(b, j, step, n, k, across >= 2)
        if gain != 1:
            left = (left.astype(ct.float32) * gain).astype(left.dtype)
        total = ct.mma(left, right.transpose(), total)
    if adds:
        c.tiled_view((m, n)).atomic_store_add((i, j), total)
    else:
        ct.store(c, (i, j), total)


@ct.kernel
def _chain(a: ct.Array, b: ct.Array, c: ct.Array) -> None:
    """As in attention, one product gives the left operand of another, whose sum is changed between steps."""
    i, total = ct.bid(0), ct.zeros((128, 64), ct.float32)
    left = _factor(a, i, 0, 128, 64, False)
    for step in range(ct.cdiv(b.shape[0], 64)):
        right = _factor(b, step, 0, 64, 64, False).transpose()
        scores = ct.mma(left, right, ct.zeros((128, 64), ct.float32))
        total = ct.mma(ct.minimum(ct.abs(scores), 8).astype(right.dtype), right, -total)
    ct.store(c, (i, 0), total)


def _scaled_factor(x: ct.Array, scales: ct.Array, i: Any, k: Any, block: int) -> tuple[ct.Tile, ct.Tile]:
    tile = ct.load(x, (i, k), (128, 64 if x.dtype == ct.uint8 else 128), padding_mode=_ZERO)
    if x.dtype == ct.uint8:
        tile = ct.unpack_from_bytes(tile.reshape(-1), ct.float4_e2m1fn).reshape((128, 128))
    return tile, ct.load(scales, (i, k), (128, 128 // block))


@ct.kernel
def _scaled(a: ct.Array, a_scales: ct.Array, b: ct.Array, b_scales: ct.Array, c: ct.Array, block: Int) -> None:
    i, j, total = ct.bid(0), ct.bid(1), ct.zeros((128, 128), ct.float32)
    for step in range(a_scales.shape[1] // (128 // block)):
        left, left_scales = _scaled_factor(a, a_scales, i, step, block)
        right, right_scales = _scaled_factor(b, b_scales, j, step, block)
        total = ct.mma_scaled(left, left_scales, right.transpose(), right_scales.transpose(), total)
    ct.store(c, (i, j), total)


def _integers(rows: int, columns: int, seed: int) -> Host:
    return np.random.default_rng(seed).integers(-2, 3, (rows, columns)).astype(np.float64)


def product(
    types: tuple[Any, Any],
    tile: tuple[int, int, int],
    across: str,
    tiles: int,
    adds: bool = False,
    gain: int = 1,
    **hints: Any,
) -> Trial:
    """`across` names the operands that lie across the depth in memory: "a", "b", both or neither.

    A `gain` multiplies the left operand, which then comes from registers.
    """
    m, n, k = tile
    sides = [_integers(rows, _STEPS * k - 16, seed) for seed, rows in enumerate((tiles * m - 16, max(n - 16, 8)))]
    arrays = [
        (x.T if name in across else x).astype(dtype, "C") for x, name, dtype in zip(sides, "ab", types, strict=True)
    ]
    expected = (gain * sides[0] @ sides[1].T).astype(np.int32 if np.issubdtype(types[0], np.integer) else np.float32)
    constants = *tile, ("a" in across) + 2 * ("b" in across), adds, gain
    return Trial(_product.replace_hints(**hints), (tiles, 1), (*arrays, np.zeros_like(expected)), constants, expected)


def chain(tiles: int) -> Trial:
    a, b = _integers(tiles * 128 - 16, 64, 0), _integers(_STEPS * 64, 64, 1)
    expected = np.zeros(a.shape, np.float32)
    for right in b.reshape(_STEPS, 64, 64):
        expected = (np.minimum(np.abs(a @ right.T), 8) @ right.T - expected).astype(np.float32)
    return Trial(_chain, (tiles, 1), (a.astype(_BF16), b.astype(_BF16), np.zeros_like(expected)), (), expected)


def scaled(types: tuple[Any, Any], block: int, tiles: int) -> Trial:
    """A type of uint8 stands for pairs of e2m1."""
    arrays, sides = [], []
    for seed, (rows, dtype) in enumerate(zip((tiles * 128, 128), types, strict=True)):
        values = _integers(rows, _STEPS * 128, seed)
        scales = 2 ** _integers(rows, _STEPS * 128 // block, seed + 2)
        codes = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        arrays.append(codes[:, ::2] + 16 * codes[:, 1::2] if dtype == np.uint8 else values.astype(dtype))
        arrays.append(scales.astype(_E4M3 if block == 16 else ml_dtypes.float8_e8m0fnu))
        sides.append(values * scales.repeat(block, 1))
    expected = (sides[0][:-16] @ sides[1].T).astype(np.float32)
    return Trial(_scaled, (tiles, 1), (*arrays, np.zeros_like(expected)), (block,), expected)


# Each takes the number of tiles.
TRIALS: dict[str, Callable[[int], Trial]] = {
    "bfloat16": functools.partial(product, (_BF16, _BF16), (128, 256, 64), "b"),
    "float16": functools.partial(product, (np.float16, np.float16), (64, 32, 32), "ab", adds=True),
    "narrow tiles": functools.partial(product, (_BF16, _BF16), (128, 16, 16), "b"),
    "no swizzle": functools.partial(product, (_BF16, _BF16), (128, 8, 64), "b"),
    "tfloat32": functools.partial(product, (np.float32, np.float32), (128, 64, 16), ""),
    "fp8": functools.partial(product, (_E4M3, _E5M2), (128, 64, 64), "ab"),
    "narrow fp8": functools.partial(product, (_E5M2, _E4M3), (128, 32, 128), "b"),
    "int8": functools.partial(product, (np.int8, np.int8), (128, 128, 128), ""),
    "shared loads": functools.partial(product, (_BF16, _BF16), (64, 64, 64), "", schedule=_SHARING),
    "divided sums": functools.partial(product, (_BF16, _BF16), (128, 64, 64), "", schedule=ct.Schedule(split_k=2)),
    "chain": chain,
    "computed fp8": functools.partial(product, (_E4M3, _E4M3), (128, 64, 64), "", gain=2),
    "computed tfloat32": functools.partial(product, (np.float32, np.float32), (64, 64, 32), "", gain=2),
    "mxfp8": functools.partial(scaled, (_E4M3, _E5M2), 32),
    "other mxfp8": functools.partial(scaled, (_E5M2, _E4M3), 32),
    "mxfp6": functools.partial(scaled, (_E2M3, _E3M2), 32),
    "other mxfp6": functools.partial(scaled, (_E3M2, _E2M3), 32),
    "mxfp8 by mxfp4": functools.partial(scaled, (_E4M3, np.uint8), 32),
    "mxfp4 by mxfp6": functools.partial(scaled, (np.uint8, _E3M2), 32),
    "mxfp4": functools.partial(scaled, (np.uint8, np.uint8), 32),
    "nvfp4": functools.partial(scaled, (np.uint8, np.uint8), 16),
}
