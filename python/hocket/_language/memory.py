"""Loads, stores and atomics."""

from __future__ import annotations

from typing import Literal, TypeAlias

from hocket import _core
from hocket._context import builder, operation
from hocket._errors import TileTypeError
from hocket._language import access
from hocket._language.arrays import Array, Slice
from hocket._language.enums import Eviction, MemoryOrder, MemoryScope, PaddingMode
from hocket._language.tile import Index, Shape, Tile, TileLike
from hocket._language.values import as_tuple, constant_int, constant_ints, describe, operand, operands, typed

Order: TypeAlias = Literal["C", "F"] | tuple[int, ...]


def _core_array(array: object) -> _core.ArrayParts:
    if not isinstance(array, Array):
        raise TileTypeError(f"the first argument must be an array, not {describe(array)}")
    return array._core()


def _axes_in(order: Order, array: Array) -> tuple[int, ...]:
    if not isinstance(order, str):
        return constant_ints(order, "order")
    if order not in ("C", "F"):
        raise TileTypeError(f'order must be "C", "F" or a tuple of axes, not {order!r}')
    return tuple(range(array.ndim))[:: 1 if order == "C" else -1]


def select_tile(
    array: Array, index: Index, shape: Shape, order: Order, *, in_elements: bool = False
) -> _core.Selection:
    parts = _core_array(array)
    extents = constant_ints(shape, "shape")
    steps = () if in_elements else extents
    return builder().select_tile(parts, operands(index, "an index"), extents, steps, _axes_in(order, array))


def select_elements(array: Array, indices: Index, mask: TileLike | None = None) -> _core.Selection:
    return builder().select_elements(_core_array(array), operands(indices, "an index"), access.mask(mask))


def _slices(array: Array, indices: tuple[Tile | Slice, ...]) -> _core.Selection:
    items = as_tuple(indices)
    starts = [operand(item.start if isinstance(item, Slice) else item, "an index") for item in items]
    lengths = [
        constant_int(item.length, "the length of a Slice") if isinstance(item, Slice) else None for item in items
    ]
    return builder().select_slices(_core_array(array), starts, lengths)


def _shape_of(tile: TileLike) -> tuple[int, ...]:
    return tuple(typed(tile, "the stored value").shape)


@operation
def num_tiles(array: Array, /, axis: int, shape: Shape, order: Order = "C") -> Tile:
    """How many tiles of this shape cover the array along `axis`, which is counted after `order`."""
    parts = _core_array(array)
    return Tile(
        builder().num_tiles(parts, constant_int(axis, "axis"), constant_ints(shape, "shape"), _axes_in(order, array))
    )


@operation
def load(
    array: Array,
    /,
    index: Index,
    shape: Shape,
    *,
    order: Order = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> Tile:
    """Loads one tile of an array.

    Args:
        array: What to read.
        index: Which tile: along axis k it starts at element `index[k] * shape[k]`.
        shape: One extent for each axis of the array, or `()` for the single element at `index`.
        order: Tile axis k walks array axis `order[k]`. "F" reverses the axes. `index` and `shape` follow this order.
        padding_mode: What elements past the edge of the array are.
        check_bounds: False promises that no element is past the edge.
        latency: A hint from 1 to 10. Higher suggests fetching further ahead.
        allow_tma: A hint. False keeps the access off the tensor memory accelerator.
        memory_order: `WEAK`, `RELAXED` or `ACQUIRE`.
        memory_scope: Needed with every order but `WEAK`.
        eviction: A hint. `FIRST` suits what is touched once, and `LAST` what other blocks will soon want.
        unroll: A hint. Where threads copy the tile themselves, how many of a thread's accesses one turn of its loop
            makes. By default there is no loop. One that remains keeps the tile in local memory, and not in registers.
    """
    how = access.options(check_bounds, latency, allow_tma, memory_order, memory_scope, eviction=eviction, unroll=unroll)
    return access.load(select_tile(array, index, shape, order), access.padding(padding_mode, array.dtype), how)


@operation
def store(
    array: Array,
    /,
    index: Index,
    tile: TileLike,
    *,
    order: Order = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    memory_order: MemoryOrder = MemoryOrder.WEAK,
    memory_scope: MemoryScope = MemoryScope.NONE,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> None:
    """Stores a tile where `load` would read it. Elements past the edge are dropped.

    The tile must convert to the array's dtype by promotion. `memory_order` is `WEAK`, `RELAXED` or `RELEASE`.
    """
    how = access.options(check_bounds, latency, allow_tma, memory_order, memory_scope, eviction=eviction, unroll=unroll)
    access.store(select_tile(array, index, _shape_of(tile), order), tile, how)


@operation
def load_at(
    array: Array,
    /,
    offset: Index,
    shape: Shape,
    *,
    order: Order = "C",
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> Tile:
    """As `load`, but the tile starts at the element `offset`, which may be anywhere, even before the array."""
    selection = select_tile(array, offset, shape, order, in_elements=True)
    return access.load(
        selection,
        access.padding(padding_mode, array.dtype),
        access.options(check_bounds, latency, allow_tma, eviction=eviction, unroll=unroll),
    )


@operation
def store_at(
    array: Array,
    /,
    offset: Index,
    tile: TileLike,
    *,
    order: Order = "C",
    check_bounds: bool = True,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> None:
    """As `store`, but the tile starts at the element `offset`."""
    selection = select_tile(array, offset, _shape_of(tile), order, in_elements=True)
    access.store(selection, tile, access.options(check_bounds, latency, allow_tma, eviction=eviction, unroll=unroll))


@operation
def gather(
    array: Array,
    indices: Index,
    /,
    *,
    mask: TileLike | None = None,
    padding_value: TileLike = 0,
    check_bounds: bool = True,
    latency: int | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> Tile:
    """Loads the elements at `indices`: one integer tile or scalar for each axis, which broadcast together.

    An element whose mask is false, or whose index is negative or past the edge, is `padding_value`.
    """
    fill = operand(padding_value, "padding_value")
    return access.load(
        select_elements(array, indices, mask),
        fill,
        access.options(check_bounds, latency, eviction=eviction, unroll=unroll),
    )


@operation
def scatter(
    array: Array,
    indices: Index,
    value: TileLike,
    /,
    *,
    mask: TileLike | None = None,
    check_bounds: bool = True,
    latency: int | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> None:
    """Stores `value` where `gather` would read. Of several elements with one index, any may be the one that stays."""
    access.store(
        select_elements(array, indices, mask),
        value,
        access.options(check_bounds, latency, eviction=eviction, unroll=unroll),
    )


@operation
def load_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    /,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> Tile:
    """Loads the elements that are picked along one axis by a 1-D integer tile, and along each other by a `Slice`."""
    how = access.options(True, latency, allow_tma, eviction=eviction, unroll=unroll)
    return access.load(_slices(array, indices), access.padding(padding_mode, array.dtype), how)


@operation
def store_advanced_indexing(
    array: Array,
    indices: tuple[Tile | Slice, ...],
    tile: Tile,
    /,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
    eviction: Eviction = Eviction.NORMAL,
    unroll: int | None = None,
) -> None:
    """Stores a tile where `load_advanced_indexing` would read it."""
    selection = _slices(array, indices)
    if _shape_of(tile) != tuple(selection.shape):
        raise TileTypeError(f"the indices select the shape {tuple(selection.shape)}, but the value is {describe(tile)}")
    access.store(selection, tile, access.options(True, latency, allow_tma, eviction=eviction, unroll=unroll))


@operation
def atomic_cas(
    array: Array,
    indices: Index,
    expected: TileLike,
    desired: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Replaces each element that has the bits of `expected` with `desired`, and gives the old elements.

    Like every atomic, it indexes as `gather` does, and treats the elements one by one, in no set order.
    """
    return access.atomic(
        "cas", select_elements(array, indices), (expected, desired), check_bounds, memory_order, memory_scope
    )


@operation
def atomic_xchg(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Replaces each element with `update`, and gives the old elements."""
    return access.atomic("xchg", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def atomic_add(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Adds `update` to each element, and gives the old elements."""
    return access.atomic("add", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def add_gradient(total: Array, y: Tile, d_y: Tile, array: Array, /) -> None:
    """Adds to `total`, of the shape of `array`, the gradient of `sum(y * d_y)` with respect to that array.

    Only elementwise operations and broadcasts may lead from the array's loads to `y`. The adds are relaxed atomics.
    """
    builder().add_gradient(_core_array(total), typed(y), typed(d_y), _core_array(array))


@operation
def atomic_min(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Lowers each integer to `update` if that is less, and gives the old elements."""
    return access.atomic("min", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def atomic_max(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Raises each integer to `update` if that is greater, and gives the old elements."""
    return access.atomic("max", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def atomic_and(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Clears the bits of each integer that are clear in `update`, and gives the old elements."""
    return access.atomic("and", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def atomic_or(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Sets the bits of each integer that are set in `update`, and gives the old elements."""
    return access.atomic("or", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)


@operation
def atomic_xor(
    array: Array,
    indices: Index,
    update: TileLike,
    /,
    *,
    check_bounds: bool = True,
    memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
    memory_scope: MemoryScope = MemoryScope.DEVICE,
) -> Tile:
    """Flips the bits of each integer that are set in `update`, and gives the old elements."""
    return access.atomic("xor", select_elements(array, indices), (update,), check_bounds, memory_order, memory_scope)
