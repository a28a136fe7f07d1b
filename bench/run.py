"""Times `hocket.ops` beside its peers, rested and sustained, and draws the chart. Needs an H100, PyTorch and Triton.

Every contender is checked against float32 before it is timed. A rate is in TFLOP/s, or TB/s where the work is bytes.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import chart
import timing
import torch
from families import CHARTED, FAMILIES, Call, Case


def checked_burst(case: Case, call: Call, sets: list[timing.Inputs], expected: torch.Tensor | None) -> timing.Burst:
    out = case.part(call(*sets[0]))
    if expected is not None and not (error := timing.relative_error(out, expected)) < case.tolerance:
        raise ArithmeticError(f"{case.name} is wrong: its relative error is {error:.2e}")
    return timing.graph_burst(call, sets)


def measure(case: Case, modes: list[str]) -> dict[str, dict[str, float]]:
    sets = timing.input_sets(case.make, case.read)
    expected = case.reference(*sets[0])
    bursts = {"Hocket": checked_burst(case, case.hocket, sets, expected)}
    for peer, candidates in case.peers.items():
        working = {}
        for number, call in enumerate(candidates):
            try:
                working[str(number)] = checked_burst(case, call, sets, None if peer in case.unchecked else expected)
            except Exception as problem:  # a peer need not run every case in every way
                print(f"  {peer}, candidate {number}: {problem!r}"[:120])
        if working:
            trial = timing.race(working, rounds=2) if len(working) > 1 else dict.fromkeys(working, 0.0)
            bursts[peer] = working[min(trial, key=trial.__getitem__)]
    races = {mode: timing.race(bursts, sustained=mode == "sustained") for mode in modes}
    return {mode: {who: case.work / time / 1e12 for who, time in times.items()} for mode, times in races.items()}


def compile_family(family: str) -> None:
    """Fills the disk caches of Hocket and of its peers."""
    for case in FAMILIES[family]():
        inputs = case.make()
        for call in (case.hocket, *(call for calls in case.peers.values() for call in calls)):
            with contextlib.suppress(Exception):  # `measure` will say
                call(*inputs)
        del inputs
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; the default is all")
    parser.add_argument("--rested", action="store_true", help="leave out the sustained runs, which take longest")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for speed.json and speed.png")
    options = parser.parse_args()
    names = options.families or list(FAMILIES)
    if unknown := set(names) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(unknown)}")

    with ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn"), max_workers=min(len(names), os.cpu_count() or 1)
    ) as pool:
        list(pool.map(compile_family, names))

    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "families": {}}
    options.out.mkdir(parents=True, exist_ok=True)
    for name in names:
        modes = ["rested", "sustained"] if name in CHARTED and not options.rested else ["rested"]
        cases = results["families"][name] = {}
        torch.manual_seed(0)
        for case in FAMILIES[name]():
            cases[case.name] = measure(case, modes)
            rates = ", ".join(f"{who} {rate:.4g}" for who, rate in cases[case.name]["rested"].items())
            ratios = " ".join(f"{chart.ratio(cases[case.name][mode]):.3f}" for mode in modes)
            print(f"{name} {case.name}: {ratios} ({rates})", flush=True)
        (options.out / "speed.json").write_text(json.dumps(results, indent=1))
    print(chart.table(results))
    chart.draw(results, options.out / "speed.png")


if __name__ == "__main__":
    main()
