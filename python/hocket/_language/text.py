"""Strings in kernels. One that holds run-time values can only be joined and printed."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hocket._errors import TileTypeError
from hocket._language.context import current
from hocket._language.folding import evaluate
from hocket._language.tile import Tile
from hocket._language.values import describe

_FORMAT_SPEC = re.compile(r"([<>]?)([-+ ]?#?0?[0-9]*(?:\.[0-9]+)?)([diuoxXeEfFgGaA]?)")


@dataclass(frozen=True, eq=False)
class Text:
    """A format for printf, and its values."""

    format: str
    values: tuple[Tile, ...]

    def __repr__(self) -> str:
        return "<a string that holds run-time values>"


def as_text(piece: str | Text) -> Text:
    return piece if isinstance(piece, Text) else Text(piece.replace("%", "%%"), ())


def join(pieces: Iterable[str | Text], separator: str = "") -> str | Text:
    texts = [as_text(piece) for piece in pieces]
    joined = as_text(separator).format.join(text.format for text in texts)
    values = tuple(value for text in texts for value in text.values)
    return Text(joined, values) if values else joined % ()


def formatted(value: object, spec: str) -> str | Text:
    """As `format(value, spec)`."""
    if isinstance(value, Tile):
        match = _FORMAT_SPEC.fullmatch(spec)
        if match is None:
            raise TileTypeError(f"a tile cannot be printed with the format {spec!r}", "use one that printf has too")
        alignment, size, letter = match.groups()
        default = "f" if "float" in value.dtype.name else "u" if "uint" in value.dtype.name else "d"
        return Text(f"%{'-' if alignment == '<' else ''}{size.removeprefix('-')}{letter or default}", (value,))
    if not spec:
        return to_str(value)
    text: str = evaluate(format, value, spec)
    return text


def to_str(value: object) -> str | Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, Tile | tuple):
        return to_repr(value)
    if _is_users_dataclass(value):
        return _call_method(value, "__str__") if _defines(value, "__str__") else to_repr(value)
    return str(value)


def to_repr(value: Any) -> str | Text:
    if isinstance(value, Tile):
        return formatted(value, "")
    if isinstance(value, Text):
        return Text(repr(value.format), value.values)
    if isinstance(value, tuple):
        return join(["(", join(map(to_repr, value), ", "), ",)" if len(value) == 1 else ")"])
    if not _is_users_dataclass(value):
        return repr(value)
    if _defines(value, "__repr__"):
        return _call_method(value, "__repr__")
    fields = (field.name for field in dataclasses.fields(value) if field.repr)
    items = (join([f"{name}=", to_repr(getattr(value, name))]) for name in fields)
    return join([f"{type(value).__name__}(", join(items, ", "), ")"])


def is_generated(method: Any) -> bool:
    """Whether a method comes from `dataclass` or `object`, and not from the user's source."""
    method = inspect.unwrap(method)
    return not inspect.isfunction(method) or method.__code__.co_filename == "<string>"


def _is_users_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) and not type(value).__module__.startswith("hocket._")


def _defines(value: object, name: str) -> bool:
    return not is_generated(getattr(type(value), name))


def _call_method(value: object, name: str) -> str | Text:
    result = current().call(getattr(type(value), name), [value], {})
    if not isinstance(result, str | Text):
        raise TileTypeError(f"{name} must return a string, not {describe(result)}")
    return result
