"""Chooses among configurations of a kernel by timing them."""

from __future__ import annotations

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from hocket import _core
from hocket._runtime.hints import Hint
from hocket._runtime.kernel import Grid, dispatcher_of, launch
from hocket._runtime.kernel import kernel as Kernel

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]

_Config = TypeVar("_Config")
_Timer = Callable[[Callable[[], None]], float]

# A configuration is sampled until its mean is known this well, or until it has had its share of samples or of time.
_WANTED_MARGIN = 0.01
_MIN_SAMPLES = 5
_MAX_SAMPLES = 200
_MAX_SECONDS = 0.25


@dataclass(frozen=True)
class Measurement(Generic[_Config]):
    """The time of one configuration. `error_margin_us` is half the width of a 95% confidence interval for the mean."""

    config: _Config
    mean_us: float
    num_samples: int
    error_margin_us: float


@dataclass(frozen=True)
class TuningResult(Generic[_Config]):
    """What a search found.

    Attributes:
        best: The fastest of `successes`.
        successes: In the order of the search space.
        failures: The configuration, the class of the exception and its message, for each that could not run.
    """

    best: Measurement[_Config]
    successes: tuple[Measurement[_Config], ...]
    failures: tuple[tuple[_Config, type[Exception], str], ...]

    def summary(self) -> str:
        """A table of all configurations, the fastest first."""
        lines = [f"{len(self.successes)} succeeded, {len(self.failures)} failed"]
        lines += map(_success_line, sorted(self.successes, key=lambda measured: measured.mean_us))
        lines += (_failure_line(*failure) for failure in self.failures)
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


def exhaustive_search(
    search_space: Iterable[_Config],
    stream: object,
    grid_fn: Callable[[_Config], Grid],
    kernel: Kernel | Callable[[_Config], Kernel],
    args_fn: Callable[[_Config], Sequence[object]],
    hints_fn: Callable[[_Config], Mapping[str, Hint]] | None = None,
    *,
    quiet: bool = False,
    single_run_timeout_sec: float | None = None,
) -> TuningResult[_Config]:
    """Times the kernel in every configuration. One that fails is recorded and skipped; if all do, it raises ValueError.

    The kernel runs many times, so give it arrays that it may overwrite. `args_fn` is called anew for every run.

    Args:
        search_space: The configurations, which may be any objects.
        stream: As for `ct.launch`. It must not be in the middle of a graph capture.
        grid_fn: Gives a configuration's grid.
        kernel: The kernel, or a function that gives a configuration's kernel.
        args_fn: Gives a configuration's arguments.
        hints_fn: Gives a configuration's hints, as for `replace_hints`.
        quiet: Whether to leave out the line that each configuration prints to stderr.
        single_run_timeout_sec: A configuration fails once a run has taken longer. The run itself is not interrupted.
    """
    timer_for = functools.cache(functools.partial(_timer, stream=_core.read_stream(stream)))
    successes: list[Measurement[_Config]] = []
    failures: list[tuple[_Config, type[Exception], str]] = []
    for config in search_space:
        try:
            chosen = kernel if isinstance(kernel, Kernel) else kernel(config)
            if hints_fn is not None:
                chosen = chosen.replace_hints(**hints_fn(config))
            run = functools.partial(launch, stream, grid_fn(config), chosen)
            arguments = args_fn(config)
            timer = timer_for(dispatcher_of(chosen).device_of(chosen, stream, arguments))
            run(arguments)  # compiles
            samples = _sample(timer, run, functools.partial(args_fn, config), single_run_timeout_sec)
        except Exception as error:
            failures.append((config, type(error), str(error)))
            line = _failure_line(*failures[-1])
        else:
            successes.append(Measurement(config, 1e6 * statistics.fmean(samples), len(samples), 1e6 * _margin(samples)))
            line = _success_line(successes[-1])
        if not quiet:
            print(line, file=sys.stderr)
    if not failures and not successes:
        raise ValueError("the search space is empty")
    if not successes:
        config, error_class, message = failures[0]
        raise ValueError(f"every configuration failed; {config!r} raised {error_class.__name__}: {message}")
    return TuningResult(min(successes, key=lambda measured: measured.mean_us), tuple(successes), tuple(failures))


def _timer(device: int, stream: int) -> _Timer:
    return _wall_time if device == _core.HOST else _core.Stopwatch(device, stream).time


def _wall_time(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _sample(
    timer: _Timer,
    run: Callable[[Sequence[object]], None],
    make_arguments: Callable[[], Sequence[object]],
    timeout: float | None,
) -> list[float]:
    samples: list[float] = []
    while len(samples) < _MIN_SAMPLES or not _enough(samples):
        samples.append(timer(functools.partial(run, make_arguments())))
        if timeout is not None and samples[-1] > timeout:
            raise TimeoutError(f"a run took {samples[-1]:.3g} s, and the limit is {timeout} s")
    return samples


def _enough(samples: list[float]) -> bool:
    precise = _margin(samples) <= _WANTED_MARGIN * statistics.fmean(samples)
    return precise or len(samples) >= _MAX_SAMPLES or sum(samples) >= _MAX_SECONDS


def _margin(samples: list[float]) -> float:
    return 1.96 * statistics.stdev(samples) / math.sqrt(len(samples))


def _success_line(measured: Measurement[_Config]) -> str:
    return f"{measured.mean_us:12.1f} us +- {measured.error_margin_us:<8.1f} {measured.config!r}"


def _failure_line(config: object, error_class: type[Exception], message: str) -> str:
    cause = message.partition("\n")[0]
    return f"{'failed':>12}{'':16}{config!r}: {error_class.__name__}: {cause}"
