"""From a product's arrays to launches: lines up their axes, plans, and makes the workspaces."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import hocket as ct
from hocket.ops._arrays import LINE, address_of, broadcast_to, empty, is_array, is_on_gpu, launch, sm_count, strides_of
from hocket.ops._products import float16_pairs, kernels, narrow_plans, planning, tokens
from hocket.ops._products.epilogues import rescale, rescale_span
from hocket.ops._products.kernels import Epilogue, Spread
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import (
    Batches,
    DepthGroups,
    FewRowGroups,
    Marked,
    RowGroupRuns,
    RowGroups,
    Tiles,
    list_spans,
    list_tiles,
    more_than,
)
from hocket.ops._products.planning import Plan, Side, Work
from hocket.ops._scalars import sent

_MERGED_TILE = 4, 128
_SPLIT_TILES = (1, 1024), (16, 512)  # of an operand that is contiguous along its depth, and of one that is not
_BY_TMA = 16  # bytes, the alignment that it needs
_MOST_UNLISTED = 64  # rows of a group
_FEW_WAVES = 2  # of clusters, that find their groups faster than a kernel could list them
_FEWEST_DRAWN_STEPS = 128  # of an SM, that repay the wait for its first ticket and for its spare ones
_SPARE_TICKETS = 2  # for each SM
_MOST_SORTED = 1023  # groups
_SHORTEST_SORTED = 128  # the mean depth of such groups


@dataclasses.dataclass(frozen=True)
class Product:
    """`outs = function(left @ right.T for each of the rights, *extras)`.

    Attributes:
        batch: Every array has these axes before its last two, or else none.
        extras: Numbers, None, and arrays that broadcast against the result.
        fast: Whether 8-bit floats may be summed in less than float32 precision, and float32 be taken as tfloat32.
        token_axis: That of the result, -2 or -1, along which a server's count of tokens changes from call to call.
    """

    left: Operand
    rights: tuple[Operand, ...]
    outs: tuple[Any, ...]
    batch: tuple[int, ...] = ()
    function: Epilogue | None = None
    extras: tuple[Any, ...] = ()
    fast: bool = False
    token_axis: int | None = None

    def transposed(self) -> Product:
        extras = tuple(_matrix(x).swapaxes(-1, -2) if is_array(x) else x for x in self.extras)
        outs = tuple(out.swapaxes(-1, -2) for out in self.outs)
        axis = self.token_axis and -3 - self.token_axis
        return dataclasses.replace(
            self, left=self.rights[0], rights=(self.left,), outs=outs, extras=extras, token_axis=axis
        )

    @property
    def has_factors(self) -> bool:
        return self.left.has_factors or self.rights[0].has_factors

    @property
    def block(self) -> int:
        """How many neighbours along the depth belong together, since they share scales of 8 bits."""
        return max(1 if x.encoding is None else x.encoding.block for x in (self.left, *self.rights))

    @property
    def gpu(self) -> int | None:
        return self.outs[0].get_device() if is_on_gpu(self.outs[0]) else None

    @property
    def is_promoted(self) -> bool:
        return self.has_factors or (self.left.values.itemsize == 1 and not self.fast and self.left.encoding is None)

    def work(self) -> Work:
        right, out = self.rights[0], self.outs[0]
        is_least = right.encoding is not None and self.left.rows <= narrow_plans.FEWEST_ROWS
        return Work(
            left=_side(self.left, self.token_axis == -2 and not is_least),
            right=_side(right, self.token_axis == -1),
            depth=self.left.depth,
            itemsize=self.left.values.itemsize,
            out_itemsize=sum(out.itemsize for out in self.outs),
            batches=math.prod(self.batch),
            rights=len(self.rights),
            is_tf32=self.fast and self.left.values.itemsize == 4,
            is_promoted=self.is_promoted,
            has_factors=self.has_factors,
            epilogue_arrays=None if self.function in (None, rescale, rescale_span) else sum(map(is_array, self.extras)),
            is_result_transposed=strides_of(out)[-2] == 1 != strides_of(out)[-1],
            is_settled=right.is_settled,
            gpu=self.gpu,
        )

    def spread_extras(self) -> tuple[Any, ...]:
        return tuple(_spread(_matrix(x), self.batch) if is_array(x) else sent(x, self.left.values) for x in self.extras)

    def launch(self, grid: tuple[int, ...], division: object, plan: Plan) -> None:
        left = tokens.along(-2, self.left) if self.token_axis == -2 else self.left
        rights = tokens.along(-2, self.rights) if self.token_axis == -1 else self.rights
        extras, outs = tokens.along(self.token_axis, (self.spread_extras(), self.outs))
        arguments = left, rights, division, extras, outs, plan.tiles, self.fast
        kernel = kernels.product_kernel(self.function, plan.schedule)
        launch(self.outs[0], grid, kernel, arguments, early=True)

    def grid(self, rows: int, columns: int) -> tuple[int, int, int]:
        return ct.cdiv(self.left.rows, rows), ct.cdiv(self.rights[0].rows, columns), math.prod(self.batch)


def _matrix(x: Any) -> Any:
    return x if x.ndim >= 2 else x[(None,) * (2 - x.ndim)]


def _spread(x: Any, batch: tuple[int, ...]) -> Spread:
    down, across = (x.shape[axis] > 1 and strides_of(x)[axis] != 0 for axis in (-2, -1))
    return Spread(x if x.ndim == 2 else broadcast_to(x, (*batch, *x.shape[-2:])), (down, across))


def _side(operand: Operand, has_tokens: bool = False) -> Side:
    rows = tokens.rounded(operand.rows) if has_tokens else operand.rows
    if operand.encoding is not None:
        return Side(rows, operand.encoding.bits / 8, has_signed_scales=operand.encoding.block == 16)
    x, size = operand.values, operand.values.itemsize
    down, along = (stride if extent > 1 else 0 for extent, stride in zip(x.shape[-2:], strides_of(x)[-2:], strict=True))
    is_transposed = down == 1 and along != 1
    pitch, unit = (along, down) if is_transposed else (down, along)
    start = address_of(x) % _BY_TMA if has_tokens else address_of(x)  # where each call's tokens lie picks no plan
    alignment = math.gcd(pitch * size, start, LINE)
    is_direct = unit in (0, 1) and pitch >= 0 and not (is_transposed and size == 1)
    has_row_factors = operand.has_factors and operand.scale_rows == 1
    return Side(rows, size, is_transposed, alignment if is_direct else 1, has_row_factors, is_rounded=has_tokens)


def _copied(operand: Operand, dtype: str | None = None, transposed: bool = False) -> Any:
    """The operand's numbers in a workspace whose rows start on lines, or else whose columns do."""
    lines, length = (operand.depth, operand.rows) if transposed else (operand.rows, operand.depth)
    out = empty(operand.values, (*operand.values.shape[:-2], lines, ct.cdiv(length, LINE) * LINE), dtype)[..., :length]
    return copy_to(out.swapaxes(-1, -2) if transposed else out, operand)


def copy_to(out: Any, operand: Operand) -> Any:
    *batch, rows, depth = out.shape
    tile = (64, 64) if _side(operand).is_transposed else (64, 128) if strides_of(out)[-1] > 1 else (16, 256)
    grid = ct.cdiv(depth, tile[1]), ct.cdiv(rows, tile[0]), math.prod(batch)
    launch(out, grid, kernels.copy, (operand, out, tile))
    return out


def _decoded(operand: Operand, transposed: bool) -> Operand:
    if operand.encoding is None:
        return operand
    dtype = str(getattr(operand.encoding, "dtype", "bfloat16"))
    return Operand(_copied(dataclasses.replace(operand, wholes=None), dtype, transposed), wholes=operand.wholes)


def _aligned(operand: Operand) -> Operand:
    return dataclasses.replace(operand, values=_copied(operand))


def _applies_scales(product: Product) -> bool:
    """Whether tensor cores take both operands with their scales, which must be of one kind."""
    left, right = (
        None if x.encoding is None or x.scales is None else (getattr(x.encoding, "scale", None), x.encoding.block)
        for x in (product.left, product.rights[0])
    )
    if left is None or left != right or not ct.tune.limits(product.gpu).applies_scales:
        return False
    return left[0] == ct.float8_e8m0fnu or product.left.encoding.bits == product.rights[0].encoding.bits == 4


def _with_decoding(product: Product, streams: bool, transposed: bool = False) -> Product:
    """The right operands may be decoded in registers, as they stream by. Any other is decoded once, beforehand."""
    if _applies_scales(product):
        return product
    streams = streams and getattr(product.rights[0].encoding, "bits", 6) != 6
    rights = product.rights if streams else tuple(_decoded(right, transposed) for right in product.rights)
    return dataclasses.replace(product, left=_decoded(product.left, transposed), rights=rights)


def _plan(product: Product, work: Work, like: Any) -> Plan:
    choose = planning.choose if product.rights[0].encoding is None else narrow_plans.choose
    return choose(work, sm_count(like))


def multiply(product: Product) -> None:
    if 0 in product.outs[0].shape:
        return
    if product.left.encoding is not None and product.left.rows > product.rights[0].rows:
        product = product.transposed()
    product = _with_decoding(product, product.left.rows <= narrow_plans.MOST_ROWS_TO_STREAM)
    follow(product, _plan(product, product.work(), product.outs[0]))


def follow(product: Product, plan: Plan) -> None:
    if plan.copied[0]:
        product = dataclasses.replace(product, left=_aligned(product.left))
    if plan.copied[1]:
        product = dataclasses.replace(product, rights=tuple(map(_aligned, product.rights)))
    if plan.tiles.is_in_pairs:
        _multiply_pairs(product, plan)
    elif plan.splits > 1:
        _multiply_split(product, plan)
    else:
        _multiply_batches(product, plan)


def _multiply_batches(product: Product, plan: Plan, share: int | None = None) -> None:
    """Where the GPU orders the blocks, those that share a tile of the larger operand are made neighbours."""
    product = product.transposed() if plan.swapped else product
    down, across, batches = product.grid(plan.tiles.rows, plan.tiles.columns)
    columns_first = plan.schedule.persistent is False and product.left.rows > product.rights[0].rows
    grid = (across, down, batches) if columns_first else (down, across, batches)
    product.launch(grid, Batches(product.batch, share, columns_first), plan)


def _multiply_split(product: Product, plan: Plan) -> None:
    steps, out = ct.cdiv(product.left.depth, plan.tiles.depth), product.outs[0]
    share = ct.cdiv(steps, plan.splits)
    may_turn = len(product.rights) == 1 and product.rights[0].wholes is None
    if strides_of(out)[-2] < strides_of(out)[-1] and may_turn:  # so that merging walks along rows
        product, plan = product.transposed(), dataclasses.replace(plan, swapped=not plan.swapped)
    batch = ct.cdiv(steps, share), *product.batch
    dtype = "float64" if product.left.values.itemsize == 8 or plan.tiles.is_wide else "float32"
    shares = tuple(empty(out, (*batch, *product.outs[0].shape[-2:]), dtype) for _ in product.rights)
    _multiply_batches(dataclasses.replace(product, outs=shares, batch=batch, function=None, extras=()), plan, share)
    shares, extras, outs = tokens.along(product.token_axis, (shares, product.spread_extras(), product.outs))
    arguments = shares, Batches(product.batch), extras, outs, _MERGED_TILE, plan.tiles.is_wide
    grid, merge = product.grid(*_MERGED_TILE), kernels.merge_kernel(product.function)
    launch(out, grid, merge, arguments, early=True)


def _in_pairs(product: Product, side: int, T: Tiles) -> tuple[Any, Any]:
    """The parts and the factors of the left operand, or of the right, in whole tiles."""
    operand, extent = ((product.left, T.rows), (product.rights[0], T.columns))[side]
    rows, x = ct.cdiv(operand.rows, extent) * extent, operand.values
    parts, factors = empty(x, (2, rows, ct.cdiv(operand.depth, T.depth) * T.depth), "float16"), empty(x, (rows,))
    shape = _SPLIT_TILES[_side(operand).is_transposed]
    arguments = tokens.along(-2 if product.token_axis == side - 2 else None, operand), parts, factors, shape, side == 1
    launch(x, (rows // shape[0],), float16_pairs.split_rows, arguments, early=True)
    return parts, factors


def _multiply_pairs(product: Product, plan: Plan) -> None:
    T, out = plan.tiles, product.outs[0]
    down, across, _ = product.grid(T.rows, T.columns)
    left, right = _in_pairs(product, 0, T), _in_pairs(product, 1, T)
    marks = empty(out, (down, across), "int32")
    extras, outs = tokens.along(product.token_axis, (product.spread_extras(), product.outs))
    arguments = *zip(left, right, strict=True), extras, outs, marks, T
    launch(out, (down, across), float16_pairs.product_kernel(product.function), arguments, early=True)
    product.launch(
        (down, across),
        Marked(marks),
        Plan(Tiles(T.rows, T.columns, 32, is_wide=True), schedule=ct.Schedule(persistent=False)),
    )


def spans_from(ends: Any, extent: int, unit: int = 1) -> Any:
    """What `list_spans` gives. Short groups mostly write, and all write alike, so they keep their order."""
    spans, groups = empty(ends, (3, len(ends))), len(ends)
    sorts = groups <= _MOST_SORTED and extent >= _SHORTEST_SORTED * groups
    launch(ends, (1,), list_spans, (ends, spans, extent, unit, more_than(groups), sorts), early=True)
    return spans


def tiles_from(ends: Any, rows: int, across: int, T: Tiles, right: Operand) -> tuple[tuple[int], RowGroups]:
    """A grid, and what `list_tiles` gives it. With tickets, spare blocks let an SM that is ahead take more tiles.

    A kernel that draws tickets cannot be cut or divided, as products of wide or encoded elements may have to be.
    """
    groups, sms = len(ends), sm_count(ends)
    entries = min(ct.cdiv(rows, T.rows) + groups, rows) * across
    is_long = entries * ct.cdiv(right.depth, T.depth) >= _FEWEST_DRAWN_STEPS * sms
    draws = is_long and right.encoding is None and right.values.itemsize <= 2
    memory = empty(ends, (5, entries))
    listed = RowGroups(memory[:4], memory[4] if draws else None, groups)
    launch(ends, (groups + 1,), list_tiles, (ends, listed, rows, across, T.rows, more_than(groups)), early=True)
    return (entries + draws * _SPARE_TICKETS * sms,), listed


def multiply_depth_groups(product: Product, ends: Any) -> None:
    """The one batch axis counts groups, each of which sums its own span of the depth."""
    if 0 in product.outs[0].shape:
        return
    unit, product = product.block, _with_decoding(product, streams=False, transposed=True)  # which TMA can cut
    work = dataclasses.replace(product.work(), depth=ct.cdiv(product.left.depth, len(ends)), is_grouped=True)
    plan = _plan(product, work, ends)
    is_sliced = product.left.encoding is not None or (work.left.is_transposed and work.right.is_transposed)
    groups = DepthGroups(spans_from(ends, product.left.depth, unit), not is_sliced)
    product.launch(product.grid(plan.tiles.rows, plan.tiles.columns), groups, plan)


def multiply_row_groups(product: Product, ends: Any) -> None:
    """The one batch axis counts groups, each of which has its own span of the rows of the left operand and result."""
    if 0 in product.outs[0].shape:
        return
    groups, rows = len(ends), product.left.rows
    # Groups are uneven, and a tile that is too short reads its right operand again: plan for twice the mean.
    mean = ct.cdiv(rows, max(groups, 1))
    product = _with_decoding(product, streams=True)
    work, step = product.work(), 128 if product.rights[0].encoding is None else 8
    left = dataclasses.replace(work.left, rows=min(ct.cdiv(2 * mean, step) * step, rows))
    work = dataclasses.replace(work, left=left, batches=max(min(groups, rows), 1), is_grouped=True)
    plan = _plan(product, work, ends)
    across = product.grid(plan.tiles.rows, plan.tiles.columns)[1]
    # A kernel that lists the tiles would add much to a short product. A long one needs its bands, which share L2.
    is_short = work.right.size < 1 and work.itemsize == 2 and work.left.rows <= min(plan.tiles.rows, _MOST_UNLISTED)
    ranks, resident = plan.schedule.split_k or 1, sm_count(ends) * (plan.schedule.blocks_per_sm or 1)
    if is_short and (ranks == 1 or rows * across * ranks <= _FEW_WAVES * resident):
        plan = dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, persistent=False))
        layout = ends, rows, across, more_than(groups)
        if ranks == 1:
            product.launch((min(resident, rows * across),), RowGroupRuns(*layout), plan)
        else:
            product.launch((rows * across,), FewRowGroups(*layout), plan)
        return
    product.launch(*tiles_from(ends, rows, across, plan.tiles, product.rights[0]), plan)
