"""The kernel's parameters: their annotations, what they are specialized for, and the IR's parameters within them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hocket._annotations import ArrayAnnotation
from hocket._dtypes import uint8
from hocket._explicit.constants import Constants
from hocket._explicit.graph import Value
from hocket._explicit.syntax import LINE_LENGTH, bracketed, identifier
from hocket._frontend.signature import (
    Annotation,
    Argument,
    ArrayArgument,
    ConstantArgument,
    DataclassArgument,
    ListArgument,
    ScalarArgument,
    TupleArgument,
    parameters_of,
)


def part_names(layout: ArrayArgument) -> list[str]:
    """The extents and then the strides of an array, as attributes."""
    return [f"{group}[{axis}]" for group in ("shape", "strides") for axis in range(len(layout.extents))]


class Parameters:
    """Attributes:
    names: Those of the kernel's parameters.
    spellings: Of each parameter of the IR. A pointer is spelled as its array or its list.
    arrays: For an array's pointer, each extent and then each stride, as a value or a constant.
    lists: For a list's pointer, what each of its arrays is like.
    alias_classes: For the pointer of each array and list.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Argument], values: list[Value]) -> None:
        declared = parameters_of(function)
        self.names = [identifier(each.name, "") for each in declared]
        self.spellings: dict[Value, str] = {}
        self.arrays: dict[Value, list[Value | int]] = {}
        self.lists: dict[Value, ArrayArgument] = {}
        self.alias_classes: dict[Value, int] = {}
        self.constants = Constants()
        self._unbound = iter(values)
        self._facts = [list(self._bind(name, argument)) for name, argument in zip(self.names, arguments, strict=True)]
        self._annotations = [
            _annotation(*pair) for pair in zip((d.annotation for d in declared), arguments, strict=True)
        ]
        self.needs_annotated = any("Annotated[" in each for each in self._annotations)

    def header(self, name: str) -> str:
        items = [f"{each}: {hint}" if hint else each for each, hint in zip(self.names, self._annotations, strict=True)]
        return "\n".join(bracketed(f"def {name}(", items, "):", ""))

    def assertions(self, separations: list[str]) -> list[str]:
        """A line for each parameter with several facts. Single facts share lines."""
        groups: list[list[str]] = []
        singles: list[str] = []
        for facts in self._facts:
            (singles.extend if len(facts) == 1 else groups.append)(facts)
        lines: list[str] = []
        for facts in [*groups, singles, separations]:
            for position, fact in enumerate(facts):
                if position > 0 and len(longer := f"{lines[-1][:-1]} and {fact})") <= LINE_LENGTH:
                    lines[-1] = longer
                else:
                    lines.append(f"    ct.static_assert({fact})")
        return lines

    def _take(self, spelling: str) -> Value:
        value = next(self._unbound)
        self.spellings[value] = spelling
        return value

    def _take_pointer(self, spelling: str, layout: ArrayArgument) -> Value:
        pointer = self._take(spelling)
        self.alias_classes[pointer] = layout.alias
        return pointer

    def _bind(self, path: str, argument: Argument) -> Iterator[str]:
        """Takes the IR's parameters in the order in which the front end made them, and gives what is known of them."""
        match argument:
            case ConstantArgument(value):
                yield from self.constants.facts(path, value)
            case ScalarArgument(dtype):
                self._take(path)
                yield f"{path}.dtype == ct.{dtype}"
            case ArrayArgument(dtype) if dtype.bitwidth < 8:  # the IR sees only its bytes
                yield f"{path}.dtype == ct.{dtype}"
                yield from self._bind(f"{path}.as_bytes()", dataclasses.replace(argument, dtype=uint8))
            case ArrayArgument():
                parts = self.arrays[self._take_pointer(path, argument)] = []
                for name, part in zip(part_names(argument), argument.extents + argument.strides, strict=True):
                    parts.append(self._take(f"{path}.{name}") if part.constant is None else part.constant)
                yield from _array_facts(path, argument)
            case ListArgument(element):
                self.lists[self._take_pointer(path, element)] = element
                self._take(f"len({path})")
                yield from _array_facts(f"{path}[0]", element)
            case TupleArgument(items):
                yield f"len({path}) == {len(items)}"
                for position, each in enumerate(items):
                    yield from self._bind(f"{path}[{position}]", each)
            case DataclassArgument(cls, items):
                for field, each in zip(dataclasses.fields(cls), items, strict=True):
                    yield from self._bind(f"{path}.{field.name}", each)


def _array_facts(path: str, layout: ArrayArgument) -> Iterator[str]:
    yield f"{path}.dtype == ct.{layout.dtype}"
    yield f"{path}.ndim == {len(layout.extents)}"
    for name, part in zip(part_names(layout), layout.extents + layout.strides, strict=True):
        if part.constant is not None:
            yield f"{path}.{name} == {part.constant}"


def _array_annotation(annotation: ArrayAnnotation) -> str:
    options = {name: value for name, value in vars(annotation).items() if value != getattr(ArrayAnnotation(), name)}
    listed = (f"{name}={'ct.' * (name == 'index_dtype')}{value}" for name, value in options.items())
    return f"ct.ArrayAnnotation({', '.join(listed)})"


def _annotation(annotation: Annotation, argument: Argument | None = None) -> str:
    if annotation.constant:
        kind = type(argument.value) if isinstance(argument, ConstantArgument) else None
        return (
            f"ct.Constant[{kind.__name__}]" if kind is not None and kind in (int, float, bool, str) else "ct.Constant"
        )
    if annotation.items is not None:
        return f"tuple[{', '.join(_annotation(each) or 'object' for each in annotation.items) or '()'}]"
    if annotation.each is not None:
        return f"tuple[{_annotation(annotation.each) or 'object'}, ...]"
    if annotation.array is not None:
        return f"Annotated[ct.Array, {_array_annotation(annotation.array)}]"
    if annotation.list_element is not None:
        return f"Annotated[list, ct.ListAnnotation(element={_array_annotation(annotation.list_element)})]"
    return "" if annotation.scalar_dtype is None else "ct.ScalarInt64[int]"
