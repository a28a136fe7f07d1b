"""Copies of the memory that a kernel writes, so that tuning leaves the caller's arrays as they were.

Whole spans of memory are copied, and not arrays. The copies then have the strides, the alignment and the overlaps of
the originals, and so run the same binary. A span that the kernel never reads is filled with NaN instead: a candidate
that skips some of its work cannot then pass on the strength of what was there before.
"""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from hocket import _core
from hocket._annotations import IndexedWithInt64
from hocket._dtypes import DType, dtype_from_core, uint8
from hocket._language.block import bid
from hocket._language.creation import full
from hocket._language.memory import load, store
from hocket._runtime.arguments import is_array
from hocket._runtime.kernel import dispatcher_of, kernel
from hocket.tune._results import WrongResult

_ALIGNMENT = 256
_CHUNK = 4096
_POISON = 0xFF
_TOLERANCES = {1: 2**-2, 2: 2**-5, 4: 2**-10, 8: 2**-26}  # by the bytes of a float


@kernel
def _fill(source: IndexedWithInt64[Any], target: IndexedWithInt64[Any]) -> None:
    tile = full(_CHUNK, _POISON, uint8) if source is None else load(source, bid(0), _CHUNK)
    store(target, bid(0), tile)


class _Span:
    """The copy of the bytes from `begin` to `end`."""

    def __init__(self, device: int, begin: int, end: int, is_read: bool) -> None:
        self.begin, self.end, self._device, self._is_read = begin, end, device, is_read
        size = end - begin + _ALIGNMENT
        self._memory = np.empty(size, np.uint8) if device == _core.HOST else _core.DeviceBuffer(device, size)
        base = self._memory.ctypes.data if isinstance(self._memory, np.ndarray) else self._memory.address
        self._skipped = (begin - base) % _ALIGNMENT
        self.address = base + self._skipped

    def reset(self, stream: object) -> None:
        size = self.end - self.begin
        if self._device != _core.HOST:
            source, target = (
                _core.Array(at, uint8._core, [size], [1], self._device) for at in (self.begin, self.address)
            )
            arguments = source if self._is_read else None, target
            dispatcher_of(_fill).launch(_fill, stream, (-(-size // _CHUNK),), arguments, False)
        elif self._is_read:
            ctypes.memmove(self.address, self.begin, size)
        else:
            ctypes.memset(self.address, _POISON, size)

    def contents(self) -> npt.NDArray[np.uint8]:
        if isinstance(self._memory, np.ndarray):
            return self._memory[self._skipped :].copy()
        host = np.empty(self.end - self.begin + _ALIGNMENT, np.uint8)
        self._memory.copy_to(host.ctypes.data)
        return host[self._skipped :]


class Scratch:
    """Its `arguments` are those given, but for the arrays that are written or that overlap one that is."""

    def __init__(
        self, kernel: kernel, traced: _core.Kernel, device: int, stream: object, arguments: Sequence[object]
    ) -> None:
        self._stream = stream
        self._originals = arguments  # `_arrays` point into them, and do not keep them alive
        self._arrays = dispatcher_of(kernel).arrays_of(kernel, stream, arguments)
        self._accesses = dispatcher_of(kernel).accesses_of(kernel, stream, arguments, traced)
        self._spans: dict[_Span, list[int]] = {}
        moved: list[_core.Array | None] = [None] * len(self._arrays)
        for begin, end, members in _overlapping(self._arrays):
            is_read, is_written = map(any, zip(*(self._accesses[i] for i in members), strict=True))
            if is_written:
                span = _Span(device, begin, end, is_read)
                self._spans[span] = members
                for i in members:
                    array = self._arrays[i]
                    address = span.address + array.address - begin
                    moved[i] = _core.Array(address, array.dtype, array.extents, array.strides, device)
        self.arguments = _replaced(tuple(arguments), iter(moved))

    def reset(self) -> None:
        for span in self._spans:
            span.reset(self._stream)

    def results(self) -> dict[int, npt.NDArray[Any]]:
        """Each array that is written, by its number among all the arrays."""
        results = {}
        for span, members in self._spans.items():
            contents = span.contents()
            for i, array in ((i, self._arrays[i]) for i in members if self._accesses[i][1]):
                name = dtype_from_core(array.dtype).name
                dtype = np.dtype(getattr(ml_dtypes, name, None) or getattr(np, name))
                strides = [stride * dtype.itemsize for stride in array.strides]
                results[i] = np.ndarray(array.extents, dtype, contents, array.address - span.begin, strides)
        return results


def _overlapping(arrays: Sequence[_core.Array]) -> list[tuple[int, int, list[int]]]:
    """The bounds and the members of each set of arrays that overlap."""
    sets: list[tuple[int, int, list[int]]] = []
    for (begin, end), i in sorted((array.bounds, i) for i, array in enumerate(arrays) if 0 not in array.extents):
        if sets and begin < sets[-1][1]:
            sets[-1] = sets[-1][0], max(end, sets[-1][1]), [*sets[-1][2], i]
        else:
            sets.append((begin, end, [i]))
    return sets


def _replaced(value: Any, arrays: Iterator[_core.Array | None]) -> Any:
    if is_array(value):
        return next(arrays) or value
    if isinstance(value, tuple | list):
        items = [_replaced(item, arrays) for item in value]
        return getattr(value, "_make", type(value))(items)
    if not dataclasses.is_dataclass(value) or isinstance(value, type | DType):
        return value
    copy = object.__new__(type(value))  # its __post_init__ may not know our arrays
    for field in dataclasses.fields(value):
        object.__setattr__(copy, field.name, _replaced(getattr(value, field.name), arrays))
    return copy


def require_close(
    results: Mapping[int, npt.NDArray[Any]], expected: Mapping[int, npt.NDArray[Any]], tolerance: float | None
) -> None:
    """An array whose shape or dtype depends on the configuration is a workspace, and is not compared."""
    for i, right in expected.items():
        if (result := results.get(i)) is None:
            raise WrongResult(f"it does not write array {i} of the arguments, and the first configuration does")
        if (result.shape, result.dtype) != (right.shape, right.dtype) or result.tobytes() == right.tobytes():
            continue
        wrong = result != right if right.dtype.kind in "biu" else _far(result, right, tolerance)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise WrongResult(
                f"{wrong.sum()} elements of array {i} of the arguments differ from the first configuration's; "
                f"at {at} it has {result[at]} and not {right[at]}"
            )


def _far(result: npt.NDArray[Any], right: npt.NDArray[Any], tolerance: float | None) -> npt.NDArray[np.bool_]:
    """A sum that nearly cancels is only as exact as its terms, so a typical element's size counts too."""
    tolerance = _TOLERANCES[right.itemsize] if tolerance is None else tolerance
    result, right = result.astype(np.float64), right.astype(np.float64)
    sizes = np.abs(right[np.isfinite(right) & (right != 0)])
    typical = np.median(sizes) if sizes.size else 0
    return np.asarray(~np.isclose(result, right, tolerance, tolerance * typical, equal_nan=True))
