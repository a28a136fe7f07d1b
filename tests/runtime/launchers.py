"""Builds exported launchers, and calls them through ctypes as a C program would."""

import ctypes
import functools
import importlib.metadata
import os
import subprocess
import tempfile
from ctypes import c_int, c_int64, c_uint, c_void_p
from pathlib import Path

from hocket.compilation import CallingConvention, KernelSignature, export_kernel
from hocket.gpu import DeviceArray

V1 = CallingConvention.hocket_v1()
SUCCESS, ERROR_ARGUMENT, ERROR_CUBIN, ERROR_DRIVER = range(4)


class Status(ctypes.Structure):
    _fields_ = (("code", c_int), ("driver_error", c_int), ("message", ctypes.c_char_p))


def compile_c(output, *sources, language="c"):
    """A shared library, under strict warnings. The driver's symbols come from the process."""
    header = next(file for file in importlib.metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    flags = ["-std=c11" if language == "c" else "-std=c++11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    folders = ["-isystem", header.locate().parent, "-I", output.parent]
    inputs = [word for source in sources for word in ("-x", language, source)]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *folders, *inputs, "-o", output], check=True)
    return output


@functools.cache
def enter_context():
    """Gives the driver."""
    driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    context = c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    return driver


def c_array(array, *, offset=0, shape=None, strides=None):
    """The hocket_array of a DeviceArray, or of a view of it. The offset is in bytes."""
    inner = array._array
    shape, strides = inner.extents if shape is None else shape, inner.strides if strides is None else strides
    axes = c_int64 * len(shape)
    fields = [("data", c_void_p), *([("shape", axes), ("strides", axes)] if shape else [])]
    struct = type("Array", (ctypes.Structure,), {"_fields_": fields})
    return struct(inner.address + offset, *([axes(*shape), axes(*strides)] if shape else []))


class Launcher:
    """One symbol of the files of one export, loaded."""

    def __init__(self, cubin, symbol):
        enter_context()
        self.cubin = cubin.read_bytes()
        with tempfile.TemporaryDirectory() as folder:
            library = ctypes.CDLL(compile_c(Path(folder) / "launcher.so", cubin.with_suffix(".c")))
        self._load, self._launch, self._unload = (
            getattr(library, f"{symbol}_{each}") for each in ("load", "launch", "unload")
        )
        self._load.restype = self._launch.restype = Status
        self.kernel = c_void_p()
        status = self.load(self.cubin)
        assert status.code == SUCCESS, status.message

    @classmethod
    def of(cls, kernel, *args, target="sm_90a"):
        """For arguments like these."""
        return cls.all_of(kernel, KernelSignature.from_kernel_args(kernel, args, V1, symbol="it"), target=target)[0]

    @classmethod
    def all_of(cls, kernel, *signatures, target="sm_90a"):
        with tempfile.TemporaryDirectory() as folder:
            export_kernel(kernel, signatures, cubin := Path(folder) / "kernel.cubin", gpu_code=target)
            return [cls(cubin, signature.symbol) for signature in signatures]

    def load(self, cubin):
        return self._load(ctypes.byref(self.kernel), cubin, ctypes.c_size_t(len(cubin)))

    def unload(self):
        self._unload(self.kernel)
        self.kernel = c_void_p()

    def attempt(self, grid, *args, stream=0, flags=0):
        extents = map(c_int64, (*grid, 1, 1)[:3])
        values = (c_array(each) if isinstance(each, DeviceArray) else each for each in args)
        return self._launch(self.kernel, c_void_p(stream), *extents, c_uint(flags), *values)

    def launch(self, grid, *args, **options):
        status = self.attempt(grid, *args, **options)
        assert status.code == SUCCESS, status.message

    def refusal(self, grid, *args, **options):
        status = self.attempt(grid, *args, **options)
        assert status.code == ERROR_ARGUMENT, status.message
        return status.message.decode()
