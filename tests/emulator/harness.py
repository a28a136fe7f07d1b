"""Compiles CUDA C++ and runs it in the emulator, on NumPy arrays."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from hocket import _core
from hocket._runtime.compiler import prepare

Fault = _core.PtxFault
Kind = _core.PtxFaultKind


@functools.cache
def program(source, target="sm_90a"):
    return _core.PtxProgram(_core.compile_cuda(source, target, prepare()).ptx)


def forms_in(ptx):
    """Blackwell's own instructions, without their repeat counts, and with one spelling for what has two."""
    ptx = re.sub(r"\.x\d+|(?<=arrive::one)\.shared::cluster|(?<=tensor)\.\dd|\.L2::cache_hint", "", ptx)
    ptx = re.sub(r"scale_vec::[12]X", "block32", ptx).replace("scale_vec::4X", "block16")
    forms = set(re.findall(r"\btcgen05\.(?!fence)[\w.:]+|cp\.async\.bulk\S*cta_group\S*", ptx))
    for name, operands in re.findall(r"\b(mma\.sync\S*block_scale\S*)([^;]*);", ptx):
        selectors = re.findall(r"\{\d,\d\}", operands.replace(" ", ""))
        forms.add(" ".join(["mma.sync", *sorted(set(name.split(".")[2:])), *selectors]))
    return forms | {"mma.sync of fp8" for _ in re.findall(r"mma\.sync\S*e[45]m[32]\.f32\s", ptx)}


def aligned(values):
    """A contiguous copy, aligned as device allocations are."""
    values = np.asarray(values)
    room = np.empty(values.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def as_bytes(array):
    return array.reshape(-1).view(np.uint8)


def tensor_map(array, box, element=None):
    """A map of a strided array, with the 128-byte swizzle. `box` has its innermost side first."""
    element = array.itemsize - 1 if element is None else element
    return _core.encode_emulated_tensor_map(
        element, array.ctypes.data, array.shape[::-1], array.strides[-2::-1], box, 128
    )


def parameter(value):
    if isinstance(value, np.ndarray):
        return np.uint64(value.ctypes.data).tobytes()
    if isinstance(value, int | float):
        return (np.int32(value) if isinstance(value, int) else np.float32(value)).tobytes()
    return bytes(value)


@dataclass
class Launch:
    """Arrays among the arguments are legal memory, as are those in `memory`."""

    kernel: str = ""
    blocks: int = 1
    threads: int = 32
    shared: int = 0
    memory: tuple = ()
    roles: tuple = ()
    sms: int = 2
    seed: int = 0
    strict: bool = True

    def __call__(self, program, *arguments):
        arrays = [*(a for a in arguments if isinstance(a, np.ndarray) and a.flags.c_contiguous), *self.memory]
        return program.run(
            self.kernel,
            (self.blocks, 1, 1),
            (self.threads, 1, 1),
            self.shared,
            [parameter(argument) for argument in arguments],
            [(f"array {i}", as_bytes(array), array.flags.writeable) for i, array in enumerate(arrays)],
            self.roles,
            self.sms,
            self.seed,
            self.strict,
        )
