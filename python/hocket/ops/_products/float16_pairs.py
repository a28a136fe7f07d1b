"""A large product of float32, from three of float16 in place of the compiler's six of bfloat16.

Two float16 hold 23 bits of a float32, but few of its exponents. So each row is first scaled by its largest element,
which takes a pass over the whole operand, and is more than one kernel can do for itself. Tiles that a chain of fmas
might have made more exactly are marked, for a last kernel to make in float64.
"""

from __future__ import annotations

import functools
from typing import Any

import hocket as ct
from hocket.ops._products.kernels import Epilogue, finish, follow_previous_kernel, loaded
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import Place, Tiles
from hocket.ops._products.tokens import bare

_TOP = 14  # the exponent of a row's largest element, once it is scaled
_WIDEST_SCALE = 63  # as an exponent, so that the product of two is a normal number
_LIFT = 2.0**11  # of the low part, which then has as many exponents to spare as the high one
_LEAST_LARGE = 2.0 ** (_TOP - 12)
_DENSE = 3  # in a dense row, one of so many elements is large

_SAMPLED, _DEALT = 32, 8  # columns. Each thread holds the same places of every 8
_MOVES = 2.0**16  # a step that is so much smaller than the sum still makes a chain round
_ROUNDINGS_OF_RESULT = 2  # whose squares the chain has to outweigh. In dense rows it has many for each that is counted
_SQUARE_OF_LARGEST_TERM = 2.0 ** (4 * _TOP + 2) / 16  # few terms come near to the bound
_LEAST_SUM = 1.0  # times the root of the depth. What the low parts lose at their small end is 2^-21 of that


def _power_of_two(exponent: ct.Tile) -> ct.Tile:
    return ct.bitcast((exponent + 127) << 23, ct.float32)


@ct.kernel
def split_rows(
    operand: Operand,
    parts: ct.Array,
    factors: ct.Array,
    SHAPE: ct.Constant[tuple[int, int]],
    IS_SECOND: ct.Constant[bool],
) -> None:
    """Each row becomes `factor * (parts[0] + parts[1] / _LIFT)`.

    The factor is 0 for a row of zeros, and negated for one that is not dense, whose sums would hardly pass the audit.

    Args:
        IS_SECOND: It runs beside the launch for the other operand, which lets it start once all before have ended.
    """
    (operand,) = bare(operand)
    if IS_SECOND:
        ct.grid_dependency_control_launch_dependents()
    else:
        follow_previous_kernel()
    at, steps = Place((), ct.bid(0) * SHAPE[0], 0), ct.cdiv(operand.depth, SHAPE[1])
    sizes = ct.zeros(SHAPE, ct.int32)  # as bits, which put NaNs last
    for step in range(steps):
        sizes = ct.maximum(sizes, ct.bitcast(abs(operand.tile(at, at.row, step, SHAPE)), ct.int32))
    largest = ct.max(sizes, 1, keepdims=True)
    exponent = (largest >> 23) - 127 - _TOP
    kept = ct.minimum(ct.maximum(exponent, -_WIDEST_SCALE), _WIDEST_SCALE)
    large = ct.zeros(largest.shape, ct.float32)
    for step in range(steps):
        x = operand.tile(at, at.row, step, SHAPE, ct.Eviction.FIRST) * _power_of_two(-kept)
        high = x.astype(ct.float16)
        low = ((x - high.astype(ct.float32)) * _LIFT).astype(ct.float16)
        for k, part in ct.static_iter(enumerate((high, low))):
            ct.store(parts, (k, ct.bid(0), step), part[None])
        large += ct.sum((abs(x) >= _LEAST_LARGE).astype(ct.float32), 1, keepdims=True)
    is_dense = (exponent <= kept) & (large >= operand.depth // _DENSE)
    factor = ct.where(largest == 0, 0, ct.where(is_dense, 1, -1) * _power_of_two(kept))
    ct.store(factors, ct.bid(0), factor.reshape(SHAPE[0]))
    if IS_SECOND:  # so that the product, which awaits this launch, awaits both
        ct.grid_dependency_control_wait()


def _means(x: ct.Tile) -> ct.Tile:
    return ct.sum(x, 1, keepdims=True) / x.shape[1]


@functools.lru_cache(maxsize=64)
def product_kernel(function: Epilogue | None) -> ct.kernel:
    @ct.kernel
    def paired_product(
        parts: tuple[ct.Array, ct.Array],
        factors: tuple[ct.Array, ct.Array],
        extras: tuple[Any, ...],
        outs: tuple[Any, ...],
        marks: ct.Array,
        T: ct.Constant[Tiles],
    ) -> None:
        """Tensor cores truncate their sums, so the largest product starts from zero in each step.

        The audit is that of the compiler's split: the squares of a row's running sums bound a chain's error from below.
        Besides, no element may be so small that it shows what float16 has no exponents for.
        """
        extras, outs = bare(extras, outs)
        follow_previous_kernel()
        shape, depth = (T.rows, T.columns), parts[0].shape[2]
        down, across = tuple(ct.load(factors[k], ct.bid(k), shape[k]) for k in ct.static_iter(range(2)))
        is_dense = min(ct.min(down), ct.min(across)) >= 0

        def part(side: int, which: int, step: Any) -> ct.Tile:
            tile = ct.load(parts[side], (which, ct.bid(side), step), (1, shape[side], T.depth))
            return tile.reshape((shape[side], T.depth))

        high, low, moved = (
            ct.zeros(shape, ct.float32),
            ct.zeros(shape, ct.float32),
            ct.zeros((T.rows, _DEALT), ct.float32),
        )
        for step in range(ct.where(is_dense, depth // T.depth, 0)):
            x, x_low, y, y_low = part(0, 0, step), part(0, 1, step), part(1, 0, step), part(1, 1, step)
            rough = ct.mma(x, y.transpose(), ct.zeros(shape, ct.float32))
            low = ct.mma(x, y_low.transpose(), ct.mma(x_low, y.transpose(), low))
            for k in ct.static_iter(range(0, _SAMPLED, _DEALT)):
                size = ct.minimum(abs(high[:, k : k + _DEALT]), abs(rough[:, k : k + _DEALT]) * _MOVES)
                moved = ct.fma(size, size, moved)
            high += rough

        down, across = tuple(ct.load(factors[k], ct.bid(k), shape[k]) for k in ct.static_iter(range(2)))
        sums, factor = ct.fma(low, 1 / _LIFT, high), down[:, None] * across[None, :]
        is_faint = ct.maximum(abs(high), abs(low)) < _LEAST_SUM * ct.sqrt(depth * 1.0)
        least = ct.where(is_faint, float("inf"), ct.fma(sums * _ROUNDINGS_OF_RESULT, sums, _SQUARE_OF_LARGEST_TERM))
        spare = _means(moved) * (_DEALT / _SAMPLED) - _means(ct.where(factor == 0, 0, least))
        passes = is_dense & (ct.min(spare) >= 0)
        ct.store(marks, (ct.bid(0), ct.bid(1)), ct.where(passes, 0, 1).astype(marks.dtype))
        if passes:
            place = Place((), ct.bid(0) * T.rows, ct.bid(1) * T.columns)
            finish(function, (sums * factor,), loaded(extras, place, shape), outs, place, T.evictions[2])

    return paired_product.replace_hints(schedule=ct.Schedule(turns=True))
