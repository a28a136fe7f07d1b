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

_DLPACK_GPU_DEVICES = (2, 13)  # CUDA, and CUDA managed memory
_LEGACY_STREAM = 1  # DLPack's number for the default stream


def array_like(layout: np.ndarray[Any, Any], address: int, device: int) -> _core.Array:
    """The array that is laid out as a NumPy array is, but lies at this address."""
    strides = _in_elements(layout.strides, layout.shape, layout.itemsize)
    return _core.Array(address, _core_dtype(layout.dtype), layout.shape, strides, device, layout.flags.writeable)


def _core_dtype(dtype: np.dtype[Any]) -> _core.DType:
    found = find_dtype(dtype)
    if found is None or not dtype.isnative:
        raise TypeError(f"Hocket has no dtype for its elements ({dtype})")
    return found._core


def _in_elements(strides: Sequence[int], extents: Sequence[int], size: int) -> list[int]:
    if any(stride % size and extent > 1 for stride, extent in zip(strides, extents, strict=True)):
        raise TypeError(f"its strides of {tuple(strides)} bytes are not whole elements; pass a copy")
    return [stride // size for stride in strides]


def dlpack_array(value: Any, stream: int) -> _core.Array:
    # JAX's arrays are immutable, and their capsules do not say so.
    is_immutable = isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
    return _core.Array.in_capsule(_capsule(value, stream), writable=not is_immutable)


def _capsule(value: Any, stream: int) -> object:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    # Given the launch's stream, the producer makes it wait for the array's contents.
    consumer = (stream or _LEGACY_STREAM) if value.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES else None
    try:
        with contextlib.suppress(TypeError):  # the protocol's own way to tell a producer from before version 1
            return value.__dlpack__(stream=consumer, max_version=(1, 0))
        return value.__dlpack__(stream=consumer)
    except BufferError as error:
        raise TypeError(f"it cannot be shared through DLPack: {error}") from None


def interface_array(interface: dict[str, Any]) -> _core.Array:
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
