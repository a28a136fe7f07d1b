"""Reads the arrays of other libraries. One that a kernel cannot take raises TypeError."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hocket import _core
from hocket._dtypes import find_dtype

# DLPack's numbers for devices and streams.
_CUDA, _CUDA_MANAGED = 2, 13
_NO_ORDERING, _LEGACY_STREAM = -1, 1


def _class_of(module: str, name: str) -> Any:
    """For `isinstance`. A library that has not been imported has no instances."""
    return getattr(sys.modules.get(module), name, ())


def is_tensor_type(cls: type) -> bool:
    return issubclass(cls, _class_of("torch", "Tensor"))


def numpy_array(value: np.ndarray[Any, Any]) -> _core.Array:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise TypeError("a kernel cannot take a masked array; pass its filled() or its data")
    return array_like(value, value.ctypes.data, _core.HOST)


def array_like(layout: np.ndarray[Any, Any], address: int, device: int) -> _core.Array:
    """The array that is laid out as a NumPy array is, but lies at this address."""
    strides = _in_elements(layout.strides, layout.shape, layout.itemsize)
    return _core.Array(address, _core_dtype(layout.dtype), layout.shape, strides, device, layout.flags.writeable)


def _core_dtype(dtype: np.dtype[Any]) -> _core.DType:
    found = find_dtype(dtype)
    if found is None or not dtype.isnative:
        raise TypeError(f"Hocket has no dtype for its elements ({dtype})")
    if found.bitwidth < 8:
        raise TypeError("NumPy gives each 4-bit element a whole byte; pack them in pairs, or pass float4_e2m1fn_x2")
    return found._core


def _in_elements(strides: Sequence[int], extents: Sequence[int], size: int) -> list[int]:
    if any(stride % size and extent > 1 for stride, extent in zip(strides, extents, strict=True)):
        raise TypeError(f"its strides of {tuple(strides)} bytes are not whole elements; pass a copy")
    return [stride // size for stride in strides]


def dlpack_array(value: Any, stream: int | None, loans: list[object]) -> _core.Array:
    """`stream` is the one that the launch names, if any."""
    if getattr(value, "requires_grad", False):
        value = value.detach()
    kind, gpu = value.__dlpack_device__()
    is_jax = isinstance(value, _class_of("jax", "Array"))  # immutable, though its capsule does not say so
    if kind not in (_CUDA, _CUDA_MANAGED):
        return _exported(value, None, None, is_writable=not is_jax, may_copy=True)
    gpu = gpu if kind == _CUDA else _core.current_gpu()
    if not is_jax and (current := _current_stream(value, gpu)) is not None:
        _borrow(value, current, stream, loans)
        return _exported(value, _NO_ORDERING, current, is_writable=True, may_copy=False)

    # Any other library makes the stream that it is told wait for the contents, which one that is captured cannot.
    is_captured = stream is not None and stream > _LEGACY_STREAM and _core.is_capturing(gpu, stream)
    told = (None if is_jax else _NO_ORDERING) if is_captured else stream or _LEGACY_STREAM
    array = _exported(value, told, told if stream is None else None, is_writable=not is_jax, may_copy=not is_captured)
    loans.append(array)
    return array


def _current_stream(value: Any, gpu: int) -> int | None:
    """That of the array's library, if it has one and tells."""
    if isinstance(value, _class_of("cupy", "ndarray")):
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)
    return _core.current_stream_of(type(value), gpu)


def _borrow(value: object, producer: int | None, stream: int | None, loans: list[object]) -> None:
    """There is no need of a loan if the producer's later work follows the kernel."""
    if producer is None or stream not in (None, producer):
        loans.append(value)


def _exported(value: Any, told: int | None, producer: int | None, *, is_writable: bool, may_copy: bool) -> _core.Array:
    try:
        return _core.Array.in_capsule(_capsule(value, told, copy=False), is_writable, producer)
    except BufferError as error:
        if may_copy:
            with contextlib.suppress(BufferError):
                return _core.Array.in_capsule(_capsule(value, told, copy=None), False, producer)
        raise TypeError(f"it cannot be shared through DLPack: {error}") from None


def _capsule(value: Any, stream: int | None, copy: bool | None) -> object:
    """A TypeError is the protocol's own way to tell a producer that predates a keyword."""
    for newer in {"max_version": (1, 0), "copy": copy}, {"max_version": (1, 0)}:
        with contextlib.suppress(TypeError):
            return value.__dlpack__(stream=stream, **newer)
    return value.__dlpack__(stream=stream)


def interface_array(value: Any, stream: int | None, loans: list[object]) -> _core.Array:
    interface = value.__cuda_array_interface__
    _borrow(value, interface.get("stream"), stream, loans)
    if interface.get("mask") is not None:
        raise TypeError("a kernel cannot take a masked array")
    dtype, extents = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, read_only = interface["data"]
    if interface.get("strides") is None:
        strides = list(itertools.accumulate(reversed(extents), int.__mul__, initial=1))[-2::-1]
    else:
        strides = _in_elements(interface["strides"], extents, dtype.itemsize)
    device = _core.gpu_of(address) if address else _core.ANY_DEVICE
    return _core.Array(
        address or 0, _core_dtype(dtype), extents, strides, device, not read_only, interface.get("stream")
    )
