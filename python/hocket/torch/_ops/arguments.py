"""What a schema cannot hold: a function of tile code goes by a name, and its mixed arguments as lists of one type."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hocket.ops._arrays import dtype_name

Function = Callable[..., Any]

_functions: dict[str, Function] = {}
_names: dict[Function, str] = {}
_serials = itertools.count()


def _constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def register(name: str, function: Function) -> None:
    _functions[name] = function
    _names[function] = name


@_constant
def _registered(function: Function) -> str:
    if function not in _names:
        register(f"{getattr(function, '__qualname__', 'function')}#{next(_serials)}", function)
    if hasattr(function, "__closure__"):
        function.__dict__["_hocket_name"] = _names[function]
    return _names[function]


def name_of(function: Function) -> str:
    """`torch.compile` tells functions apart by their code alone. Reading the attribute makes it tell closures apart."""
    name: str = _registered(function)
    return getattr(function, "_hocket_name", name)


def function_named(name: str) -> Function:
    if name not in _functions:
        raise LookupError(f"the graph calls the tile code {name!r}, and so runs only in the process that traced it")
    return _functions[name]


def split(what: str, values: Sequence[Any]) -> tuple[list[Any], list[Any], str]:
    """The tensors, the numbers, and a letter for each value: "t" for a tensor, "n" for a number and "-" for None."""
    kinds = ""
    for x in values:
        is_number = isinstance(x, (numbers.Real, torch.SymInt, torch.SymFloat))
        if not (x is None or is_number or isinstance(x, torch.Tensor)):
            raise TypeError(f"{what} must be tensors, numbers or None in a custom op, not {type(x).__name__}")
        kinds += "-" if x is None else "n" if is_number else "t"
    tensors, scalars = ([x for x, kind in zip(values, kinds, strict=True) if kind == wanted] for wanted in "tn")
    return tensors, scalars, kinds


def joined(tensors: Sequence[Any], scalars: Sequence[Any], kinds: str) -> tuple[Any, ...]:
    sources = {"t": iter(tensors), "n": iter(scalars), "-": itertools.repeat(None)}
    return tuple(next(sources[kind]) for kind in kinds)


def torch_dtype(dtype: Any) -> Any:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype))
