"""Finds out which forms of its own instructions a GPU runs rightly, where no such GPU has run Hocket's code before.

A misread form may hang, or trap and so end its process's use of the GPU. So the trials run in a child, which prints a
line of JSON as each starts and as it ends. If the child dies, another takes the trials that are left.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

import hocket as ct
from hocket import _core
from hocket._runtime.compiler import prepare
from hocket._runtime.kernel import dispatcher_of
from hocket._tools.script import ToolError
from hocket._tools.trials import TRIALS, Trial

CHILD = [sys.executable, "-P", "-m", __name__]
SECONDS = 300.0
REPEATS = 3


@dataclass
class _Outcome:
    forms: set[str] = field(default_factory=set)
    failure: str = "it did not end"  # empty if it passed


def self_test(gpu: int, target: str) -> str:
    """Stores the forms that pass. Raises ToolError if any trial fails."""
    prepare()
    _core.store_passed_forms(gpu, set())  # in case this process does not live to see the end
    outcomes = _run_children(gpu, target)
    passed = _trusted_forms(list(outcomes.values()))
    _core.store_passed_forms(gpu, passed)
    failures = [f"{name}: {outcome.failure}" for name, outcome in outcomes.items() if outcome.failure]
    if not failures:
        return f"{len(passed)} forms of {target} are right, so new processes take that path"
    effect = "a kernel that needs what has not passed keeps" if passed else "all kernels keep"
    raise ToolError("\n".join([*failures, f"{effect} to the portable path", "help: please report all of this output"]))


def _trusted_forms(outcomes: Sequence[_Outcome]) -> set[str]:
    """A failure is put down to the forms that have passed nowhere else. If there are none, it may lie in any."""
    passed = {form for outcome in outcomes if not outcome.failure for form in outcome.forms}
    doubted = {form for outcome in outcomes if outcome.failure and outcome.forms <= passed for form in outcome.forms}
    return passed - doubted


def _run_children(gpu: int, target: str) -> dict[str, _Outcome]:
    deadline = time.monotonic() + SECONDS
    outcomes: dict[str, _Outcome] = {}
    while left := [name for name in TRIALS if name not in outcomes]:
        output, ending = _run_child([str(gpu), *left], target, deadline - time.monotonic())
        for name, forms, failure in (json.loads(line) for line in output.splitlines() if line.startswith('["')):
            outcomes[name] = _Outcome(set(forms), ending if failure is None else failure)
        if left[0] not in outcomes or time.monotonic() >= deadline:
            raise ToolError(f"the self-test did not finish: {ending}\nall kernels keep to the portable path")
    return outcomes


def _run_child(arguments: list[str], target: str, seconds: float) -> tuple[str, str]:
    """What it printed, and how it ended."""
    settings = {"HOCKET_TARGET": target, "HOCKET_BOUNDED_WAITS": "1", "HOCKET_SKIP_PASSES": ""}
    try:
        child = subprocess.run([*CHILD, *arguments], env=os.environ | settings, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "", f"it took more than {SECONDS:g} seconds"
    last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return child.stdout.decode(), ": ".join([f"its process ended with status {child.returncode}", *last_words])


def _forms_of(trial: Trial, arguments: Sequence[object], gpu: int) -> list[str]:
    described, _ = dispatcher_of(trial.kernel).describe(trial.kernel, arguments)
    options, timeout = _core.CompileOptions(gpu, None), prepare()
    return sorted(_core.compile(trial.kernel._trace(described, options.target), options, timeout).forms)


def run_trials(gpu: int, names: Sequence[str]) -> None:
    """The child's part. After an error the GPU may be lost to this process, so it goes no further."""
    for name in names:
        forms: list[str] = []
        print(json.dumps([name, forms, None]), flush=True)
        try:
            trial = TRIALS[name](2 * ct.gpu.sm_count(gpu=gpu) + 1)
            *inputs, result = (ct.gpu.DeviceArray(array, gpu) for array in trial.arrays)
            forms = _forms_of(trial, (*inputs, result, *trial.constants), gpu)
            print(json.dumps([name, forms, None]), flush=True)
            is_right = all(_is_right(trial, inputs, gpu) for _ in range(REPEATS))
        except ct.TileError as error:
            print(json.dumps([name, forms, str(error).splitlines()[0]]), flush=True)
            return
        print(json.dumps([name, forms, "" if is_right else "the result is wrong"]), flush=True)


def _is_right(trial: Trial, inputs: Sequence[object], gpu: int) -> bool:
    result = ct.gpu.DeviceArray(trial.arrays[-1], gpu)
    ct.launch(None, trial.grid, trial.kernel, (*inputs, result, *trial.constants))
    return np.array_equal(result.numpy(), trial.expected)


if __name__ == "__main__":
    run_trials(int(sys.argv[1]), sys.argv[2:])
