"""A stand-in for the CUDA driver, which runs kernels in the emulator and is strict about the real one's rules.

`libcuda.so.1` here is a shim that forwards each call to the method of MockDriver with that name. Device memory is host
memory. Work is done at once, or recorded while its stream is captured.
"""

import ctypes
import functools
import inspect
import os
import re
import subprocess
import threading
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_float, c_int, c_uint, c_uint64
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hocket import _core

Word = c_uint64
Out = POINTER(Word)
OutInt = POINTER(c_int)

INVALID_VALUE, INVALID_DEVICE, INVALID_CONTEXT = 1, 101, 201
RELAXED = 2
FIRST_CONTEXT = 1000
SM_RESOURCE = 1
SM_GRANULE = 2


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", Word),
        ("attributes", POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


class Resource(ctypes.Structure):
    """The driver's own bytes hold where its SMs start, and whether a split made it."""

    _fields_ = (
        ("type", c_int),
        ("gpu", c_int),
        ("first", c_int),
        ("is_split", c_int),
        ("padding", c_int * 20),
        ("count", c_uint),
    )


@dataclass(frozen=True)
class Part:
    """A green context."""

    gpu: int
    sms: range

    def resource(self, is_split=False):
        return Resource(SM_RESOURCE, self.gpu, self.sms.start, is_split, count=len(self.sms))


@dataclass
class Function:
    gpu: int
    name: str
    ptx: str
    max_shared_bytes: int = 48 << 10

    @functools.cached_property
    def parameter_sizes(self):
        declarations = re.search(rf"\.entry {self.name}\((.*?)\)", self.ptx, re.DOTALL)[1]
        found = re.findall(r"\.[bfsu](\d+) [^,\[]*(?:\[(\d+)\])?", declarations)
        return [int(bits) // 8 * int(count or 1) for bits, count in found]


@dataclass
class Launch:
    function: Function
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    attributes: dict
    parameters: list


@dataclass
class Graph:
    stream: int
    launches: list = field(default_factory=list)
    destructors: list = field(default_factory=list)

    def destroy(self):
        for destructor in self.destructors:
            destructor()


def build_shim(folder):
    """Every argument of these functions is an integer or a pointer, so one signature forwards them all."""
    parameters = ", ".join(f"long a{i}" for i in range(12))
    arguments = ", ".join(f"a{i}" for i in range(12))
    lines = [
        f"int (*to_{name})({parameters}); int {name}({parameters}) {{ return to_{name}({arguments}); }}"
        for name in MockDriver.function_names()
    ]
    return build_library(folder / "libcuda.so.1", "\n".join(lines))


def build_library(path, source):
    command = [os.environ.get("CXX", "c++"), "-xc", "-", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


class MockDriver:
    def __init__(self, shim):
        self.version = 13000
        self.capabilities = [(9, 0), (9, 0)]
        self.sms = 3
        self.blocks_per_sm = 1
        self.max_shared_bytes = 227 << 10
        self.execute = True  # whether launches run, beside being noted
        self.failing = {}  # the error that a function returns, by name

        self.calls = Counter()
        self.launches = []
        self.waits = []  # (the stream that waits, the stream that it waits for)
        self.awaited = set()  # the streams that the host has waited for
        self.events_end = threading.Event()  # while it is clear, no event is reached
        self.events_end.set()
        self.memory = {}  # (bytes, GPU) by address
        self.parts = {}  # those that are alive, by handle
        self.confined = {}  # the handle of a part, by stream; that of stream 0 is current
        self.broken_rules = []

        self._objects = [None]  # a handle is an index
        self._capture = None
        self._thread = threading.local()
        self._texts = {}
        library = ctypes.CDLL(shim)
        self._callbacks = {name: self._callback(name) for name in self.function_names()}
        for name, callback in self._callbacks.items():
            Word.in_dll(library, f"to_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value

    @classmethod
    def function_names(cls):
        return [name for name in vars(cls) if re.match("cu[A-Z]", name)]

    def _callback(self, name):
        method = getattr(self, name)

        def call(*arguments):
            self.calls[name] += 1
            try:
                return self.failing.get(name) or method(*arguments) or 0
            except Exception:
                self.broken_rules.append(traceback.format_exc())
                return INVALID_VALUE

        types = [parameter.annotation for parameter in inspect.signature(method).parameters.values()]
        return ctypes.CFUNCTYPE(c_int, *types)(call)

    # What tests call.

    @property
    def contexts(self):
        """This thread's stack of them, as the ordinals of their GPUs."""
        return vars(self._thread).setdefault("contexts", [])

    def begin_capture(self, stream):
        self._capture = Graph(stream)

    def end_capture(self):
        graph, self._capture = self._capture, None
        return graph

    def replay(self, graph):
        for launch in graph.launches:
            self._run(launch)

    def allocate(self, size, gpu):
        storage = np.full(size + 256, 0xCD, np.uint8)
        aligned = storage[-storage.ctypes.data % 256 :][:size]
        self.memory[aligned.ctypes.data] = aligned, gpu
        return aligned

    # The rules.

    def _gpu(self):
        assert self.contexts, "this call needs a current context"
        return self.contexts[-1]

    def _is_captured(self, stream):
        return self._capture is not None and self._capture.stream == stream

    def _unsafe_in_capture(self, stream=None):
        assert not self._is_captured(stream), "this call would be replayed with the graph"
        assert self._capture is None or getattr(self._thread, "mode", 0) == RELAXED, "this call ruins the capture"

    def _handle(self, thing):
        self._objects.append(thing)
        return len(self._objects) - 1

    def _bytes_at(self, address, size):
        start = max(start for start in self.memory if start <= address)
        part = self.memory[start][0][address - start :][:size]
        assert part.size == size, "the range leaves its allocation"
        return part

    def _run(self, launch):
        function = launch.function
        buffers = [(hex(address), data, True) for address, (data, gpu) in self.memory.items() if gpu == function.gpu]
        geometry = launch.grid, launch.block, launch.shared_bytes
        resident = self.sms * self.blocks_per_sm
        program = _core.PtxProgram(function.ptx)
        program.run(function.name, *geometry, launch.parameters, buffers, [], resident, 0, strict=True)

    # The driver's functions, by the names of their symbols.

    def cuDriverGetVersion(self, version: OutInt):
        version[0] = self.version

    def cuInit(self, flags: c_uint):
        assert flags == 0

    def cuGetErrorName(self, error: c_int, text: POINTER(c_char_p)):
        text[0] = self._texts.setdefault(error, f"CUDA_ERROR_{error}".encode())

    def cuGetErrorString(self, error: c_int, text: POINTER(c_char_p)):
        text[0] = self._texts.setdefault("meaning", b"the mock refuses")

    def cuDeviceGetCount(self, count: OutInt):
        count[0] = len(self.capabilities)

    def cuDeviceGet(self, device: OutInt, ordinal: c_int):
        device[0] = ordinal
        return 0 if 0 <= ordinal < len(self.capabilities) else INVALID_DEVICE

    def cuDeviceGetName(self, name: Word, size: c_int, device: c_int):
        ctypes.memmove(name, b"Mock GPU\0", min(size, 9))

    def cuDeviceGetAttribute(self, value: OutInt, which: c_int, device: c_int):
        major, minor = self.capabilities[device]
        value[0] = {16: self.sms, 38: 1024, 75: major, 76: minor, 97: self.max_shared_bytes}[which]

    def cuDevicePrimaryCtxRetain(self, context: Out, device: c_int):
        context[0] = FIRST_CONTEXT + device

    def cuCtxGetCurrent(self, context: Out):
        context[0] = self.confined.get(0) or (FIRST_CONTEXT + self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self, device: OutInt):
        device[0] = self.contexts[-1] if self.contexts else -1
        return 0 if self.contexts else INVALID_CONTEXT

    def cuCtxPushCurrent_v2(self, context: Word):
        self.contexts.append(context - FIRST_CONTEXT)

    def cuCtxPopCurrent_v2(self, context: Out):
        context[0] = FIRST_CONTEXT + self.contexts.pop()

    def cuCtxSynchronize(self):
        self._gpu()
        assert self._capture is None, "this call ruins the capture, in any mode"

    def cuPointerGetAttribute(self, value: OutInt, which: c_int, address: Word):
        assert which == 9
        value[0] = self.memory[max(start for start in self.memory if start <= address)][1]

    def cuModuleLoadData(self, module: Out, image: Word):
        """The emulator needs the PTX, which lies beside the cubin in the disk cache."""
        self._unsafe_in_capture()
        for path in Path(os.environ["HOCKET_CACHE_DIR"]).glob("*.kernel"):
            _, ptx, cubin, _ = fields_of(path.read_bytes())
            if all(ctypes.string_at(image, size) == cubin[:size] for size in (64, len(cubin))):
                major, minor = self.capabilities[self._gpu()]
                built = divmod(int(re.search(r"\.target sm_(\d+)", ptx.decode())[1]), 10)
                is_ptx = not cubin.startswith(b"\x7fELF")
                assert built <= (major, minor) and (built[0] == major or is_ptx), "the cubin is for another GPU"
                module[0] = self._handle((self._gpu(), ptx.decode()))
                return
        raise AssertionError("the image is not a cubin")

    def cuModuleUnload(self, module: Word):
        assert self._objects[module][0] == self._gpu()
        self._objects[module] = None

    def cuModuleGetFunction(self, function: Out, module: Word, name: c_char_p):
        gpu, ptx = self._objects[module]
        assert f".entry {name.decode()}(" in ptx
        function[0] = self._handle(Function(gpu, name.decode(), ptx))

    def cuFuncSetAttribute(self, function: Word, which: c_int, value: c_int):
        assert which == 8 and value <= self.max_shared_bytes
        self._objects[function].max_shared_bytes = value

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks: OutInt, function: Word, threads: c_int, shared: Word):
        blocks[0] = self.blocks_per_sm if shared <= self._objects[function].max_shared_bytes else 0

    def cuOccupancyMaxActiveClusters(self, clusters: OutInt, function: Word, config: POINTER(Config)):
        clusters[0] = self.sms * self.blocks_per_sm // config[0].grid[0]

    def cuTensorMapEncodeTiled(
        self,
        out: Word,
        element: c_int,
        rank: c_uint,
        base: Word,
        extents: Out,
        strides: Out,
        box: POINTER(c_uint),
        steps: POINTER(c_uint),
        interleave: c_int,
        swizzle: c_int,
        promotion: c_int,
        fill: c_int,
    ):
        self._gpu()
        assert out % 64 == 0 and steps[:rank] == [1] * rank and interleave == fill == 0 and 0 <= promotion <= 3
        shape = extents[:rank], strides[: rank - 1], box[:rank]
        ctypes.memmove(out, _core.encode_emulated_tensor_map(element, base, *shape, (0, 32, 64, 128)[swizzle]), 128)

    def cuLaunchKernelEx(self, config: POINTER(Config), handle: Word, parameters: Out, extra: Word):
        config, function = config[0], self._objects[handle]
        assert function.gpu == self._gpu() and config.shared_bytes <= function.max_shared_bytes and not extra
        assert min(config.grid) > 0 and max(config.grid[1:]) <= 65535
        attributes = {config.attributes[i].id: config.attributes[i].value[0] for i in range(config.attribute_count)}
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(function.parameter_sizes)]
        geometry = tuple(config.grid), tuple(config.block), config.shared_bytes
        launch = Launch(function, *geometry, config.stream, attributes, values)
        self.launches.append(launch)
        if self._is_captured(config.stream):
            self._capture.launches.append(launch)
        elif self.execute:
            self._run(launch)

    def cuMemAlloc_v2(self, address: Out, size: Word):
        self._unsafe_in_capture()
        assert size > 0
        address[0] = self.allocate(size, self._gpu()).ctypes.data

    def cuMemFree_v2(self, address: Word):
        self._unsafe_in_capture()
        assert self.memory.pop(address)[1] == self._gpu()

    def cuMemPoolCreate(self, pool: Out, properties: OutInt):
        pinned, shared_as, on_device, gpu = properties[:4]
        assert (pinned, shared_as, on_device) == (1, 0, 1)
        pool[0] = self._handle(gpu)

    def cuMemPoolSetAttribute(self, pool: Word, which: c_int, value: Out):
        assert which == 4 or (which == 3 and value[0] & 0xFFFFFFFF == 0)

    def cuMemAllocFromPoolAsync(self, address: Out, size: Word, pool: Word, stream: Word):
        self._unsafe_in_capture(stream)
        address[0] = self.allocate(size, self._objects[pool]).ctypes.data

    def cuMemFreeAsync(self, address: Word, stream: Word):
        self._unsafe_in_capture(stream)
        del self.memory[address]

    def cuMemcpyHtoDAsync_v2(self, address: Word, host: Word, size: Word, stream: Word):
        self._unsafe_in_capture(stream)
        if size > 64 << 10:  # of pageable memory
            self.cuStreamSynchronize(stream)
        ctypes.memmove(self._bytes_at(address, size).ctypes.data, host, size)

    def cuMemcpyDtoH_v2(self, host: Word, address: Word, size: Word):
        ctypes.memmove(host, self._bytes_at(address, size).ctypes.data, size)

    def cuMemsetD8Async(self, address: Word, value: ctypes.c_ubyte, size: Word, stream: Word):
        self._bytes_at(address, size)[:] = value

    def cuStreamCreate(self, stream: Out, flags: c_uint):
        assert flags == 1, "a blocking stream would wait for the default one"
        stream[0] = 0x5000 + self._handle(None)

    def cuStreamSynchronize(self, stream: Word):
        self._unsafe_in_capture(stream)
        self.awaited.add(stream)

    def cuStreamWaitEvent(self, stream: Word, event: Word, flags: c_uint):
        leader = self._objects[event]["stream"]
        assert self._is_captured(stream) == self._is_captured(leader), "a graph is ordered with a stream outside it"
        self.waits.append((stream, leader))

    def cuStreamGetCaptureInfo_v3(self, stream: Word, status: OutInt, number: Word, graph: Out):
        self._gpu()
        status[0] = self._is_captured(stream)
        graph[0] = self._handle(self._capture) if status[0] else 0

    def cuThreadExchangeStreamCaptureMode(self, mode: OutInt):
        mode[0], self._thread.mode = getattr(self._thread, "mode", 0), mode[0]

    def cuUserObjectCreate(self, out: Out, payload: Word, destroy: Word, count: c_uint, flags: c_uint):
        assert count == flags == 1
        out[0] = self._handle(lambda: ctypes.CFUNCTYPE(None, Word)(destroy)(payload))

    def cuGraphRetainUserObject(self, graph: Word, user_object: Word, count: c_uint, flags: c_uint):
        assert count == flags == 1
        self._objects[graph].destructors.append(self._objects[user_object])

    def cuStreamGetCtx_v2(self, stream: Word, context: Out, part: Out):
        context[0], part[0] = FIRST_CONTEXT + self._gpu(), self.confined.get(stream, 0)

    def cuDeviceGetDevResource(self, device: c_int, resource: POINTER(Resource), kind: c_int):
        assert kind == SM_RESOURCE
        resource[0] = Part(device, range(self.sms)).resource()

    def cuDevSmResourceSplitByCount(
        self,
        cut: POINTER(Resource),
        groups: POINTER(c_uint),
        whole: POINTER(Resource),
        rest: POINTER(Resource),
        flags: c_uint,
        least: c_uint,
    ):
        whole, count = whole[0], least + -least % SM_GRANULE
        assert groups[0] == 1 and flags == 0 and least <= whole.count and not whole.is_split
        sms = range(whole.first, whole.first + whole.count)
        groups[0] = count <= whole.count
        cut[0], rest[0] = (Part(whole.gpu, some).resource(is_split=True) for some in (sms[:count], sms[count:]))

    def cuDevResourceGenerateDesc(self, description: Out, resource: POINTER(Resource), count: c_uint):
        resource = resource[0]
        assert count == 1 and resource.count > 0
        description[0] = self._handle(Part(resource.gpu, range(resource.first, resource.first + resource.count)))

    def cuGreenCtxCreate(self, part: Out, description: Word, device: c_int, flags: c_uint):
        self._unsafe_in_capture()
        assert flags == 1 and self._objects[description].gpu == device
        part[0] = description
        self.parts[description] = self._objects[description]

    def cuGreenCtxDestroy(self, part: Word):
        del self.parts[part]

    def cuGreenCtxGetDevResource(self, part: Word, resource: POINTER(Resource), kind: c_int):
        assert kind == SM_RESOURCE
        resource[0] = self.parts[part].resource()

    def cuGreenCtxStreamCreate(self, stream: Out, part: Word, flags: c_uint, priority: c_int):
        self.cuStreamCreate(stream, flags)
        self.confined[stream[0]] = part

    def cuEventCreate(self, event: Out, flags: c_uint):
        self._gpu()
        event[0] = self._handle({"timed": flags == 0})

    def cuEventDestroy_v2(self, event: Word):
        self._objects[event] = None

    def cuEventRecord(self, event: Word, stream: Word):
        self._objects[event].update(stream=stream, launches=len(self.launches))

    def cuEventSynchronize(self, event: Word):
        self._unsafe_in_capture()
        self.events_end.wait()

    def cuEventElapsedTime_v2(self, milliseconds: POINTER(c_float), start: Word, end: Word):
        """Each block takes a microsecond."""
        start, end = self._objects[start], self._objects[end]
        assert start["timed"] and end["timed"]
        milliseconds[0] = sum(np.prod(each.grid) for each in self.launches[start["launches"] : end["launches"]]) / 1e3


def fields_of(record):
    """The strings in an entry of the disk cache."""
    fields, rest = [], record[:-8]
    while rest:
        size = int.from_bytes(rest[:8], "little")
        fields.append(rest[8 : 8 + size])
        rest = rest[8 + size :]
    return fields
