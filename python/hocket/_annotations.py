"""What annotations can say of a kernel's parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from hocket._dtypes import DType, find_dtype, int32, int64


def _index_dtype(field: str, value: object) -> DType:
    dtype = find_dtype(value)
    if dtype is None or dtype not in (int32, int64):
        raise ValueError(f"{field} must be int32 or int64, not {value!r}")
    return dtype


@dataclass(frozen=True)
class ConstantAnnotation:
    """Marks a parameter as a constant: the kernel is compiled once for each value."""


@dataclass(frozen=True)
class ScalarAnnotation:
    """Gives an integer parameter a dtype."""

    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _index_dtype("dtype", self.dtype))


@dataclass(frozen=True, kw_only=True)
class ArrayAnnotation:
    """Describes an array parameter, as in `Annotated[ct.Array, ct.ArrayAnnotation(...)]`.

    Attributes:
        index_dtype: The dtype of the array's extents and strides: int32 or int64.
        static_shape_dims: The axes whose extents are constants. Negative axes count from the end.
        static_stride_dims: The axes whose strides are constants.
        varying_shape_dims: The axes whose extents change from launch to launch, as a count of tokens does. One compiled
            kernel serves them all, but for 0.
        varying_stride_dims: The same for strides.
    """

    index_dtype: DType = int32
    static_shape_dims: tuple[int, ...] = ()
    static_stride_dims: tuple[int, ...] = ()
    varying_shape_dims: tuple[int, ...] = ()
    varying_stride_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "index_dtype", _index_dtype("index_dtype", self.index_dtype))
        for field in ("static_shape_dims", "static_stride_dims", "varying_shape_dims", "varying_stride_dims"):
            axes = getattr(self, field)
            if not isinstance(axes, tuple | list) or any(type(axis) is not int for axis in axes):
                raise TypeError(f"{field} must be a tuple of integers, not {axes!r}")
            object.__setattr__(self, field, tuple(axes))


@dataclass(frozen=True, kw_only=True)
class ListAnnotation:
    """Describes a parameter that is a list of arrays.

    Attributes:
        element: The `ArrayAnnotation` of each array. An annotation that holds one may be given instead.
    """

    element: Any

    def __post_init__(self) -> None:
        for candidate in (self.element, *getattr(self.element, "__metadata__", ())):
            if isinstance(candidate, ArrayAnnotation):
                object.__setattr__(self, "element", candidate)
                return
        raise TypeError(f"element must be an ArrayAnnotation or an annotation that holds one, not {self.element!r}")


_T = TypeVar("_T")

Constant: TypeAlias = Annotated[_T, ConstantAnnotation()]
"""`Constant` or `Constant[T]`: a parameter that is known at compile time."""

ScalarInt64: TypeAlias = Annotated[_T, ScalarAnnotation(int64)]
"""An integer parameter that arrives as int64."""

IndexedWithInt64: TypeAlias = Annotated[_T, ArrayAnnotation(index_dtype=int64)]
"""An array parameter whose extents and strides are int64."""
