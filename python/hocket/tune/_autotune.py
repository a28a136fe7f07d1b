"""`ct.autotune`: a kernel that searches when it first meets a shape, and remembers."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hocket import _core
from hocket._dtypes import dtype_from_core
from hocket._runtime.kernel import Grid, dispatcher_of, kernel, launch
from hocket.tune._digests import digest
from hocket.tune._results import Measurement, TuningResult, TuningWarning
from hocket.tune._search import Search
from hocket.tune._store import Store

Config = Mapping[str, Any]


class _Place(NamedTuple):
    """Where a launch runs. A part of a GPU has its own winners."""

    device: int
    sms: int


def space(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination, as in `space(TILE=[64, 128], occupancy=[1, 2])`. The first takes each first choice."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def autotune(
    configs: Iterable[Config],
    *,
    key: Callable[..., Hashable] | None = None,
    tolerance: float | None = None,
    quiet: bool = False,
) -> Callable[[kernel], TunedKernel]:
    """Goes above `@ct.kernel`, and gives a `TunedKernel`.

    Args:
        configs: Each maps the same parameters of the kernel to values, and may add hints such as `schedule`. The first
            is the default, and says what is right: no other wins unless it writes the same values.
        key: Takes the arguments of a launch, and gives a value with a stable `repr`. Launches with equal keys, and one
            specialization, share a winner. By default, the key is the shapes of all the arrays.
        tolerance: As for `exhaustive_search`.
        quiet: Whether to keep progress off stderr.
    """
    return functools.partial(TunedKernel, configs=list(configs), key=key, tolerance=tolerance, quiet=quiet)


class TunedKernel:
    """What `autotune` makes.

    Attributes:
        kernel: The kernel that was decorated.
        last_result: Of the latest search in this process, or None.
    """

    def __init__(
        self,
        untuned: kernel,
        configs: Sequence[Config],
        key: Callable[..., Hashable] | None,
        tolerance: float | None,
        quiet: bool,
    ) -> None:
        if not isinstance(untuned, kernel):
            raise TypeError(f"autotune goes above @ct.kernel, but was given {untuned!r}")
        if not configs:
            raise ValueError("the search space is empty")
        self._parameters = tuple(inspect.signature(untuned._pyfunc).parameters)
        tuned = [[name for name in self._parameters if name in config] for config in configs]
        for config, names in zip(configs, tuned, strict=True):
            if names != tuned[0]:
                raise ValueError(f"every configuration must set the same parameters: {configs[0]} and {config} do not")
        self.kernel, self.__module__ = untuned, untuned.__module__
        self.last_result: TuningResult[Config] | None = None
        self._configs = [dict(config) for config in configs]
        self._given = [name for name in self._parameters if name not in tuned[0]]
        self._kernels = [untuned.replace_hints(**{k: v for k, v in c.items() if k not in tuned[0]}) for c in configs]
        self._key, self._tolerance, self._quiet = key, tolerance, quiet
        self._choices: dict[Hashable, int] = {}
        self._lock = threading.Lock()

    def launch(self, stream: object, grid: Grid | Callable[[Config], Grid], args: Sequence[object]) -> Config:
        """Runs the kernel once on these arguments, after a search if need be, and gives the configuration that it used.

        Args:
            stream: As for `ct.launch`. While it is being captured nothing can be timed, so the default may be used.
            grid: A grid, or a function that gives a configuration's.
            args: The kernel's arguments, less those that the configurations set.
        """
        if len(args) != len(self._given):
            raise TypeError(f"{self} takes the arguments ({', '.join(self._given)}), but was given {len(args)}")
        grid_fn = grid if callable(grid) else lambda _: grid
        first, arguments = self._kernels[0], self._arguments(0, args)
        dispatcher = dispatcher_of(first)
        if self._key is None:
            shapes: Hashable = tuple(tuple(array.extents) for array in dispatcher.arrays_of(first, stream, arguments))
        else:
            shapes = self._key(*args)
        device = dispatcher.device_of(first, stream, arguments)
        place = _Place(device, 0 if device == _core.HOST else _core.sm_count(device, _core.read_stream(stream)))
        known = place, dispatcher.key_of(first, stream, arguments), shapes
        if (choice := self._choices.get(known)) is None:
            with self._lock:
                if (choice := self._choices.get(known)) is None:
                    choice = self._choose(stream, place, grid_fn, args, shapes)
                if choice is not None:
                    self._choices[known] = choice
        choice = choice or 0
        launch(stream, grid_fn(self._configs[choice]), self._kernels[choice], self._arguments(choice, args))
        return self._configs[choice]

    def _arguments(self, choice: int, args: Sequence[object]) -> tuple[object, ...]:
        values = self._configs[choice] | dict(zip(self._given, args, strict=True))
        return tuple(values[name] for name in self._parameters)

    def _choose(
        self, stream: object, place: _Place, grid_fn: Callable[[Config], Grid], args: Sequence[object], shapes: Hashable
    ) -> int | None:
        """An entry's key covers the programs as this release traces them, and so proves that its winner still holds.

        Another release may trace the same source otherwise. So an entry also has the digest of its *question*: what
        the user wrote and passed. That finds the winners of other releases, which are taken over if they are right.
        """
        search = self._search(range(len(self._configs)), stream, args)
        arrays = dispatcher_of(self.kernel).arrays_of(self.kernel, stream, self._arguments(0, args))
        dtypes = [dtype_from_core(array.dtype) for array in arrays]
        setting = repr(shapes), self._tolerance, _core.CompileOptions(place.device, None).target, place.sms
        key = digest(search.programs(), self._configs, setting)
        question = digest(self.kernel._pyfunc, self.kernel._hints, self._configs, dtypes, setting)

        store = Store.of(place.device)
        entries = {name: entry for name, entry in store.entries().items() if self._is_choice(entry.get("choice"))}
        if key in entries:
            return int(entries[key]["choice"])
        if place.device != _core.HOST and _core.is_capturing(place.device, _core.read_stream(stream)):
            message = f"{self} is captured in its default configuration; launch it once before the capture begins"
            warnings.warn(message, TuningWarning, stacklevel=3)
            return None

        others = [entry for entry in entries.values() if entry.get("hocket") != _core.VERSION]
        inherited = {entry["choice"] for entry in others if entry.get("question") == question}
        best = self._best_of(inherited, stream, grid_fn, args)
        if best is None:
            self.last_result = search.run(grid_fn, self._quiet, None, self._tolerance)
            best = self.last_result.best
        choice = self._number_of(best.config)
        notes = {"kernel": self.kernel.__name__, "for": repr(shapes), "config": repr(best.config), "us": best.mean_us}
        store.keep(key, {"choice": choice, "question": question, "hocket": _core.VERSION, **notes})
        return choice

    def _best_of(
        self, choices: set[int], stream: object, grid_fn: Callable[[Config], Grid], args: Sequence[object]
    ) -> Measurement[Config] | None:
        """The fastest of these that still agrees with the first configuration, if any does."""
        if not choices:
            return None
        try:
            result = self._search(sorted({0, *choices}), stream, args).run(grid_fn, True, None, self._tolerance)
        except ValueError:  # none of them runs
            return None
        right = [measured for measured in result.successes if self._number_of(measured.config) in choices]
        return min(right, key=lambda measured: measured.mean_us, default=None)

    def _search(self, choices: Iterable[int], stream: object, args: Sequence[object]) -> Search[Config]:
        return Search(
            [self._configs[choice] for choice in choices],
            stream,
            lambda config: self._kernels[self._number_of(config)],
            lambda config: self._arguments(self._number_of(config), args),
        )

    def _number_of(self, config: Config) -> int:
        return next(number for number, each in enumerate(self._configs) if each is config)

    def _is_choice(self, stored: object) -> bool:
        return type(stored) is int and 0 <= stored < len(self._configs)

    def __reduce__(self) -> str:
        return self.kernel.__reduce__()

    def __repr__(self) -> str:
        return f"<tuned kernel {self.kernel.__name__}>"
