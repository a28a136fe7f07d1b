"""Turns the arrays that a score function captures into further `score_args`.

A kernel can index only its own arguments. So the function is copied, with a placeholder for each captured array that it
gives to `ct.gather` or `ct.load`. A trace copies it again, with the kernel's arrays. Any other captured array stays the
constant that it is in every kernel.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import hocket as ct
from hocket.ops._arrays import is_array

Function = Callable[..., Any]

_READERS = ("gather", "load", "load_at")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    number: int


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _with_inner(inner) if isinstance(inner, CodeType) else ()


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Those that spell an array that is read, as do `self` and `bias`; and those of all globals and attributes."""
    read: list[str] = []
    for each in _with_inner(code):
        steps = [step for step in dis.get_instructions(each) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
        for at, (reader, first) in enumerate(itertools.pairwise(steps)):
            if reader.argval in _READERS and first.opname.startswith("LOAD"):
                path = itertools.takewhile(lambda step: step.opname in _ATTRIBUTES, steps[at + 2 :])
                read.append(first.argval[0] if isinstance(first.argval, tuple) and first.argval else first.argval)
                read += [step.argval for step in path]
    return frozenset(read), tuple(sorted({name for each in _with_inner(code) for name in each.co_names}))


def _identity(x: Any) -> object:
    if isinstance(x, int | float | str | MethodType):
        return type(x), x if isinstance(x, MethodType) else repr(x)
    return tuple(map(_identity, x)) if type(x) is tuple else id(x)


def _cells(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # which is not bound yet
            yield name, cell.cell_contents


class _Copier:
    """Swaps each array or placeholder that is read, and copies what leads to it. Anything else is given back as it is.

    Attributes:
        rest: Tells the copy from those of other functions, but not from those with other arrays.
    """

    def __init__(self, swap: Callable[[Any], Any]) -> None:
        self._swap, self._entered = swap, set[int]()
        self.rest: list[object] = []

    def function(self, x: Any) -> Any:
        if isinstance(x, MethodType | functools.partial):
            return self._bound(x)
        if not isinstance(x, FunctionType) or id(x) in self._entered or x.__module__.partition(".")[0] == "hocket":
            return x
        self._entered.add(id(x))
        code, space = x.__code__, x.__globals__
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (x.__defaults__ or ())[::-1], strict=False)
        used = {name: space[name] for name in _names(code)[1] if name in space}
        parts = dict(_cells(x)), used, dict(defaults), x.__kwdefaults__ or {}
        swapped = [self._parts(part, code) for part in parts]
        self._entered.remove(id(x))
        self.rest.append(code)
        if all(new is old for new, old in zip(swapped, parts, strict=True)):
            return x
        cells, used, positional, keywords = swapped
        closure = tuple(CellType(cells[name]) if name in cells else CellType() for name in code.co_freevars)
        module = {name: value for name, value in space.items() if name.startswith("__")}
        made = FunctionType(code, module | used, None, tuple(positional.values())[::-1], closure)
        made.__kwdefaults__ = keywords
        return made

    def _bound(self, x: Any) -> Any:
        inner, args, keywords = (
            (x.__func__, (x.__self__,), {}) if isinstance(x, MethodType) else (x.func, x.args, x.keywords)
        )
        if not isinstance(inner, FunctionType) or len(args) > inner.__code__.co_argcount:
            return x
        given = dict(zip(inner.__code__.co_varnames, args, strict=False)) | keywords
        function, swapped = self.function(inner), self._parts(given, inner.__code__)
        if function is inner and swapped is given:
            return x
        positional = list(swapped.values())[: len(args)]
        return functools.partial(function, *positional, **{name: swapped[name] for name in keywords})

    def _parts(self, parts: dict[str, Any], code: CodeType) -> dict[str, Any]:
        swapped = {name: self._part(name, x, code) for name, x in parts.items()}
        kept = [(name, _identity(x)) for name, x in parts.items() if swapped[name] is x]
        self.rest += [len(parts), *kept]
        return parts if len(kept) == len(parts) else swapped

    def _part(self, name: str, x: Any, code: CodeType) -> Any:
        read, mentioned = _names(code)
        if name not in read or id(x) in self._entered:
            return self.function(x)
        if is_array(x) or isinstance(x, _Placeholder):
            return self._swap(x)
        self._entered.add(id(x))
        attributes = {each: getattr(x, each) for each in mentioned if hasattr(x, each)}
        swapped = self._parts(attributes, code)
        self._entered.remove(id(x))
        if swapped is attributes:
            return x
        holder = ModuleType(name)  # whose attributes a kernel can read
        vars(holder).update(swapped)
        return holder


@dataclasses.dataclass(frozen=True)
class _Template:
    identity: tuple[object, ...]
    function: Function = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _taking_arrays(template: _Template, count: int) -> Function:
    function = template.function

    def bound(arrays: tuple[Any, ...]) -> Any:
        return _Copier(lambda placeholder: arrays[placeholder.number]).function(function)

    def with_captures(*arguments: Any) -> Any:
        return ct.static_eval(bound(arguments[-count:]))(*arguments[:-count])

    return with_captures


def without_captures(function: Function) -> tuple[Function, tuple[Any, ...]]:
    """A function that takes the captured arrays last, and those arrays. Closures that differ only in them share one."""
    arrays: list[Any] = []

    def placeholder(array: Any) -> _Placeholder:
        arrays.append(array)
        return _Placeholder(len(arrays) - 1)

    copier = _Copier(placeholder)
    copy = copier.function(function)
    return _taking_arrays(_Template(tuple(copier.rest), copy), len(arrays)) if arrays else function, tuple(arrays)


def with_captures_as_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The same for the keywords of `attention`."""
    function, arrays = without_captures(options.get("score_mod"))  # type: ignore[arg-type]
    return (
        options | {"score_mod": function, "score_args": (*options.get("score_args", ()), *arrays)}
        if arrays
        else options
    )
