"""Makes the parameters of the IR, and from them the values that the kernel's own parameters hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

from hocket import _core
from hocket._dtypes import int32, int64
from hocket._frontend.scope import from_host
from hocket._frontend.signature import (
    Argument,
    ArrayArgument,
    ConstantArgument,
    DataclassArgument,
    Dimension,
    ListArgument,
    ScalarArgument,
    TupleArgument,
)
from hocket._frontend.structure import new_dataclass
from hocket._language.arrays import Array
from hocket._language.context import builder
from hocket._language.tile import Tile
from hocket._language.values import STATIC, Symbol, operand, typed

_RECORD_ALIGNMENT = 8
_RECORD_ALIAS = -1


def _array(layout: ArrayArgument, base: _core.Value, read: Callable[[int, Dimension], _core.Value]) -> Array:
    """`read` gives each extent and stride that is not constant, from its position among them all."""

    def constant(number: int) -> Tile:
        return Tile(builder().convert(number, layout.index_dtype.core))

    parts = tuple(
        Tile(read(position, dimension)) if dimension.constant is None else constant(dimension.constant)
        for position, dimension in enumerate(layout.extents + layout.strides)
    )
    rank = len(layout.extents)
    return Array(Symbol(base), (constant(0),) * rank, parts[:rank], parts[rank:])


@dataclass(frozen=True, eq=False)
class ArrayList:
    """A parameter that is a list of arrays. It has a `len`, and takes a run-time index."""

    _records: Symbol
    _length: Tile
    _element: ArrayArgument = field(metadata=STATIC)

    def __getitem__(self, index: object) -> Array:
        element = self._element
        words = 1 + 2 * len(element.extents)
        item = _core.ListItem(typed(self._records), typed(self._length), words, operand(index, "the index of a list"))

        def read(position: int, dimension: Dimension) -> _core.Value:
            word = builder().list_integer(item, 1 + position, element.index_dtype.core)
            return builder().assume_divisible_by(word, dimension.divisible_by)

        return _array(element, builder().list_pointer(item, element.dtype.core, element.alias, element.alignment), read)

    def __repr__(self) -> str:
        return f"<a list of arrays of {self._element.dtype}>"


def _array_parameter(name: str, layout: ArrayArgument) -> Array:
    def read(position: int, dimension: Dimension) -> _core.Value:
        is_stride, axis = divmod(position, len(layout.extents))
        part = f"{name}_{'stride' if is_stride else 'extent'}{axis}"
        return builder().scalar_parameter(layout.index_dtype.core, part, dimension.divisible_by, dimension.nonnegative)

    return _array(layout, builder().pointer_parameter(layout.dtype.core, name, layout.alignment, layout.alias), read)


def parameter(name: str, argument: Argument) -> object:
    match argument:
        case ConstantArgument(value):
            return from_host(value)
        case ScalarArgument(dtype, divisible_by):
            return Tile(builder().scalar_parameter(dtype.core, name, divisible_by, False))
        case ArrayArgument():
            return _array_parameter(name, argument)
        case ListArgument(element):
            records = builder().pointer_parameter(int64.core, name, _RECORD_ALIGNMENT, _RECORD_ALIAS)
            length = builder().scalar_parameter(int32.core, f"{name}_length", 1, True)
            return ArrayList(Symbol(records), Tile(length), element)
        case TupleArgument(items):
            return tuple(parameter(f"{name}_{position}", item) for position, item in enumerate(items))
        case DataclassArgument(cls, items):
            names = [each.name for each in dataclasses.fields(cls)]
            return new_dataclass(
                cls, {each: parameter(f"{name}_{each}", item) for each, item in zip(names, items, strict=True)}
            )
