"""100,000 launches leave the host's memory and the GPU's as they were."""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import gc
import sys

import numpy as np
import pytest

import hocket as ct

from .kernels import matmul, sum_list
from .processes import on_mock_gpu

LAUNCHES = 100_000
RARE = 20  # one launch in this many is of each of the costlier kinds


class Mode(enum.Enum):
    DOUBLE = 2


@dataclasses.dataclass(frozen=True)
class Job:
    x: object
    factor: float
    mode: ct.Constant[tuple]


@ct.kernel
def work(job):
    ct.store(job.x, 0, ct.load(job.x, 0, 16) * job.factor)


def launch_many(count, x, operands):
    """Every argument but the arrays is a new object each time."""
    for i in range(count):
        ct.launch(None, (1,), work, (Job(x, float(i), (Mode.DOUBLE, "a" * (2 + i % 2))),))
        if i % RARE == 0:
            ct.launch(None, (1, 1), matmul, operands, programmatic_dependent_launch=True)
            ct.launch(None, (1,), sum_list, ([x, x], x))
            with contextlib.suppress(TypeError):
                ct.launch(None, (1,), work, (Job(x, 1.0, [np.float32(i)]),))


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def host_memory(*objects):
    """The bytes that malloc has given out, the blocks that Python has, and the references to these objects."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return np.array([info.in_use + info.mapped, sys.getallocatedblocks(), sum(map(sys.getrefcount, objects))])


def check_no_leak(place, device_memory):
    x, operands = place(np.zeros(16, np.float32)), tuple(place(np.zeros((64, 64), np.float16)) for _ in range(3))
    watched = x, *operands, work, Job, Mode.DOUBLE
    launch_many(2000, x, operands)
    device, host = device_memory(), host_memory(*watched)
    launch_many(LAUNCHES, x, operands)
    assert device_memory() == device
    # The least that malloc gives is 32 bytes, so these limits catch even a leak in the rare launches.
    malloc_bytes, blocks, references = host_memory(*watched) - host
    assert malloc_bytes < 16 * LAUNCHES / RARE and blocks < 500 and references == 0, (malloc_bytes, blocks, references)


@on_mock_gpu
def test_against_the_mock_driver(driver):
    driver.execute, driver.launches = False, collections.deque(maxlen=1)
    driver.contexts.append(0)
    check_no_leak(ct.gpu.DeviceArray, lambda: (len(driver.memory), len(driver._objects)))
    assert driver.calls["cuLaunchKernelEx"] > LAUNCHES


@pytest.mark.skipif(not ct.gpu.is_available(), reason="needs a GPU")
def test_with_pytorch_on_a_gpu():
    torch = pytest.importorskip("torch")

    def free_memory():
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    check_no_leak(lambda host: torch.from_numpy(host).cuda(), free_memory)
