"""Times Triton kernels through Hocket beside Triton's own back end, each in its best configuration.

Needs an H100, PyTorch and Triton. It fails if a result is wrong or a group is below its floor.
"""

import argparse
import functools
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from random import Random
from statistics import geometric_mean
from threading import Barrier
from typing import Any

import timing
import torch
from triton.runtime.errors import OutOfResources
from triton_kernels import WORKLOADS
from triton_kernels.workload import Workload

import hocket.triton

FLOORS = {"products": (1.15, 0.95), "others": (1.00, 0.92)}  # of the mean, and of each case

Record = dict[str, Any]
Lock = AbstractContextManager[object]


class Case:
    """`gpu` is held while the GPU is given more than a launch or two."""

    def __init__(self, workload: Workload, size: tuple[int, ...], gpu: Lock) -> None:
        self._workload, self._size, self._gpu = workload, size, gpu
        with gpu:
            first = workload.make(*size)
            read = sum(x.nbytes for x in first if torch.is_tensor(x))
            self._sets = timing.input_sets(lambda: workload.make(*size), read)
            self._expected = workload.reference(*self._sets[0])
            torch.cuda.empty_cache()

    def bursts(self) -> dict[str, timing.Burst]:
        """For each configuration that fits. They keep the back end that is active now."""
        calls: dict[str, Callable[..., torch.Tensor]] = {}
        for config in self._workload.configs:
            call = functools.partial(self._workload.run, **config)
            try:
                error = timing.relative_error(call(*self._sets[0]), self._expected)
            except OutOfResources:
                continue
            if not error < self._workload.tolerance:
                raise ArithmeticError(f"with {config}, the relative error is {error:.2e}")
            calls[" ".join(map(str, config.values()))] = call
        with self._gpu:
            return {name: timing.graph_burst(call, self._sets) for name, call in calls.items()}

    def race(self, entrants: dict[str, dict[str, timing.Burst]]) -> Record:
        with self._gpu:
            trials = {who: timing.race(bursts, rounds=2) for who, bursts in entrants.items()}
            best = {who: entrants[who][min(times, key=times.__getitem__)] for who, times in trials.items()}
            seconds = timing.race(best, rounds=7)
        return {
            "name": f"{self._workload.name} {'x'.join(map(str, self._size))}",
            "group": "products" if self._workload.has_products else "others",
            "device": torch.cuda.get_device_name(),
            "ratio": seconds["Triton"] / seconds["Hocket"],
            "seconds": seconds,
            "trials": trials,
        }


def sizes_of(workload: Workload, seed: int | None) -> Sequence[tuple[int, ...]]:
    if seed is None:
        return workload.sizes[1:]
    random = Random(f"{workload.name} {seed}")
    return [workload.draw(random) for _ in workload.sizes[1:]]


def measure(number: int, seed: int | None, gpu: Lock, all_compiled: Barrier) -> list[Record]:
    """Needs a process in which Hocket has not been enabled."""
    try:
        cases = [Case(WORKLOADS[number], size, gpu) for size in sizes_of(WORKLOADS[number], seed)]
        stock = [case.bursts() for case in cases]
        enable_with_no_fallback()
        own = [case.bursts() for case in cases]
    finally:
        all_compiled.wait()
    return [case.race({"Triton": theirs, "Hocket": ours}) for case, theirs, ours in zip(cases, stock, own, strict=True)]


def enable_with_no_fallback() -> None:
    hocket.triton.enable()
    warnings.simplefilter("error", hocket.triton.FallbackWarning)


def line(record: Record) -> str:
    times = ", ".join(f"{who} {seconds * 1e6:.1f} us" for who, seconds in record["seconds"].items())
    return f"{record['ratio']:5.2f} {record['name']}: {times}"


def conclude(records: list[Record], out: Path) -> bool:
    """Writes and prints them, and says whether the floors hold."""
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(*map(line, sorted(records, key=lambda record: record["ratio"])), sep="\n")
    holds = True
    for group, floors in FLOORS.items():
        if ratios := [record["ratio"] for record in records if record["group"] == group]:
            figures = geometric_mean(ratios), min(ratios)
            print(
                "{}: the mean is {:.2f} and the worst {:.2f}, for floors of {} and {}".format(group, *figures, *floors)
            )
            holds &= all(figure >= floor for figure, floor in zip(figures, floors, strict=True))
    return holds


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; the default is all")
    parser.add_argument("--seed", type=int, help="draws other sizes than those that Hocket was tuned on")
    parser.add_argument("--out", type=Path, default=Path("build/triton.jsonl"), help="gets a line for each case")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such kernel: {', '.join(unknown)}")

    records: list[Record] = []
    has_failed = False
    context, chosen = multiprocessing.get_context("spawn"), [name for name in names if name in (options.names or names)]
    with context.Manager() as manager, ProcessPoolExecutor(len(chosen), context) as pool:
        shared = manager.Lock(), manager.Barrier(len(chosen))
        results = {name: pool.submit(measure, names.index(name), options.seed, *shared) for name in chosen}
        for name, result in results.items():
            if problem := result.exception():
                print(f"fails {name}: {problem!r}")
                has_failed = True
            else:
                records += result.result()
    sys.exit(not conclude(records, options.out) or has_failed)


if __name__ == "__main__":
    main()
