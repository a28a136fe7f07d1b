"""The exceptions that Hocket raises, and how they show the user's source."""

from __future__ import annotations

import inspect
import linecache
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hocket._paths import as_path, as_text

# A longer chain of inlined calls shows only its two ends.
_SHOWN_CALLERS = 8


class Location(NamedTuple):
    """A place in the user's source. Lines and columns count from 1, columns in bytes of UTF-8."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{as_text(self.file)}:{self.line}:{self.column}"


class TileError(Exception):
    """The base of every error in compiling or running a kernel.

    Attributes:
        message: The cause.
        help: A way out, or "".
        locations: Where it happened, and then each call that was inlined to get there.
    """

    def __init__(self, message: str, help: str = "", locations: Iterable[tuple[str, int, int]] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.help = help
        self.locations = locations

    @property
    def locations(self) -> tuple[Location, ...]:
        return self._locations

    @locations.setter
    def locations(self, places: Iterable[tuple[str, int, int]]) -> None:
        self._locations = tuple(Location(as_path(file), line, column) for file, line, column in places)

    @property
    def location(self) -> Location | None:
        """Where it happened, if that is known."""
        return self.locations[0] if self.locations else None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        if self.location is None:
            yield self.message
        else:
            yield f"{self.location}: {self.message}"
            yield from _excerpt(self.location)
        callers = self.locations[1:]
        hidden = range(_SHOWN_CALLERS // 2, len(callers) - _SHOWN_CALLERS // 2)
        for position, caller in enumerate(callers):
            if position not in hidden:
                yield f"{caller}: called from here"
                yield from _excerpt(caller)
            elif position == hidden.start:
                yield f"... and {len(hidden)} more calls"
        if self.help:
            yield f"help: {self.help}"


def _excerpt(location: Location) -> Iterator[str]:
    """The source line, and a caret under the column."""
    line = linecache.getline(location.file, location.line).rstrip()
    if not line:
        return
    yield f"{location.line:5} | {line.expandtabs()}"
    if location.column > 0:
        before = line.encode()[: location.column - 1].decode(errors="ignore").expandtabs()
        width = sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in before)
        yield f"      | {' ' * width}^"


class TileSyntaxError(TileError):
    """A kernel uses Python that is outside the language, or a name that is not defined."""


class TileTypeError(TileError):
    """An operation does not take these dtypes, shapes or kinds of value."""


class TileValueError(TileError):
    """A constant is outside the range that its use allows."""


class TileRecursionError(TileError):
    """Calls are inlined too deeply."""


class TileStaticEvalError(TileError):
    """The argument of `static_eval`, `static_assert` or `static_iter` cannot be evaluated."""


class TileStaticAssertionError(TileError):
    """A `static_assert` does not hold."""


class TileAssertionError(TileError):
    """An `assert_` did not hold when the kernel ran."""


class TileUnsupportedFeatureError(TileError):
    """The kernel is valid, but is past a limit of Hocket or of the target."""


class TileSharedMemoryError(TileUnsupportedFeatureError):
    """The kernel's tiles do not fit shared memory."""


class TileProtocolError(TileError):
    """The roles of a kernel can deadlock or race."""


class TileRuntimeError(TileError):
    """The driver, NVRTC or the GPU is missing or refuses."""


class TileInternalError(TileError):
    """A fault in Hocket or in the tools that it runs."""


class TileCompilerExecutionError(TileInternalError):
    """NVRTC failed on the generated code."""


class TileCompilerTimeoutError(TileInternalError):
    """Compiling took longer than `compiler_timeout` allows."""


class TileProtocolWarning(UserWarning):
    """The checker could not prove a kernel's protocol. The message says why, and what was done about it."""


def warn_unproved(messages: Iterable[str]) -> None:
    for message in messages:
        warn(message, TileProtocolWarning)


def warn(message: str, category: type[Warning]) -> None:
    """Issues a warning of the nearest caller outside Hocket."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "hocket":
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def from_core(kind: str, message: str, help: str, locations: Iterable[tuple[str, int, int]]) -> TileError:
    """The exception for a C++ `hocket::Error` of this `ErrorKind`. The innermost location comes first."""
    error_class: type[TileError] = globals()[f"Tile{kind}Error"]
    return error_class(message, help, (location for location in locations if location[1] > 0))
