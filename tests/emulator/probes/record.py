"""Runs every probe on an H100 and writes FOLDER/h100.npz. Needs cuda-bindings, but no build of Hocket.

python tests/emulator/probes/record.py FOLDER
"""

import argparse
import ctypes
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from emulator.probes.cases import PROBES, SOURCE, Map


def compile_probes():
    _, program = nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"probes.cu", 0, [], [])
    options = [b"-arch=sm_90a", b"-std=c++17", b"--fmad=false"]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    product = "ProgramLog" if int(failed) else "CUBIN"
    data = b" " * getattr(nvrtc, f"nvrtcGet{product}Size")(program)[1]
    getattr(nvrtc, f"nvrtcGet{product}")(program, data)
    if int(failed):
        sys.exit(data.decode())
    return data


class Gpu:
    def __init__(self, cubin):
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, self.module = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", ctypes.byref(self.module), cubin)

    def call(self, name, *arguments):
        if error := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name}: CUresult {error}")

    def name(self):
        text = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", text, len(text), 0)
        return text.value.decode()

    def upload(self, array):
        pointer, size = ctypes.c_void_p(), ctypes.c_size_t(array.nbytes)
        self.call("cuMemAlloc_v2", ctypes.byref(pointer), size)
        self.call("cuMemcpyHtoD_v2", pointer, ctypes.c_void_p(array.ctypes.data), size)
        return pointer

    def download(self, pointer, like):
        array = np.empty_like(like)
        self.call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), pointer, ctypes.c_size_t(array.nbytes))
        return array

    def encode(self, tensor, pointer):
        room = ctypes.create_string_buffer(256)
        encoded = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
        long_axes, short_axes = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
        shape = (
            long_axes(*tensor.extents),
            long_axes(*tensor.strides),
            short_axes(*tensor.box),
            short_axes(1, 1, 1, 1, 1),
        )
        swizzle = tensor.width.bit_length() - 5
        self.call("cuTensorMapEncodeTiled", encoded, tensor.element, len(tensor.box), pointer, *shape, 0, swizzle, 0, 0)
        return encoded

    def run(self, probe):
        pointers = {id(array): self.upload(array) for array in probe.arrays()}

        def parameter(argument):
            if isinstance(argument, Map):
                return self.encode(argument, pointers[id(argument.array)])
            if isinstance(argument, np.ndarray):
                return pointers[id(argument)]
            return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.create_string_buffer(argument)

        parameters = [parameter(argument) for argument in probe.arguments]
        addresses = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        function = ctypes.c_void_p()
        self.call("cuModuleGetFunction", ctypes.byref(function), self.module, probe.kernel.encode())
        self.call(
            "cuLaunchKernel", function, probe.blocks, 1, 1, probe.threads, 1, 1, probe.shared, None, addresses, None
        )
        self.call("cuCtxSynchronize")
        return probe.changes([self.download(pointers[id(array)], array) for array in probe.arrays()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "h100.npz"
    gpu = Gpu(compile_probes())
    recording = {}
    for probe in PROBES:
        try:
            recording[probe.name] = gpu.run(probe)
        except RuntimeError as error:
            print(f"{probe.name}: {error}")
    np.savez_compressed(path, device=gpu.name(), **recording)
    print(f"{len(recording)} of {len(PROBES)} probes from an {gpu.name()} are in {path}")
    return len(recording) != len(PROBES)


if __name__ == "__main__":
    sys.exit(main())
