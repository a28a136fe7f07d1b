"""Times each kernel that torch.compile generates for some models, through Hocket and through Triton's own back end.
Each side gets the best of Inductor's configurations. Needs a GPU, PyTorch, Triton and Transformers.

It fails if the two disagree, or the kernels are below their floor. The `Launch` of each slow one is pickled beside
the records, so that it can be profiled without its model.
"""

import argparse
import dataclasses
import functools
import inspect
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from itertools import chain
from multiprocessing.pool import Pool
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
from triton_race import FLOORS, Lock, Record, conclude, enable_with_no_fallback

TOLERANCE = 1e-2
MOST_ERROR_RATIO = 4  # of the two sides' distances from float64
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

    def written(self, call: Callable[..., None]) -> list[torch.Tensor]:
        torch.manual_seed(0)
        call(*(inputs := self.inputs()))
        return [x for x in inputs if torch.is_tensor(x)]

    def in_float64(self, place: int) -> Any:
        """A tensor argument after a launch that computes in float64. Needs a process without Hocket enabled."""
        wide = dataclasses.replace(self, source=self.source.replace("tl.float32", "tl.float64"))
        return _finite(wide.written(next(iter(wide.calls("Triton").values())))[place]).cpu().numpy()

    def check(self, theirs: Calls, ours: Calls, referee: Pool) -> None:
        """Compares the arguments after a launch by each in the same configuration.

        Of a sum that cancels, like that of pool(x) - x, each side gives only its own rounding errors. So where they
        disagree, Hocket has to be about as near as Triton is to what Triton computes in float64.
        """
        config = next(name for name in theirs if name in ours)
        for place, pair in enumerate(zip(self.written(ours[config]), self.written(theirs[config]), strict=True)):
            if torch.equal(*pair):
                continue
            own, stock = map(_finite, pair)
            if (error := timing.relative_error(own, stock)) > TOLERANCE:
                problem = f"in tensor {place} with {config}, the relative error is {error:.2e}"
                print(f"asks float64 about {self.name}: {problem}", flush=True)
                exact = torch.from_numpy(referee.apply(self.in_float64, [place])).to(own.device)
                own_error, stock_error = (float((x - exact).norm()) for x in (own, stock))
                if not own_error <= MOST_ERROR_RATIO * stock_error:
                    raise ArithmeticError(f"{problem}: Hocket is off by {own_error:.2e}, Triton by {stock_error:.2e}")

    def race(self, theirs: Calls, ours: Calls, referee: Pool) -> Record:
        self.check(theirs, ours, referee)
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


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.float().nan_to_num(0, 0, 0)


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
                f"{model} {len(launches)} {kernel.fn.__name__.removeprefix('triton_').replace('fused_', '')}",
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


def measure(launches: list[Launch], gpu: Lock, all_compiled: Barrier, referee: Pool, out: Path) -> list[Record]:
    """Needs a process in which Hocket has not been enabled."""
    stock = [attempt(launch.name, functools.partial(launch.calls, "Triton")) for launch in launches]
    enable_with_no_fallback()
    own = [attempt(launch.name, functools.partial(launch.calls, "Hocket")) for launch in launches]
    torch.cuda.empty_cache()
    all_compiled.wait()
    records = []
    with gpu:  # which also keeps the others from the file
        for launch, theirs, ours in zip(launches, stock, own, strict=True):
            race = functools.partial(launch.race, theirs, ours, referee) if theirs and ours else None
            if race and (record := attempt(launch.name, race)):
                records.append(record)
                with out.open("a") as file:
                    print(json.dumps(record), file=file)
                if record["ratio"] < FLOORS[record["group"]][1]:
                    out.with_name("-".join(launch.name.split()[:2]) + ".pickle").write_bytes(pickle.dumps(launch))
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--kept-back", action="store_true", help="the models that Hocket was not tuned on")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes; Hocket was tuned on 0")
    parser.add_argument("--out", type=Path, default=Path("build/inductor.jsonl"), help="gets each line at once")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")
    names = options.names or (KEPT_BACK if options.kept_back else TUNED_ON)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("")
    context, workers = multiprocessing.get_context("spawn"), min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        with context.Manager() as manager, context.Pool(workers) as pool, manager.Pool(1) as referee:
            found = pool.starmap(capture, [(name, options.seed) for name in names], chunksize=1)
            launches = list(chain(*filter(None, found)))
            shared = manager.Lock(), manager.Barrier(workers), referee, options.out
            shares = pool.starmap(measure, [(launches[i::workers], *shared) for i in range(workers)], chunksize=1)
    records = list(chain(*shares))
    sys.exit(not conclude(records, options.out) or None in found or len(records) < len(launches))


if __name__ == "__main__":
    main()
