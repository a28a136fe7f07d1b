"""Arrays in global memory, and views of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from hocket import _core
from hocket._context import builder, current, operation
from hocket._dtypes import DType, dtype_from_core, int32, int64
from hocket._errors import TileTypeError
from hocket._language import access
from hocket._language.enums import Eviction, MemoryOrder, MemoryScope, PaddingMode
from hocket._language.tile import Index, Shape, Tile, TileLike
from hocket._language.values import (
    STATIC,
    Symbol,
    as_tuple,
    constant_int,
    constant_ints,
    number_of,
    operand,
    operands,
    typed,
)


@dataclass(frozen=True, eq=False)
class Array:
    """A strided view of global memory. A kernel reads it with `load` or `gather`, not with subscripts.

    Attributes:
        shape: The extents, as scalars.
        strides: The strides in elements, as scalars.
    """

    _base: Symbol
    _origins: tuple[Tile, ...]
    shape: tuple[Tile, ...]
    strides: tuple[Tile, ...]

    @property
    def dtype(self) -> DType:
        return dtype_from_core(self._base._value.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @operation
    def slice(self, axis: int, start: Tile | int, stop: Tile | int) -> Array:
        """The elements from `start` up to `stop` along an axis. The view has its own edges, and counts from `start`."""
        bounds = operand(start, "start"), operand(stop, "stop")
        sliced = builder().slice(self._core(), constant_int(axis, "axis"), *bounds)
        return dataclasses.replace(
            self, _origins=tuple(map(Tile, sliced.origins)), shape=tuple(map(Tile, sliced.extents))
        )

    @operation
    def tiled_view(
        self,
        tile_shape: Shape,
        *,
        padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
        traversal_steps: Shape | None = None,
    ) -> TiledView:
        """The array as tiles of one shape. Tile i starts at `i * step`; by default the steps are the tile's extents."""
        shape = constant_ints(tile_shape, "tile_shape")
        steps = shape if traversal_steps is None else constant_ints(traversal_steps, "traversal_steps")
        view = TiledView(self, shape, steps or (1,) * self.ndim, padding_mode)
        view._select((0,) * self.ndim)  # so that a bad shape is reported here
        return view

    @operation
    def as_strided(self, shape: Index, strides: Index, *, origin: Index | None = None) -> Array:
        """Another view of the memory of an array that is not a slice. Nothing checks that it stays within that.

        Index i along axis k lies `(origin[k] + i) * strides[k]` elements past the array's first.
        """
        if any(number_of(start) != 0 for start in self._origins):
            raise TileTypeError("as_strided takes a whole array, not a slice", "use origin=")
        extents = as_tuple(shape)
        groups = [(0,) * len(extents) if origin is None else as_tuple(origin), extents, as_tuple(strides)]
        if any(len(group) != len(extents) for group in groups):
            raise TileTypeError("shape, strides and origin must have one length")
        parts = [operands(group, "a part of a view") for group in groups]
        is_wide = any(_core.dtype_of(part) == int64._core for group in parts for part in group)
        dtype = (int64 if is_wide else int32)._core
        origins, extents, steps = (
            tuple(Tile(builder().as_integer_scalar(part, dtype, "a part of a view")) for part in group)
            for group in parts
        )
        current().touches_gaps = True
        return Array(self._base, origins, extents, steps)

    @operation
    def as_bytes(self) -> Array:
        """An array of 4-bit elements as uint8. Each byte is two neighbours along the axis of stride 1."""
        viewed, classes = array_of(builder().as_bytes(self._core())), current().alias_classes
        classes[viewed._base] = classes[self._base]
        return viewed

    @operation
    def get_raw_memory(self) -> RawArrayMemory:
        """The memory that starts at the array's first element."""
        current().touches_gaps = True
        return RawArrayMemory(self)

    def _core(self) -> _core.ArrayParts:
        groups = ([typed(part) for part in group] for group in (self._origins, self.shape, self.strides))
        return _core.ArrayParts(typed(self._base), *groups)

    def __repr__(self) -> str:
        return f"<an array of {self.dtype} with rank {self.ndim}>"


def array_of(parts: _core.ArrayParts) -> Array:
    origins, extents, strides = (tuple(map(Tile, group)) for group in (parts.origins, parts.extents, parts.strides))
    return Array(Symbol(parts.base), origins, extents, strides)


def _atomic_store(op: str) -> Callable[[TiledView, Index, TileLike], None]:
    def method(self: TiledView, index: Index, update: TileLike, /) -> None:
        access.atomic(op, self._select(index), (update,), True, MemoryOrder.RELAXED, MemoryScope.DEVICE)

    method.__name__ = f"atomic_store_{op}"
    method.__doc__ = f"Combines `update` into a tile of the array with a relaxed atomic {op} on each element."
    return operation(method)


@dataclass(frozen=True, eq=False)
class TiledView:
    """An array seen as tiles. `Array.tiled_view` makes one."""

    _array: Array
    tile_shape: tuple[int, ...] = field(metadata=STATIC)
    traversal_steps: tuple[int, ...] = field(metadata=STATIC)
    _padding_mode: PaddingMode

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @operation
    def num_tiles(self, axis: int) -> Tile:
        """How many tiles start inside the array along an axis."""
        along = constant_int(axis, "axis")
        return Tile(builder().num_tiles(self._array._core(), along, self.traversal_steps, range(self._array.ndim)))

    @operation
    def load(
        self,
        index: Index,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
        eviction: Eviction = Eviction.NORMAL,
        unroll: int | None = None,
    ) -> Tile:
        """The tile with this index. See `ct.load`."""
        fill = access.padding(self._padding_mode, self.dtype)
        return access.load(
            self._select(index),
            fill,
            access.options(check_bounds, latency, allow_tma, eviction=eviction, unroll=unroll),
        )

    @operation
    def store(
        self,
        index: Index,
        tile: TileLike,
        *,
        check_bounds: bool = True,
        latency: int | None = None,
        allow_tma: bool | None = None,
        eviction: Eviction = Eviction.NORMAL,
        unroll: int | None = None,
    ) -> None:
        """Writes the tile with this index. Unlike `ct.store`, it broadcasts `tile`."""
        access.store(
            self._select(index),
            tile,
            access.options(check_bounds, latency, allow_tma, eviction=eviction, unroll=unroll),
        )

    atomic_store_add = _atomic_store("add")
    atomic_store_min = _atomic_store("min")
    atomic_store_max = _atomic_store("max")
    atomic_store_and = _atomic_store("and")
    atomic_store_or = _atomic_store("or")
    atomic_store_xor = _atomic_store("xor")

    def _select(self, index: Index) -> _core.Selection:
        array = self._array
        indices = operands(index, "an index")
        return builder().select_tile(array._core(), indices, self.tile_shape, self.traversal_steps, range(array.ndim))

    def __repr__(self) -> str:
        return f"<a view of {self.dtype} tiles of shape {self.tile_shape}>"


def _atomic_at_offset(op: str) -> Callable[..., Tile]:
    def method(
        self: RawArrayMemory,
        offset: TileLike,
        update: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        return access.atomic(op, self._select(offset, mask), (update,), False, memory_order, memory_scope)

    method.__name__ = f"atomic_{op}_offset"
    method.__doc__ = f"As `ct.atomic_{op}`, at offsets."
    return operation(method)


@dataclass(frozen=True, eq=False)
class RawArrayMemory:
    """An array's memory, addressed by offsets in elements. Strides play no part, and no bounds are checked."""

    _array: Array

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @operation
    def load_offset(
        self,
        offset: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        padding_value: TileLike = 0,
        latency: int | None = None,
    ) -> Tile:
        """As `ct.gather`, at offsets."""
        fill = operand(padding_value, "padding_value")
        return access.load(self._select(offset, mask), fill, access.options(False, latency))

    @operation
    def store_offset(
        self, offset: TileLike, value: TileLike, /, *, mask: TileLike | None = None, latency: int | None = None
    ) -> None:
        """As `ct.scatter`, at offsets."""
        access.store(self._select(offset, mask), value, access.options(False, latency))

    @operation
    def atomic_cas_offset(
        self,
        offset: TileLike,
        expected: TileLike,
        desired: TileLike,
        /,
        *,
        mask: TileLike | None = None,
        memory_order: MemoryOrder = MemoryOrder.ACQ_REL,
        memory_scope: MemoryScope = MemoryScope.DEVICE,
    ) -> Tile:
        """As `ct.atomic_cas`, at offsets."""
        return access.atomic("cas", self._select(offset, mask), (expected, desired), False, memory_order, memory_scope)

    atomic_xchg_offset = _atomic_at_offset("xchg")
    atomic_add_offset = _atomic_at_offset("add")
    atomic_min_offset = _atomic_at_offset("min")
    atomic_max_offset = _atomic_at_offset("max")
    atomic_and_offset = _atomic_at_offset("and")
    atomic_or_offset = _atomic_at_offset("or")
    atomic_xor_offset = _atomic_at_offset("xor")

    def _select(self, offset: TileLike, mask: TileLike | None) -> _core.Selection:
        return builder().select_offsets(self._array._core(), operand(offset, "offset"), access.mask(mask))

    def __repr__(self) -> str:
        return f"<raw memory of {self.dtype}>"


@dataclass(frozen=True)
class Slice:
    """For `load_advanced_indexing`: a constant number of elements along an axis, from any `start`."""

    start: Tile | int
    length: int = field(metadata=STATIC)
