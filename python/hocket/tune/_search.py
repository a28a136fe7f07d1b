"""The search: compiles all candidates at once, and then checks and times each on copies of what it writes."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy.typing as npt

from hocket import _core
from hocket._runtime import compiler
from hocket._runtime.kernel import Grid, dispatcher_of, launch
from hocket._runtime.kernel import kernel as Kernel
from hocket.tune._results import (
    Measurement,
    Progress,
    TuningResult,
    TuningWarning,
    WrongResult,
    failure_line,
    success_line,
)
from hocket.tune._scratch import Scratch, require_close

_Config = TypeVar("_Config")
_Timer = Callable[[Callable[[], None]], float]

# A configuration is sampled until its mean is known this well, or until it has had its share of samples or of time.
_WANTED_MARGIN = 0.01
_MIN_SAMPLES = 5
_MAX_SAMPLES = 200
_MAX_SECONDS = 0.25


def exhaustive_search(
    search_space: Iterable[_Config],
    stream: object,
    grid_fn: Callable[[_Config], Grid],
    kernel: Kernel | Callable[[_Config], Kernel],
    args_fn: Callable[[_Config], Sequence[object]],
    hints_fn: Callable[[_Config], Mapping[str, Any]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
    tolerance: float | None = None,
) -> TuningResult[_Config]:
    """Times the kernel in every configuration. One that fails is recorded and skipped; if all do, it raises ValueError.

    The kernel runs on copies of the arrays that it writes. The first configuration that runs says what is right: one
    that writes other values fails with `WrongResult`.

    Args:
        search_space: The configurations, which may be any objects.
        stream: As for `ct.launch`. It must not be in the middle of a graph capture.
        grid_fn: Gives a configuration's grid.
        kernel: The kernel, or a function that gives a configuration's kernel.
        args_fn: Gives a configuration's arguments. Their inputs must have the same values at every call.
        hints_fn: Gives a configuration's hints, as for `replace_hints`.
        quiet: Whether to leave out the bar, and the line for each configuration, on stderr.
        single_run_timeout_sec: A configuration fails once a run has taken longer. The run itself is not interrupted.
        tolerance: How far floats may differ, relative to their size. The default suits their dtype, and with
            `math.inf` nothing is compared.
    """

    def kernel_fn(config: _Config) -> Kernel:
        chosen = kernel if isinstance(kernel, Kernel) else kernel(config)
        return chosen if hints_fn is None else chosen.replace_hints(**hints_fn(config))

    return Search(search_space, stream, kernel_fn, args_fn).run(grid_fn, quiet, single_run_timeout_sec, tolerance)


@dataclass(frozen=True)
class _Candidate:
    kernel: Kernel
    device: int
    options: _core.CompileOptions
    traced: _core.Kernel


class Search(Generic[_Config]):
    """Making one traces every configuration, which is quick, and runs nothing."""

    def __init__(
        self,
        configs: Iterable[_Config],
        stream: object,
        kernel_fn: Callable[[_Config], Kernel],
        args_fn: Callable[[_Config], Sequence[object]],
    ) -> None:
        self._configs, self._stream, self._args_fn = list(configs), stream, args_fn
        if not self._configs:
            raise ValueError("the search space is empty")
        self._timer_for = functools.cache(functools.partial(_timer, stream=_core.read_stream(stream)))
        self._candidates = [self._trace(config, kernel_fn) for config in self._configs]
        self._expected: dict[int, npt.NDArray[Any]] | None = None

    def programs(self) -> list[str | None]:
        """The IR of each configuration that has one, with all constants, globals and hints resolved."""
        return [None if isinstance(each, Exception) else str(each.traced) for each in self._candidates]

    def run(
        self, grid_fn: Callable[[_Config], Grid], quiet: bool, timeout: float | None, tolerance: float | None
    ) -> TuningResult[_Config]:
        progress = Progress(quiet)
        self._compile(progress)
        successes: list[Measurement[_Config]] = []
        failures: list[tuple[_Config, type[Exception], str]] = []
        for done, (config, candidate) in enumerate(zip(self._configs, self._candidates, strict=True), 1):
            try:
                if isinstance(candidate, Exception):
                    raise candidate
                samples = self._measure(candidate, grid_fn(config), self._args_fn(config), timeout, tolerance)
            except Exception as error:
                failures.append((config, type(error), str(error)))
                progress.say(failure_line(*failures[-1]))
            else:
                mean, margin = 1e6 * statistics.fmean(samples), 1e6 * _margin(samples)
                successes.append(Measurement(config, mean, len(samples), margin))
                progress.say(success_line(successes[-1]))
            progress.show("timing", done, len(self._configs))
        for config, error_class, message in failures:
            if error_class is WrongResult:
                warnings.warn(f"{config!r} is left out: {message}", TuningWarning, stacklevel=3)
        if not successes:
            config, error_class, message = failures[0]
            raise ValueError(f"every configuration failed; {config!r} raised {error_class.__name__}: {message}")
        return TuningResult(min(successes, key=lambda measured: measured.mean_us), tuple(successes), tuple(failures))

    def _trace(self, config: _Config, kernel_fn: Callable[[_Config], Kernel]) -> _Candidate | Exception:
        try:
            kernel, arguments = kernel_fn(config), self._args_fn(config)
            device = dispatcher_of(kernel).device_of(kernel, self._stream, arguments)
            options = _core.CompileOptions(device, None)
            described, _ = dispatcher_of(kernel).describe(kernel, arguments, self._stream)
            return _Candidate(kernel, device, options, kernel._trace(described, options.target))
        except Exception as error:
            return error

    def _compile(self, progress: Progress) -> None:
        """Fills the disk cache, where the launches will find their binaries. Compiling releases the GIL."""
        pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
        try:
            jobs = {
                pool.submit(_core.compile, each.traced, each.options, compiler.prepare()): i
                for i, each in enumerate(self._candidates)
                if isinstance(each, _Candidate) and each.device != _core.HOST
            }
            for done, job in enumerate(concurrent.futures.as_completed(jobs), 1):
                if isinstance(error := job.exception(), Exception):
                    self._candidates[jobs[job]] = error
                progress.show("compiling", done, len(jobs))
        finally:
            pool.shutdown(cancel_futures=True)

    def _measure(
        self,
        candidate: _Candidate,
        grid: Grid,
        arguments: Sequence[object],
        timeout: float | None,
        tolerance: float | None,
    ) -> list[float]:
        timer = self._timer_for(candidate.device)  # first, since it refuses a stream that is being captured
        scratch = Scratch(candidate.kernel, candidate.traced, candidate.device, self._stream, arguments)
        run = functools.partial(launch, self._stream, grid, candidate.kernel, scratch.arguments)
        scratch.reset()
        run()
        if tolerance != math.inf:
            results = scratch.results()
            if self._expected is None:
                self._expected = results
            require_close(results, self._expected, tolerance)
        return _sample(timer, run, scratch.reset, timeout)


def _timer(device: int, stream: int) -> _Timer:
    return _wall_time if device == _core.HOST else _core.Stopwatch(device, stream).time


def _wall_time(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _sample(timer: _Timer, run: Callable[[], None], reset: Callable[[], None], timeout: float | None) -> list[float]:
    samples: list[float] = []
    while len(samples) < _MIN_SAMPLES or not _enough(samples):
        reset()
        samples.append(timer(run))
        if timeout is not None and samples[-1] > timeout:
            raise TimeoutError(f"a run took {samples[-1]:.3g} s, and the limit is {timeout} s")
    return samples


def _enough(samples: list[float]) -> bool:
    precise = _margin(samples) <= _WANTED_MARGIN * statistics.fmean(samples)
    return precise or len(samples) >= _MAX_SAMPLES or sum(samples) >= _MAX_SECONDS


def _margin(samples: list[float]) -> float:
    return 1.96 * statistics.stdev(samples) / math.sqrt(len(samples))
