"""Spares the host an op's checks and planning when it meets tensors like those it has met before.

What an op allocates and launches follows from the layouts of its arguments, and not from their contents. So the first
call with some layouts is recorded, with each array described as a view of an argument or of an allocation. Later calls
only allocate, make those views and launch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import hocket as ct
from hocket.ops._arrays import LINE, Recording, is_tensor, recording, stream_of

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Maker = Callable[[list[Any]], Any]  # of a value, from a call's tensors and then its allocations
_MOST_SCRIPTS = 1024


class _Untraceable(Exception):
    """A tensor does not start where exactly one argument or allocation does."""


def _layout(value: Any, tensors: list[Any], tensor_type: type[Any]) -> object:
    if isinstance(value, tensor_type):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % LINE
    if isinstance(value, tuple | list):
        return tuple([_layout(item, tensors, tensor_type) for item in value])
    return type(value), value.hex() if isinstance(value, float) else value


def _view_maker(view: Any, sources: list[Any]) -> _Maker:
    matches = [index for index, source in enumerate(sources) if source.data_ptr() == view.data_ptr()]
    if len(matches) != 1:
        raise _Untraceable
    index, shape, strides, dtype = matches[0], view.shape, view.stride(), view.dtype
    if dtype != sources[index].dtype:
        return lambda tensors: tensors[index].view(dtype).as_strided(shape, strides)
    if (shape, strides) != (sources[index].shape, sources[index].stride()):
        return lambda tensors: tensors[index].as_strided(shape, strides)
    return operator.itemgetter(index)


def _maker(value: Any, sources: list[Any]) -> _Maker | None:
    """None if the value holds no tensor."""
    if is_tensor(value):
        return _view_maker(value, sources)
    if isinstance(value, tuple):
        items, kind = list(value), None
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items, kind = [getattr(value, field.name) for field in dataclasses.fields(value)], type(value)
    else:
        return None
    holes = [(place, maker) for place, item in enumerate(items) if (maker := _maker(item, sources))]
    for place, _ in holes:
        items[place] = None

    def make(tensors: list[Any]) -> Any:
        made = items.copy()
        for place, maker in holes:
            made[place] = maker(tensors)
        return tuple(made) if kind is None else kind(*made)

    return make if holes else None


class _Script:
    def __init__(self, tensors: list[Any], recorded: Recording, result: Any) -> None:
        def maker(value: Any) -> _Maker:
            return _maker(value, tensors + recorded.allocations) or (lambda _: value)

        self._allocations = [(x.shape, x.dtype) for x in recorded.allocations]
        self._launches = [
            (grid, kernel, maker(arguments), early) for grid, kernel, arguments, early in recorded.launches
        ]
        self._result = maker(result)

    def play(self, tensors: list[Any], stream: int | None) -> Any:
        for shape, dtype in self._allocations:
            tensors.append(tensors[0].new_empty(shape, dtype=dtype))
        for grid, kernel, arguments, early in self._launches:
            ct.launch(stream, grid, kernel, arguments(tensors), programmatic_dependent_launch=early)
        return self._result(tensors)


def replayed(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an op that touches memory only by the `empty` and `launch` of `_arrays`, and calls no other such op."""
    scripts: dict[object, _Script] = {}

    @functools.wraps(op)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if not args or not is_tensor(args[0]):
            return op(*args, **kwargs)
        tensors: list[Any] = []
        stream = stream_of(args[0])
        key = _layout((*args, *kwargs.values()), tensors, sys.modules["torch"].Tensor), *kwargs, stream
        try:
            script = scripts.get(key)
        except TypeError:  # an argument that cannot be hashed
            return op(*args, **kwargs)
        if script is not None:
            return script.play(tensors, stream)

        token = recording.set(recorded := Recording())
        try:
            result = op(*args, **kwargs)
        finally:
            recording.reset(token)
        if len(scripts) >= _MOST_SCRIPTS:
            scripts.clear()
        with contextlib.suppress(_Untraceable):
            scripts[key] = _Script(tensors, recorded, result)
        return result

    return call
