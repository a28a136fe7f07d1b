"""Turns the Python source of a kernel into tile IR.

It is an interpreter of Python's syntax, over values that are either known now or stand for values of the IR. It owns
scopes, calls and loose constants. Every rule about dtypes and shapes belongs to the C++ builder.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from hocket import _core
from hocket._errors import Location, TileError, TileRecursionError, TileTypeError
from hocket._frontend import calls
from hocket._frontend.closure import Closure
from hocket._frontend.limits import room_to_inline
from hocket._frontend.parameters import parameter
from hocket._frontend.signature import Argument
from hocket._language import context
from hocket._language.values import describe


def trace(function: Callable[..., Any], arguments: Sequence[Argument]) -> _core.Kernel:
    """The IR of a kernel, given a description of each argument. Equal inputs give equal IR."""
    code = function.__code__
    builder = _core.Builder(function.__name__, _core.Location(code.co_filename, code.co_firstlineno, 1))
    token = context.active.set(context.Trace(builder, calls.call))
    try:
        with room_to_inline():
            _run(function, arguments)
    except RecursionError:
        raise _located(
            TileRecursionError("the kernel's expressions or values are nested too deeply"), builder
        ) from None
    except TileError as error:
        raise _located(error, builder).with_traceback(None) from error.__cause__
    finally:
        context.active.reset(token)
    return builder.finish()


def _run(function: Any, arguments: Sequence[Argument]) -> None:
    parameters = inspect.signature(function).parameters
    values = {name: parameter(name, argument) for name, argument in zip(parameters, arguments, strict=True)}
    keywords = {name: values.pop(name) for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    closure = Closure.of(function)
    result = calls.run(closure.definition, calls.enter(closure, list(values.values()), keywords))
    if result is not None:
        raise TileTypeError(f"a kernel cannot return {describe(result)}", "store results in an array")


def _located(error: TileError, builder: _core.Builder) -> TileError:
    """Nothing moves the builder's location while an error unwinds, so it is still that of the cause."""
    error.locations = error.locations or tuple(Location(*place) for place in builder.location.chain())
    return error
