"""What all tests share: the `launch` fixture, which runs a kernel on each chosen backend.

    pytest                            the interpreter and the emulator
    pytest --backend gpu              the GPU; repeat the option for several backends
    pytest --target sm_80             another code path
    pytest --through-explicit         each kernel is replaced by its `.explicit` form

`@pytest.mark.backends("emulator", "gpu")` limits a test to some backends. The fixture `backend` names the current one.
"""

import contextlib
import ctypes
import dataclasses
import os

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import hocket as ct
from hocket import _core
from hocket._runtime.arrays import array_like

from .through_explicit import through_explicit

BACKENDS = ("interpreter", "emulator", "gpu")

# Few enough that small tests give a resident block several tiles, and odd, so that the shares are uneven.
EMULATED_SMS = 3


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=BACKENDS, help="where kernels run (repeatable)")
    parser.addoption("--target", help="the code path to compile, such as sm_80")
    parser.addoption("--through-explicit", action="store_true", help="replace each kernel by its .explicit form")
    parser.addoption("--repeats", type=int, default=1000, help="calls of each op in tests/gpu/test_repeats.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): run only on those of these backends that are chosen")
    config.addinivalue_line("markers", "as_written: tests the kernel's own source or hints, so not its .explicit form")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend") or ["interpreter", "emulator"]
        marker = metafunc.definition.get_closest_marker("backends")
        metafunc.parametrize("backend", [name for name in chosen if marker is None or name in marker.args])


@pytest.fixture(scope="session", autouse=True)
def _environment(request, tmp_path_factory):
    """Shields the tests from the user's settings. Only a cache folder, if one is set, is kept."""
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("HOCKET_CACHE_DIR") or str(tmp_path_factory.mktemp("cache"))
        for name in [name for name in os.environ if name.startswith("HOCKET_")]:
            patch.delenv(name)
        patch.setenv("HOCKET_CACHE_DIR", cache)
        patch.setenv("HOCKET_EMULATED_SMS", str(EMULATED_SMS))
        if target := request.config.getoption("target"):
            patch.setenv("HOCKET_TARGET", target)
        yield


@pytest.fixture(autouse=True)
def _route(request):
    is_routed = request.config.getoption("through_explicit") and not request.node.get_closest_marker("as_written")
    with through_explicit() if is_routed else contextlib.nullcontext():
        yield


@pytest.fixture
def launch(backend, monkeypatch):
    """`launch(grid, kernel, *args)` runs the kernel to its end on NumPy arrays, which may be any views."""
    if backend != "gpu":
        monkeypatch.setenv("HOCKET_BACKEND", backend)
        return lambda grid, kernel, *args: ct.launch(None, grid, kernel, args)

    def launch_on_gpu(grid, kernel, *args):
        with mirrored(args) as device_args:
            ct.launch(None, grid, kernel, device_args)

    monkeypatch.setenv("HOCKET_BOUNDED_WAITS", "1")
    return launch_on_gpu


@contextlib.contextmanager
def mirrored(args):
    """The arguments with each array replaced by the same view of a copy of its memory on the GPU.

    Whole buffers are copied there and back, so views overlap as they do here and a stray write shows in the sentinels.
    """
    owners = []
    map_arrays(args, lambda array: owners.append(owner_of(array)))
    mirrors = [Mirror(begin, end, writable) for begin, end, writable in merged_ranges(owners)]

    def on_gpu(array):
        address = array.ctypes.data
        moved = next((m.device + address - m.begin for m in mirrors if m.begin <= address < m.end), 0)
        return array_like(array, moved, _core.current_gpu())

    yield map_arrays(args, on_gpu)
    for mirror in mirrors:
        mirror.copy_back()


class Mirror:
    """A range of host memory on the GPU, at the same offset from a multiple of 256 bytes."""

    def __init__(self, begin, end, writable):
        self.begin, self.end, self.writable = begin, end, writable
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * (end - begin)).from_address(begin))
        self.staged = np.concatenate([np.zeros(begin % 256, np.uint8), self.host])
        self.buffer = _core.DeviceBuffer(_core.current_gpu(), self.staged.size)
        self.buffer.copy_from(self.staged.ctypes.data)
        self.device = self.buffer.address + begin % 256

    def copy_back(self):
        self.buffer.copy_to(self.staged.ctypes.data)
        if self.writable:
            self.host[:] = self.staged[self.begin % 256 :]


def owner_of(array):
    """The outermost array that a view was taken from. NumPy's stride tricks put another object in between."""
    owner = link = array
    while (link := getattr(link, "base", None)) is not None:
        owner = link if isinstance(link, np.ndarray) else owner
    return owner, array.flags.writeable


def merged_ranges(owners):
    ranges = []
    for begin, end, writable in sorted((*byte_bounds(owner), writable) for owner, writable in owners if owner.size):
        if ranges and begin < ranges[-1][1]:
            ranges[-1] = (ranges[-1][0], max(end, ranges[-1][1]), writable or ranges[-1][2])
        else:
            ranges.append((begin, end, writable))
    return ranges


def map_arrays(value, function):
    if isinstance(value, np.ndarray):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_arrays(item, function) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: map_arrays(getattr(value, f.name), function) for f in dataclasses.fields(value) if f.init}
        return dataclasses.replace(value, **fields)
    return value
