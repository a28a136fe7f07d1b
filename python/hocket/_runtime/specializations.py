"""What a kernel has been traced and compiled to. Launches read both tables from C++, and call here on a miss."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from hocket import _core
from hocket._errors import warn, warn_unproved
from hocket._frontend import readings
from hocket._frontend.signature import Argument
from hocket._locks import KeyedLocks

_MOST_TRACES = 4  # for one key: a global that goes to and fro between a few values is not traced each time


class Traceable(Protocol):
    def _trace(self, arguments: tuple[Argument, ...], target: str) -> _core.Kernel: ...


class Trace(NamedTuple):
    """While these readings of the host hold, the kernel is this program: a digest of the key and the IR."""

    readings: tuple[readings.Reading, ...]
    program: bytes

    def holds(self) -> bool:
        return all(map(_core.reading_holds, self.readings))


class Specializations:
    """Attributes:
    traces: By the key of a launch, which has the facts of its arguments and its executor. The latest is first.
    executables: By program.
    """

    def __init__(self) -> None:
        self.traces: dict[bytes, tuple[Trace, ...]] = {}
        self.executables: dict[bytes, _core.Executable] = {}
        self._locks = KeyedLocks()

    def program(
        self, kernel: Traceable, key: bytes, arguments: tuple[Argument, ...], executor: _core.Executor
    ) -> bytes:
        return self._trace(kernel, key, arguments, executor)[0]

    def executable(
        self,
        kernel: Traceable,
        key: bytes,
        arguments: tuple[Argument, ...],
        executor: _core.Executor,
        timeout: float | None,
    ) -> _core.Executable:
        with self.turn(key, timeout):
            program = next((trace.program for trace in self.traces.get(key, ()) if trace.holds()), b"")
            if program not in self.executables:
                program, traced = self._trace(kernel, key, arguments, executor)
                if program not in self.executables:
                    executable = _core.Executable.make(traced, executor, timeout)
                    warn_unproved(executable.warnings)
                    self.executables[program] = executable
                    if executable.advice:
                        warn(executable.advice, RuntimeWarning)
            return self.executables[program]

    @contextlib.contextmanager
    def turn(self, key: bytes, timeout: float | None) -> Iterator[None]:
        """Threads that need the same compile go one by one. One that has waited for its timeout goes ahead alone."""
        lock = self._locks[key]
        is_held = lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX))
        try:
            yield
        finally:
            if is_held:
                lock.release()

    def _trace(
        self, kernel: Traceable, key: bytes, arguments: tuple[Argument, ...], executor: _core.Executor
    ) -> tuple[bytes, _core.Kernel]:
        with readings.gathered() as gathered:
            traced = kernel._trace(arguments, executor.target)
        trace = Trace(gathered.all(), hashlib.sha256(key + str(traced).encode()).digest())
        if trace.holds():  # else another thread has changed something meanwhile
            self.traces[key] = trace, *self.traces.get(key, ())[: _MOST_TRACES - 1]
        return trace.program, traced
