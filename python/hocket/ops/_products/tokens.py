"""Lets a few kernels serve every count of tokens: plans are for round counts, and no kernel knows the exact one."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import hocket as ct
from hocket.ops._arrays import is_array

_FEW = 16, 32, 64, 96, 128, 192, 256
_STEP = 128  # from there on


def rounded(tokens: int) -> int:
    return next((count for count in _FEW if tokens <= count), ct.cdiv(tokens, _STEP) * _STEP)


@dataclasses.dataclass(frozen=True)
class _First:
    array: Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0,))]


@dataclasses.dataclass(frozen=True)
class _Rows:
    array: Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(-2,))]


@dataclasses.dataclass(frozen=True)
class _Columns:
    array: Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(-1,))]


def _mapped(x: Any, change: Any) -> Any:
    if type(x) is tuple:
        return tuple(_mapped(item, change) for item in x)
    if (changed := change(x)) is not x or isinstance(x, ct.Array | ct.Tile) or not dataclasses.is_dataclass(x):
        return changed
    fields = {name: changed for name, old in vars(x).items() if (changed := _mapped(old, change)) is not old}
    return dataclasses.replace(x, **fields) if fields else x  # type: ignore[type-var]


def along(axis: int | None, arguments: Any) -> Any:
    """Arguments for a kernel, whose arrays have the tokens along this axis, if any. The kernel hands them to `bare`."""
    if axis is None:
        return arguments
    kind = {0: _First, -2: _Rows, -1: _Columns}[axis]
    return _mapped(arguments, lambda x: kind(x) if is_array(x) else x)


def bare(*arguments: Any) -> Any:
    return ct.static_eval(_mapped(arguments, _unwrapped))


def _unwrapped(x: Any) -> Any:
    return x.array if isinstance(x, _First | _Rows | _Columns) else x
