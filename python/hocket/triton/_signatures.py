"""From the arguments of a Triton launch to those of its IR, where constants are gone and tuples are flat."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Leaf:
    """Attributes:
    path: The indices and attributes that lead to it from the arguments.
    is_padding: It says how the descriptor that follows pads, and is no argument of the IR.
    """

    name: str
    path: tuple[int | str, ...]
    may_specialize: bool = True
    is_constant: bool = False
    is_padding: bool = False


def leaves_of(source: Any) -> tuple[Leaf, ...]:
    """Of an ASTSource. Inductor's may leave constants out of the signature, and then out of its launches."""
    parameters = {parameter.name: parameter for parameter in source.fn.params}
    leaves: list[Leaf] = []
    for i, (name, kind) in enumerate(source.signature.items()):
        fixed = parameters[name].do_not_specialize or parameters[name].do_not_specialize_on_alignment
        if (parameters[name].num,) not in source.constants:
            leaves += _leaves(name, (i,), kind, not fixed)
    return tuple(leaves)


def _leaves(name: str, path: tuple[int | str, ...], kind: Any, may_specialize: bool) -> Iterator[Leaf]:
    if isinstance(kind, tuple):
        for i, each in enumerate(kind):
            yield from _leaves(f"{name}[{i}]", (*path, i), each, may_specialize)
    elif kind.startswith("tensordesc"):
        rank = kind.partition("]")[0].count(",") + 1
        yield Leaf(name, (*path, "padding"), is_padding=True)
        yield Leaf(name, (*path, "base"))
        yield from (Leaf(name, (*path, "shape", axis)) for axis in range(rank))
        yield from (Leaf(name, (*path, "strides", axis), is_constant=axis == rank - 1) for axis in range(rank))
    elif kind != "constexpr":
        yield Leaf(name, path, may_specialize)


def picker(leaves: Sequence[Leaf], skipped: int = 0) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """A function from the arguments of a launch, which follow `skipped` others, to these leaves."""
    if len(leaves) > 1 and all(len(leaf.path) == 1 for leaf in leaves):
        return operator.itemgetter(*(skipped + int(leaf.path[0]) for leaf in leaves))
    return lambda arguments: tuple(functools.reduce(_step, leaf.path, arguments[skipped:]) for leaf in leaves)


def _step(value: Any, step: int | str) -> Any:
    """Before Triton 3.5 a descriptor had no padding."""
    return getattr(value, step, None) if isinstance(step, str) else value[step]
