"""`hocket doctor`."""

from __future__ import annotations

import argparse
import functools
import os
import platform
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hocket as ct
from hocket import _core
from hocket._runtime.compiler import prepare
from hocket._runtime.kernel import dispatcher_of
from hocket._tools.script import ToolError, say
from hocket._tools.self_test import self_test

SUMMARY = "try each part of the installation, and say how to mend what fails"

_SIDE = 64
_RIGHT = "a product is right"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Prints versions and settings, and runs a small matrix product on the interpreter, the emulator and each GPU. "
        "A Blackwell GPU also gets the self-test that lets kernels use its own instructions. "
        "Paste its output into a bug report."
    )
    parser.epilog = "The exit status is 1 if anything failed, and 2 for bad usage."
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no usable GPU")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "Hocket": _versions,
        "settings": _settings,
        "cache": _cache,
        "NVRTC": _nvrtc,
        "interpreter": functools.partial(_on_host, "interpreter"),
        "emulator": functools.partial(_on_host, "emulator"),
    }
    checks |= {f"GPU {gpu}": functools.partial(_on_gpu, gpu) for gpu in range(_core.gpu_count())}
    if not ct.gpu.is_available():
        checks["GPU"] = functools.partial(_no_gpu, options.require_gpu)
    passed = {name: _report(name, check) for name, check in checks.items()}
    for gpu in range(_core.gpu_count()):
        if passed[f"GPU {gpu}"] and (target := _core.untried_target(gpu)):
            passed[f"self-test {gpu}"] = _report(f"self-test {gpu}", functools.partial(self_test, gpu, target))
    return 0 if all(passed.values()) else 1


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        passed, text = True, check()
    except (ct.TileError, ToolError, OSError, ValueError) as error:
        passed, text = False, str(error)
    heading = f"{'ok' if passed else 'FAILED':7}{name:13}"
    say(heading + textwrap.indent(text, " " * len(heading)).lstrip())
    return passed


def _versions() -> str:
    python = f"Python {platform.python_version()}, NumPy {np.__version__}, {platform.system()} {platform.machine()}"
    return f"{ct.__version__} in {Path(ct.__file__).parent}\n{python}"


def _settings() -> str:
    dispatcher_of(_product).device_of(_product, None, [np.zeros(0)] * 3)  # for its error, if one holds nonsense
    return "\n".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith("HOCKET_")) or "none"


def _cache() -> str:
    folder = os.fsdecode(_core.DiskCache().folder)
    try:
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        raise ToolError(
            f"cannot write in {folder!r} ({error.strerror}), so each process compiles anew\n"
            "help: set HOCKET_CACHE_DIR to a folder that can be written"
        ) from error
    return folder


def _nvrtc() -> str:
    prepare()
    return _core.nvrtc_identity()


def _on_host(backend: str) -> str:
    saved = os.environ.copy()
    os.environ["HOCKET_BACKEND"] = backend
    try:
        _multiply(np.asarray, np.asarray)
    finally:
        os.environ.clear()
        os.environ.update(saved)
    return _RIGHT


def _on_gpu(gpu: int) -> str:
    _multiply(functools.partial(ct.gpu.DeviceArray, gpu=gpu), ct.gpu.DeviceArray.numpy)
    return f"{_core.gpu_name(gpu)}, {_core.CompileOptions(gpu, None).target}, {ct.gpu.sm_count(gpu=gpu)} SMs: {_RIGHT}"


def _no_gpu(is_required: bool) -> str:
    try:
        return _core.gpu_name(0)  # for its error, which says why there is none
    except ct.TileRuntimeError as error:
        if is_required:
            raise
        return f"none: {error}"


@ct.kernel
def _product(a: ct.Array, b: ct.Array, c: ct.Array) -> None:
    x, y = ct.load(a, (0, 0), (_SIDE, _SIDE)), ct.load(b, (0, 0), (_SIDE, _SIDE))
    ct.store(c, (0, 0), ct.mma(x, y, ct.zeros((_SIDE, _SIDE), ct.float32)))


def _multiply(place: Callable[[Any], Any], fetch: Callable[[Any], Any]) -> None:
    a, b = np.random.default_rng(0).integers(-3, 4, (2, _SIDE, _SIDE)).astype(np.float16)
    c = place(np.full((_SIDE, _SIDE), np.nan, np.float32))
    ct.launch(None, (1,), _product, (place(a), place(b), c))
    if not np.array_equal(fetch(c), a @ b):
        raise ToolError("a product is wrong\nhelp: please report this, with all of this output")
