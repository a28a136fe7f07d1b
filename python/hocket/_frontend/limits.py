"""How much work the front end will do for one kernel. The builder has its own limits, on what that work makes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hocket._errors import TileUnsupportedFeatureError
from hocket._language.context import current

MAX_UNROLLING = 1000
MAX_INLINING_DEPTH = 1000
MAX_STEPS = 1_000_000  # statements and expressions evaluated, in all
MAX_SEQUENCE_LENGTH = 1 << 20

_FRAMES_PER_CALL = 30
_recursion_lock = threading.RLock()


def count_step() -> None:
    trace = current()
    trace.steps += 1
    if trace.steps > MAX_STEPS:
        raise TileUnsupportedFeatureError(
            f"unrolled and inlined, the kernel is past the limit of {MAX_STEPS} statements and expressions",
            "a loop over range() is compiled once, while static_iter and every call make copies",
        )


def check_length(length: int) -> None:
    if length > MAX_SEQUENCE_LENGTH:
        raise TileUnsupportedFeatureError(
            f"a tuple or string of length {length} is past the limit of {MAX_SEQUENCE_LENGTH}"
        )


@contextmanager
def room_to_inline() -> Iterator[None]:
    """Raises Python's recursion limit, which all threads share, so that calls can be inlined to their full depth."""
    with _recursion_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + MAX_INLINING_DEPTH * _FRAMES_PER_CALL)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)
