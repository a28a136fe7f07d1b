"""Fixtures for tests of the front end alone, which need no backend."""

import itertools
import runpy
import textwrap

import pytest

import hocket as ct
from hocket import _core
from hocket._frontend import trace
from hocket._frontend.signature import ArrayArgument, Dimension, ScalarArgument

PRELUDE = """\
import contextlib, dataclasses, math
import numpy as np
import hocket as ct
"""


def array_argument(dtype, rank, alias):
    return ArrayArgument(dtype, ct.int32, (Dimension(),) * rank, (Dimension(),) * rank, 16, alias)


@pytest.fixture
def module_of(tmp_path):
    """`module_of(source)` saves the source after some imports, runs it, and gives its globals."""
    numbers = itertools.count()

    def run(source, **names):
        path = tmp_path / f"kernel{next(numbers)}.py"
        path.write_text(PRELUDE + source, encoding="utf-8")
        return runpy.run_path(str(path), names)

    return run


@pytest.fixture
def ir_of(module_of):
    """`ir_of(body, outside="")` is the IR text of a kernel with that body and these parameters:

    A, a float32 array of rank 2; V, an int32 array of rank 1; and n, an int32 scalar.
    """
    arguments = (array_argument(ct.float32, 2, 0), array_argument(ct.int32, 1, 1), ScalarArgument(ct.int32))

    def text(body, outside="", **names):
        source = f"{textwrap.dedent(outside)}\ndef kernel(A, V, n):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        traced = trace(module_of(source, **names)["kernel"], arguments)
        return _core.run_passes(str(traced), [], "sm_90a", False)  # which verifies it

    return text
