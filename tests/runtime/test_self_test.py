"""A Blackwell GPU keeps to the portable path, until `hocket doctor` has seen it run the forms that a kernel needs."""

import contextlib
import functools
import io
import os
import sys
import time
import warnings

import numpy as np
import pytest

import hocket as ct
from hocket._command import main
from hocket._tools import self_test, trials

from . import processes
from .mock_driver import MockDriver

PLAIN, SUMS = "narrow tiles", "float16"  # only the second adds by TMA


@functools.cache  # which keeps it alive
def start_driver(shim, version="13000"):
    driver = MockDriver(shim)
    driver.capabilities, driver.sms, driver.version = [(12, 0)], 1, int(version)
    return driver


def child(shim, flaw, gpu, *names):
    """On a GPU with this flaw in TMA's sums, or in all of its own instructions."""
    driver = start_driver(shim)
    run = driver._run

    def run_flawed(launch):
        if flaw == "hangs":
            time.sleep(100)
        if flaw == "none" or "cp.reduce.async.bulk" not in launch.function.ptx:
            return run(launch)
        if flaw == "crashes":
            os._exit(9)
        return None

    driver._run, self_test.REPEATS = run_flawed, 1
    self_test.run_trials(int(gpu), names)


def doctor(shim, flaw):
    start_driver(shim)
    self_test.TRIALS = {name: trials.TRIALS[name] for name in (SUMS, PLAIN)}
    self_test.CHILD = [sys.executable, "-c", processes.PROGRAM, "runtime.test_self_test", "child", shim, flaw]
    if flaw == "hangs":
        self_test.SECONDS = 1
    if flaw == "cannot start":
        self_test.CHILD = [sys.executable, "-c", "raise SystemExit('no luck')"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["doctor"])
    print(status, output.getvalue())


def launch_both(shim, version):
    """Prints the target of each, and the warnings."""
    driver = start_driver(shim, version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for trial in (trials.TRIALS[name](2) for name in (PLAIN, SUMS)):
            arguments = *map(ct.gpu.DeviceArray, trial.arrays), *trial.constants
            ct.launch(None, trial.grid, trial.kernel, arguments)
            np.testing.assert_array_equal(arguments[2].numpy(), trial.expected)
            report = ct.compile(trial.kernel, arguments).report
            assert ("cp.async.bulk" in driver.launches[-1].function.ptx) == (report.target == "sm_120a")
            assert ("hocket doctor" in str(report)) == (report.target == "sm_120")
            print(report.target)
    print(*(f"{each.category.__name__}: {each.message}" for each in caught), sep="\n", end="")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def machine(mock_libcuda, cache):
    """Runs a function of this module in a new process, on a GPU that has had no self-test."""
    for record in cache.glob("*.self-test"):
        record.unlink()

    def run(function, argument="13000", target=""):
        settings = {"HOCKET_TARGET": target, "HOCKET_CACHE_DIR": str(cache)}
        return processes.run(function, str(mock_libcuda), argument, **settings).splitlines()

    return run


def test_the_default_is_portable_until_the_self_test_has_passed(machine):
    *targets, warning = machine(launch_both)
    assert targets == ["sm_120", "sm_120"]
    assert warning.startswith("RuntimeWarning") and "run `hocket doctor`, or set HOCKET_TARGET=sm_120a" in warning

    output = machine(doctor, "none")
    assert output[0].startswith("0 ") and any("forms of sm_120a are right" in line for line in output)
    assert machine(launch_both) == ["sm_120a", "sm_120a"]
    assert machine(launch_both, "13010")[:2] == ["sm_120", "sm_120"]  # another driver


@pytest.mark.parametrize(("flaw", "said"), [("is wrong", "the result is wrong"), ("crashes", "ended with status 9")])
def test_a_form_that_fails_holds_back_only_its_own_kernels(machine, flaw, said):
    output = machine(doctor, flaw)
    assert output[0].startswith("1 ") and any(f"{SUMS}: " in line and said in line for line in output)
    *targets, warning = machine(launch_both)
    assert targets == ["sm_120a", "sm_120"] and "has not passed the self-test of sums by TMA:" in warning


def test_a_self_test_that_does_not_finish_leaves_all_portable(machine):
    for flaw, said in ("hangs", "more than 1 seconds"), ("cannot start", "no luck"):
        output = machine(doctor, flaw)
        assert output[0].startswith("1 ") and any(said in line for line in output)
    assert machine(launch_both)[:2] == ["sm_120", "sm_120"]


def test_a_failure_that_no_one_form_explains_discredits_all_of_its_own():
    outcomes = [self_test._Outcome(set(forms), failure) for forms, failure in [("ab", ""), ("cd", ""), ("bc", "wrong")]]
    assert self_test._trusted_forms(outcomes) == set("ad")
