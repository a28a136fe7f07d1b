"""Runs a function of a test module in a new interpreter, for tests of what happens once in a process."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

_TESTS = str(Path(__file__).parents[1])

# It leaves by _exit, since the mock driver cannot answer while Python shuts down.
PROGRAM = """
import importlib, os, sys
from runtime.processes import call_here
call_here(getattr(importlib.import_module(sys.argv[1]), sys.argv[2]), sys.argv[3:])
sys.stdout.flush()
os._exit(0)
"""


def start(function, *arguments, **environment):
    """The arguments are strings. The keywords are environment variables."""
    module = f"runtime.{Path(inspect.getfile(function)).stem}"
    command = [sys.executable, "-c", PROGRAM, module, function.__name__, *arguments]
    path = os.pathsep.join([_TESTS, *sys.path])
    variables = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | environment
    return subprocess.Popen(command, env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """What it printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def run(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))


def on_mock_gpu(body):
    """Makes a test of `body(driver)`, which runs in a process whose CUDA driver is that MockDriver."""

    def test(mock_libcuda):
        run(body, str(mock_libcuda), HOCKET_TARGET="")

    functools.update_wrapper(test, body, updated=())
    del test.__wrapped__  # or pytest would look for the body's fixtures
    test.body = body
    return test


def call_here(function, arguments):
    if not hasattr(function, "body"):
        function(*arguments)
        return
    from .mock_driver import MockDriver

    driver = MockDriver(*arguments)
    try:
        function.body(driver)
    finally:
        assert not driver.broken_rules, driver.broken_rules[0]
