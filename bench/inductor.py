"""Times each kernel that torch.compile generates for some models, through Hocket and through Triton's own back end.
Each side gets the best of Inductor's configurations. Needs a GPU, PyTorch, Triton and Transformers.

It fails if the two disagree, or the kernels are below their floor.
"""

import argparse
import dataclasses
import functools
import inspect
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from random import Random
from threading import Barrier
from typing import Any, TypeVar
from unittest import mock

import timing
import torch
from inductor_models import KEPT_BACK, MODELS, TUNED_ON
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton_race import Lock, Record, conclude, enable_with_no_fallback

TOLERANCE = 1e-2
MOST_WORKERS = 16  # each has a context on the GPU

T = TypeVar("T")
Calls = dict[str, Callable[..., None]]  # by configuration


@dataclasses.dataclass(frozen=True)
class Memory:
    """The storage of a tensor argument. Integers keep their values, since they may be indices."""

    dtype: torch.dtype
    size: int
    offset: int
    values: Any

    @classmethod
    def of(cls, x: torch.Tensor) -> "Memory":
        whole = x.new_empty(0).set_(x.untyped_storage())
        is_drawn = x.is_floating_point() or x.dtype == torch.bool
        return cls(x.dtype, len(whole), int(x.storage_offset()), None if is_drawn else whole.cpu().numpy())

    def make(self) -> torch.Tensor:
        if self.values is not None:
            return torch.from_numpy(self.values).cuda()[self.offset :]
        whole = torch.empty(self.size, dtype=self.dtype, device="cuda")
        return (whole.bernoulli_(0.9) if self.dtype == torch.bool else whole.uniform_(0.25, 1.25))[self.offset :]


@dataclasses.dataclass(frozen=True)
class Launch:
    """The first launch of a generated kernel."""

    name: str
    source: str
    arguments: list[Any]

    def inputs(self) -> tuple[Any, ...]:
        return tuple(x.make() if isinstance(x, Memory) else x for x in self.arguments)

    def calls(self, who: str) -> Calls:
        """They keep the back end that is active now. Each is made once, since Hocket compiles at the first launch."""
        module = PyCodeCache.load(self.source, extra=who)
        kernel = next(x for x in vars(module).values() if isinstance(x, CachingAutotuner))
        kernel.precompile()
        calls, inputs = {}, self.inputs()
        for launcher in kernel.launchers:
            name = " ".join(map(str, [*launcher.config.kwargs.values(), launcher.config.num_warps]))
            calls[name] = functools.partial(_on_current_stream, launcher)
            calls[name](*inputs)
        return calls

    def difference(self, theirs: Calls, ours: Calls) -> float:
        """The largest relative error in an argument, after a launch by each in the same configuration."""

        def written(call: Callable[..., None]) -> list[torch.Tensor]:
            torch.manual_seed(0)
            call(*(inputs := self.inputs()))
            return [x for x in inputs if torch.is_tensor(x)]

        config = next(name for name in theirs if name in ours)
        pairs = zip(written(ours[config]), written(theirs[config]), strict=True)
        unequal = [[x.float().nan_to_num(0, 0, 0) for x in pair] for pair in pairs if not torch.equal(*pair)]
        return max((timing.relative_error(*pair) for pair in unequal), default=0)

    def race(self, theirs: Calls, ours: Calls) -> Record:
        if (error := self.difference(theirs, ours)) > TOLERANCE:
            raise ArithmeticError(f"the relative error is {error:.2e}")
        entrants = {"Triton": theirs, "Hocket": ours}
        size = sum(x.size * x.dtype.itemsize for x in self.arguments if isinstance(x, Memory))
        sets = timing.input_sets(self.inputs, size)
        bursts = {
            (who, config): timing.graph_burst(call, sets)
            for who, calls in entrants.items()
            for config, call in calls.items()
        }
        has_products = "tl.dot(" in self.source  # which heat the chip, so that it has to rest
        times = timing.race(bursts, rounds=3) if has_products else timing.unrested_race(bursts)
        trials = {who: {config: times[who, config] for config in calls} for who, calls in entrants.items()}
        seconds = {who: min(each.values()) for who, each in trials.items()}
        group = "products" if has_products else "others"
        record = {"name": self.name, "group": group, "ratio": seconds["Triton"] / seconds["Hocket"]}
        return record | {"seconds": seconds, "trials": trials}


def _on_current_stream(launcher: Callable[..., None], *arguments: Any) -> None:
    launcher(*arguments, stream=torch.cuda.current_stream().cuda_stream)


def launches_of(model: str, seed: int) -> list[Launch]:
    """Runs a step under Triton's own back end, with each kernel in its first configuration."""
    launches: dict[str, Launch] = {}
    precompile = CachingAutotuner.precompile

    def compile_first(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        kernel.configs = kernel.configs and kernel.configs[:1]
        precompile(kernel, *arguments, **keywords)

    def run(kernel: Any, *arguments: Any, stream: int) -> None:
        if (file := inspect.getfile(kernel.fn.fn)) not in launches:
            launches[file] = Launch(
                f"{model} {len(launches)} {kernel.fn.__name__.removeprefix('triton_').replace('fused_', '')[:60]}",
                Path(file).read_text(),
                [Memory.of(x) if torch.is_tensor(x) else x for x in arguments],
            )
        kernel.launchers[0](*arguments, stream=stream)

    torch._dynamo.reset()  # or the sizes of an earlier model would make those of this one dynamic
    with torch.device("cuda"):
        step = MODELS[model](Random(f"{model} {seed}"))
    with mock.patch.multiple(CachingAutotuner, precompile=compile_first, run=run):
        step()
    return list(launches.values())


def attempt(name: str, work: Callable[[], T]) -> T | None:
    """One failure is a result, and the others are still worth having."""
    try:
        return work()
    except Exception as problem:
        print(f"fails {name}: {repr(problem)[:300]}", flush=True)
        return None


def capture(model: str, seed: int) -> list[Launch] | None:
    return attempt(model, functools.partial(launches_of, model, seed))


def measure(launches: list[Launch], gpu: Lock, all_compiled: Barrier) -> list[Record | None]:
    """Needs a process in which Hocket has not been enabled."""
    stock = [attempt(launch.name, functools.partial(launch.calls, "Triton")) for launch in launches]
    enable_with_no_fallback()
    own = [attempt(launch.name, functools.partial(launch.calls, "Hocket")) for launch in launches]
    torch.cuda.empty_cache()
    all_compiled.wait()
    with gpu:
        return [
            attempt(launch.name, functools.partial(launch.race, theirs, ours)) if theirs and ours else None
            for launch, theirs, ours in zip(launches, stock, own, strict=True)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--kept-back", action="store_true", help="the models that Hocket was not tuned on")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes; Hocket was tuned on 0")
    parser.add_argument("--out", type=Path, default=Path("build/inductor.jsonl"), help="gets a line for each kernel")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")
    names = options.names or list(KEPT_BACK if options.kept_back else TUNED_ON)

    context, workers = multiprocessing.get_context("spawn"), min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    with tempfile.TemporaryDirectory() as cache, context.Manager() as manager:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        with context.Pool(workers) as pool:
            found = pool.starmap(capture, [(name, options.seed) for name in names], chunksize=1)
            launches, shared = list(chain(*filter(None, found))), (manager.Lock(), manager.Barrier(workers))
            shares = pool.starmap(measure, [(launches[i::workers], *shared) for i in range(workers)], chunksize=1)
    records = list(filter(None, chain(*shares)))
    sys.exit(not conclude(records, options.out) or None in found or len(records) < len(launches))


if __name__ == "__main__":
    main()
