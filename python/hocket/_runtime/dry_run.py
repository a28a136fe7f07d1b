"""Tells the tuner when launches are swallowed, so that it does not take the time of nothing for a measurement."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hocket._locks import KeyedLocks
from hocket._runtime import kernel as launching

_threads: list[int | None] = []
_locks = KeyedLocks()


@contextlib.contextmanager
def dry_run(*, on_all_threads: bool = False) -> Iterator[None]:
    """Says that in this block `ct.launch` runs no kernel. Seeing to that is the caller's part."""
    thread = None if on_all_threads else threading.get_ident()
    _threads.append(thread)
    try:
        yield
    finally:
        _threads.remove(thread)


@contextlib.contextmanager
def swallowing_launches(see: Callable[..., object] = lambda *_: None) -> Iterator[None]:
    """A dry run, in which each launch of this thread goes to `see(stream, grid, kernel, arguments)` instead."""
    with _locks["dry run"], dry_run():
        thread, previous = threading.get_ident(), launching.interceptor

        def intercept(*launch: Any) -> bool:
            if threading.get_ident() != thread:
                return previous is not None and previous(*launch)
            see(*launch)
            return True

        launching.interceptor = intercept
        try:
            yield
        finally:
            launching.interceptor = previous


def is_dry_run() -> bool:
    return None in _threads or threading.get_ident() in _threads
