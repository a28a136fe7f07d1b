"""Parts of a GPU, and arrays on one for programs that have no framework to hold them."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
import numpy.typing as npt

from hocket import _core
from hocket._runtime.arrays import array_like

__all__ = ["DeviceArray", "is_available", "partition", "sm_count"]


def is_available() -> bool:
    """Whether there is a GPU with a driver for CUDA 13. This starts the driver."""
    return _core.gpu_count() > 0


def sm_count(stream: object = None, gpu: int | None = None) -> int:
    """How many SMs the work of a stream may use: all of the GPU's, unless the stream is confined to a part of it.

    Args:
        stream: As for `ct.launch`.
        gpu: The ordinal of the stream's GPU. The default is the current one.
    """
    return _core.sm_count(_or_current(gpu), _core.read_stream(stream))


def partition(*sms: int, gpu: int | None = None) -> tuple[int, ...]:
    """Streams that are confined to disjoint sets of SMs: one for each count, and a last one for the SMs that are left.

    They are raw handles, which `ct.launch` and `torch.cuda.ExternalStream` take. They last as long as the process, and
    equal calls give the same ones.

    Args:
        sms: The driver rounds each up, on an H100 to a multiple of 8. `sm_count` says what a stream has got.
        gpu: The GPU's ordinal. The default is the current one.
    """
    return _partition(_or_current(gpu), tuple(map(operator.index, sms)))


@functools.cache
def _partition(gpu: int, sms: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(_core.partition(gpu, sms))


def _or_current(gpu: int | None) -> int:
    return _core.current_gpu() if gpu is None else gpu


class DeviceArray:
    """A row-major copy of a NumPy array on a GPU, which kernels take as an argument.

    Making one, and `numpy()`, wait for all work on that GPU.

    Args:
        host: The contents.
        gpu: The GPU's ordinal. The default is the current one.
    """

    def __init__(self, host: npt.ArrayLike, gpu: int | None = None) -> None:
        dense = np.require(host, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        self._shape: tuple[int, ...] = dense.shape
        self._dtype: np.dtype[Any] = dense.dtype
        self._gpu = _or_current(gpu)
        self._buffer = _core.DeviceBuffer(self._gpu, dense.nbytes)
        self._array = array_like(dense, self._buffer.address, self._gpu)
        self._buffer.copy_from(dense.ctypes.data)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host."""
        host = np.empty(self._shape, self._dtype)
        self._buffer.copy_to(host.ctypes.data)
        return host

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on GPU {self._gpu}>"
