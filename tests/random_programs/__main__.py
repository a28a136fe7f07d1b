"""Runs random programs on a backend, and compares each with the interpreter."""

import argparse
import collections
import functools
import os
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .comparison import DIVISIONS, INVALID, RETILINGS, compare
from .generator import generate
from .worker import Worker, settings_of


def save(options, name, source, outcome):
    options.failures.mkdir(parents=True, exist_ok=True)
    path = options.failures / f"{name}_{options.backend}_{options.target}.py"
    path.write_text(source + "\n" + "".join(f"# {line}\n" for line in outcome.failure.splitlines()))
    return path


def sweep(options):
    idle = queue.SimpleQueue()
    for _ in range(options.jobs):
        idle.put(Worker(options))

    def run(seed):
        source, worker = generate(seed).source(), idle.get()
        outcome = worker.run(source)
        idle.put(worker)
        if outcome.failure:
            save(options, f"seed_{seed}", source, outcome)
            print(f"seed {seed}: {outcome.failure.splitlines()[0]}", flush=True)
        return outcome

    start = time.monotonic()
    with ThreadPoolExecutor(options.jobs) as threads:
        outcomes = list(threads.map(run, options.seeds))
    ops = collections.Counter(op for outcome in outcomes for op in outcome.ops)
    failed = sum(outcome.failure is not None for outcome in outcomes)
    roles = sum(outcome.has_roles for outcome in outcomes) / len(outcomes)
    print("programs with each op:", ", ".join(f"{op} {count}" for op, count in sorted(ops.items())))
    print(f"{len(outcomes)} programs on the {options.backend} for {options.target} in {time.monotonic() - start:.0f} s")
    if options.retile:
        print(f"{sum(outcome.is_retiled for outcome in outcomes)} are retiled")
    if options.divide:
        print(f"{sum(outcome.is_divided for outcome in outcomes)} are divided")
    print(f"{roles:.0%} have roles; {failed} failed" + (f", and are saved in {options.failures}" if failed else ""))
    return failed


def shrink(options):
    run = functools.cache(Worker(options).run)
    program = generate(options.shrink)
    failure = run(program.source()).failure
    if failure is None or failure.startswith(INVALID):
        print(f"there is nothing to shrink: {failure or 'the program passes'}")
        return failure is not None
    kind = failure.partition(":")[0]
    source = program.shrunk(lambda candidate: (run(candidate.source()).failure or "").startswith(kind)).source()
    path = save(options, f"shrunk_{options.shrink}", source, run(source))
    print(f"{path.read_text()}saved as {path}")
    return True


def replay(options):
    failure = compare(options.replay.read_text(), *settings_of(options)).failure
    print(failure or "the program passes")
    return failure is not None


def seed_range(text):
    first, _, stop = text.partition(":")
    if seeds := range(int(first), int(stop or int(first) + 1)):
        return seeds
    raise argparse.ArgumentTypeError("the range is empty")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_programs", description=__doc__)
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--seeds", type=seed_range, default=range(100), metavar="FIRST[:STOP]", help="default: 0:100")
    task.add_argument("--show", type=int, metavar="SEED", help="print a program")
    task.add_argument("--shrink", type=int, metavar="SEED", help="cut a failing program down")
    task.add_argument("--replay", type=Path, metavar="FILE", help="run a saved program, in this process")
    parser.add_argument("--backend", choices=("interpreter", "checker", "emulator", "gpu"), default="emulator")
    parser.add_argument("--also-emulate", action="store_true", help="the code that the GPU runs, in one compile")
    parser.add_argument("--target", default="sm_90a", help="the code path, such as sm_80")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--through-explicit", action="store_true", help="the backend runs the .explicit form")
    form.add_argument("--retile", nargs="+", choices=RETILINGS, default=(), help="applied wherever they are legal")
    parser.add_argument("--divide", choices=DIVISIONS, help="over the blocks of a cluster, wherever that is legal")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each program")
    parser.add_argument("--failures", type=Path, default=Path("build/failures"), help="where failing programs go")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    os.environ.setdefault("HOCKET_EMULATED_SMS", "2")  # so that a resident block takes several logical ones
    if options.show is not None:
        print(generate(options.show).source(), end="")
        return 0
    return int(bool((replay if options.replay else sweep if options.shrink is None else shrink)(options)))


if __name__ == "__main__":
    sys.exit(main())
