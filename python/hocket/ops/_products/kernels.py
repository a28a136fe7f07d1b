"""One kernel serves every product. Its arguments say where a block works, how operands are read and how sums end."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import hocket as ct
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import ZERO, Batches, Place, Tiles, unravel, within
from hocket.ops._products.tokens import bare
from hocket.ops._scalars import received

Epilogue = Callable[..., Any]
_FEW_ROWS = 16
_SHARES = 4  # of a split depth, that are read at a time


@dataclasses.dataclass(frozen=True)
class Spread:
    """An array that an epilogue reads. Only its first element is read along an axis where it does not vary."""

    array: ct.Array
    varies: ct.Constant[tuple[bool, bool]]

    def load(self, place: Place, shape: tuple[int, int]) -> ct.Tile:
        down, across = self.varies
        offset = place.row if down else 0, place.column if across else 0
        return place.load(self.array, offset, (shape[0] if down else 1, shape[1] if across else 1))


def loaded(extras: tuple[Any, ...], place: Place, shape: tuple[int, int]) -> tuple[Any, ...]:
    return tuple(
        x.load(place, shape) if ct.static_eval(isinstance(x, Spread)) else received(x) for x in ct.static_iter(extras)
    )


def follow_previous_kernel(settled: tuple[Any, ...] = ()) -> None:
    """Launched as a dependent, a kernel is set up while the last one ends. Until then it reads only what is settled."""
    if len(settled) > 0:
        ct.grid_dependency_control_launch_dependents()
        ct.grid_dependency_control_wait(settled=settled)
    else:
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()


def finish(
    function: Epilogue | None,
    sums: tuple[ct.Tile, ...],
    extras: tuple[Any, ...],
    outs: tuple[Any, ...],
    at: Place,
    eviction: ct.Eviction = ct.Eviction.NORMAL,
    by_tma: bool = True,
) -> None:
    given: Any = sums if function is None else ct.elementwise(function, *sums, *extras)
    results = given if ct.static_eval(isinstance(given, tuple)) else (given,)
    ct.static_assert(
        len(results) == len(outs),
        f"the epilogue gives {len(results)} results for {len(outs)} outputs; give out_dtype a dtype for each",
    )
    for out, result in ct.static_iter(zip(outs, results, strict=True)):
        at.store(out, ct.broadcast_to(result, sums[0].shape), eviction, by_tma)


def _narrowed(sums: tuple[ct.Tile, ...]) -> tuple[ct.Tile, ...]:
    """An epilogue gets the sums of float32 in that dtype, however they were made."""
    return tuple(total.astype(ct.float32) for total in ct.static_iter(sums))


def _times(x: ct.Tile | None, y: ct.Tile | None) -> Any:
    """The outer product of two columns, either of which may be missing."""
    if y is None:
        return x
    return y.transpose() if x is None else x * y.transpose()


def _step_product(x: ct.Tile, y: ct.Tile) -> ct.Tile:
    return ct.mma(x, y.transpose(), ct.zeros((x.shape[0], y.shape[0]), ct.float32))


def scaled_step(
    sums: tuple[ct.Tile, ...], left: Operand, pieces: tuple[tuple[Operand, Any], ...], at: Place, step: Any, T: Tiles
) -> tuple[ct.Tile, ...]:
    """Adds a step's product, times the factors of its blocks, for each piece: a right operand and its first row."""
    width = T.columns // T.parts

    def factors() -> tuple[Any, ...]:
        """The right's come first. They are scalars, which no producer loads ahead."""
        owns = tuple(right.factors(at, column, step, width) for right, column in ct.static_iter(pieces))
        common = left.factors(at, at.row, step, T.rows)
        return tuple(_times(common, own) for own in ct.static_iter(owns))

    x = left.tile(at, at.row, step, (T.rows, T.depth), T.evictions[0])
    ys = tuple(right.tile(at, row, step, (width, T.depth), T.evictions[1]) for right, row in ct.static_iter(pieces))
    first, owns = _step_product(x, ys[0]), factors()  # which arrive while that runs
    return tuple(
        total + (first if k == 0 else _step_product(x, ys[k])) * owns[k] for k, total in ct.static_iter(enumerate(sums))
    )


@functools.lru_cache(maxsize=256)
def product_kernel(function: Epilogue | None, schedule: ct.Schedule | None) -> ct.kernel:
    def make_tile(
        place: Place, left: Operand, rights: tuple[Operand, ...], extras: Any, outs: Any, T: Tiles, FAST: bool
    ) -> None:
        place = within(place, T, left.rows, rights[0].rows)
        width = T.columns // T.parts
        shape = T.rows, width
        is_turned = left.encoding is None and rights[0].encoding is not None  # only a left operand can be in registers
        parts = tuple(
            dataclasses.replace(place, column=place.column + k * width) for k in ct.static_iter(range(T.parts))
        )
        pieces = ct.static_eval(tuple((right, part.column) for part in parts for right in rights))

        def advance(sums: tuple[Any, ...], at: Place, step: Any, depth: int) -> tuple[Any, ...]:
            if left.encoding is not None:
                x, x_scales = left.scaled_tile(at, at.row, step, (T.rows, depth), T.evictions[0])
                y, y_scales = rights[0].scaled_tile(at, at.column, step, (width, depth), T.evictions[1])
                return (ct.mma_scaled(x, x_scales, y.transpose(), y_scales.transpose(), sums[0]),)
            if left.has_factors or rights[0].has_factors:
                return scaled_step(sums, left, pieces, at, step, T)
            x = left.tile(at, at.row, step, (T.rows, depth), T.evictions[0])
            ys = tuple(
                right.tile(at, column, step, (width, depth), T.evictions[1]) for right, column in ct.static_iter(pieces)
            )
            if is_turned:
                return tuple(ct.mma(y, x.transpose(), total) for y, total in ct.static_iter(zip(ys, sums, strict=True)))
            if FAST and x.dtype == ct.float32:
                return (ct.mma(x.astype(ct.tfloat32), ys[0].transpose().astype(ct.tfloat32), sums[0]),)
            return tuple(
                ct.mma(x, y.transpose(), total, use_fast_acc=FAST)
                for y, total in ct.static_iter(zip(ys, sums, strict=True))
            )

        dtype = ct.float64 if left.values.dtype == ct.float64 or T.is_wide else ct.float32
        sums = (ct.zeros(shape[::-1] if is_turned else shape, dtype),) * len(pieces)

        def wholes() -> tuple[Any, ...]:
            return tuple(right.whole_factors(place, column, width) for right, column in ct.static_iter(pieces))

        # Few sums leave registers for what their end needs, which then arrives while the weights stream by.
        ahead = (wholes(), loaded(extras, place, shape)) if is_turned and T.rows <= _FEW_ROWS and T.parts == 1 else None
        for step in range(*place.steps):
            sums = advance(sums, place, step, T.depth)
        if place.edges is not None:
            for piece in range(*place.edges.pieces):
                cut = dataclasses.replace(place, origin=0, depth_span=place.edges.span(piece))
                sums = advance(sums, cut, 0, place.edges.depth)
        owns = wholes() if ahead is None else ahead[0]
        sums = tuple(
            _times(total.transpose() if is_turned else total, own)
            for own, total in ct.static_iter(zip(owns, sums, strict=True))
        )
        if T.is_wide and function is not None:
            sums = _narrowed(sums)
        for k, part in ct.static_iter(enumerate(parts)):
            finish(
                function,
                sums[k * len(rights) : (k + 1) * len(rights)],
                loaded(extras, part, shape) if ahead is None else ahead[1],
                outs,
                part,
                T.evictions[2],
                T.stores_by_tma,
            )

    @ct.kernel
    def product(
        left: Operand,
        rights: tuple[Operand, ...],
        division: Any,
        extras: tuple[Any, ...],
        outs: tuple[Any, ...],
        T: ct.Constant[Tiles],
        FAST: ct.Constant[bool],
    ) -> None:
        """Stores `function(left @ right.T for each of the rights, *extras)`."""
        left, rights, extras, outs = bare(left, rights, extras, outs)
        follow_previous_kernel(ct.static_eval(tuple(x for right in rights for x in right.settled_arrays)))
        division.walk(T, left.depth, lambda place: make_tile(place, left, rights, extras, outs, T, FAST))

    return product.replace_hints(schedule=schedule)


def _sum_shares(shares: ct.Array, place: Place, shape: tuple[int, int]) -> ct.Tile:
    total, padded = ct.zeros(shape, shares.dtype), (_SHARES,) + (1,) * len(place.batch) + shape
    for first in range(0, shares.shape[0], _SHARES):
        some = ct.load_at(shares, (first, *place.batch, place.row, place.column), padded, padding_mode=ZERO)
        total += ct.sum(some, 0).reshape(shape)
    return total


@functools.lru_cache(maxsize=64)
def merge_kernel(function: Epilogue | None) -> ct.kernel:
    @ct.kernel
    def merge(
        shares: tuple[ct.Array, ...],
        batches: Batches,
        extras: tuple[Any, ...],
        outs: tuple[ct.Array, ...],
        SHAPE: ct.Constant[tuple[int, int]],
        IS_WIDE: ct.Constant[bool],
    ) -> None:
        """Ends a product whose depth was split. No block waits for another, and the order of the sum is fixed."""
        shares, extras, outs = bare(shares, extras, outs)
        place = Place(unravel(ct.bid(2), batches.extents), ct.bid(0) * SHAPE[0], ct.bid(1) * SHAPE[1])
        follow_previous_kernel()
        sums = tuple(_sum_shares(array, place, SHAPE) for array in ct.static_iter(shares))
        finish(function, _narrowed(sums) if IS_WIDE else sums, loaded(extras, place, SHAPE), outs, place)

    return merge


@ct.kernel
def copy(operand: Operand, out: ct.Array, SHAPE: ct.Constant[tuple[int, int]]) -> None:
    place = Place(unravel(ct.bid(2), out.shape[:-2]), ct.bid(1) * SHAPE[0], ct.bid(0) * SHAPE[1])
    tile = operand.tile(place, place.row, ct.bid(0), SHAPE)
    factors = operand.whole_factors(place, place.row, SHAPE[0])
    place.store(out, tile if factors is None else tile * factors)
