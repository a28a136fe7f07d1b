"""The probes: launches of probes.cu whose results an H100 and the emulator must agree on, bit for bit.

Inputs are seeded by the probe's name. Those of sums are small integers, so that no order of summation matters.
"""

import itertools
import zlib
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from ..inline_ptx import wgmma

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "s32": np.int32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}
# CUtensorMapDataType and size.
ELEMENTS = {
    "u8": (0, 1),
    "u16": (1, 2),
    "u32": (2, 4),
    "u64": (4, 8),
    "s32": (3, 4),
    "f16": (6, 2),
    "f32": (7, 4),
    "bf16": (9, 2),
}
LOAD, STORE, ADD = range(3)
WIDTHS = (128, 64, 32, 16)  # of a swizzle; 16 is none


@dataclass
class Map:
    """A tensor map over an array, as an argument."""

    array: np.ndarray
    element: int
    extents: tuple
    strides: list
    box: tuple
    width: int


@dataclass
class Probe:
    """`arguments` are arrays, maps, ints and bytes. `definition` is C++ that the kernel needs besides probes.cu."""

    name: str
    kernel: str
    arguments: list
    shared: int = 0
    threads: int = 32
    blocks: int = 1
    definition: str = ""

    def arrays(self):
        held = (argument.array if isinstance(argument, Map) else argument for argument in self.arguments)
        return [array for array in held if isinstance(array, np.ndarray)]

    def changes(self, results):
        """The bits that a run flipped in all the arrays. Mostly zeros, so a recording is small."""
        pairs = zip(self.arrays(), results, strict=True)
        return np.concatenate(
            [np.frombuffer(a.tobytes(), np.uint8) ^ np.frombuffer(b.tobytes(), np.uint8) for a, b in pairs]
        )


def values(seed, size, kind="bytes"):
    """`size` bytes: random ones, or numbers of a type. RandomState's streams never change."""
    random = np.random.RandomState(zlib.crc32(seed.encode()))
    if kind not in TYPES or kind in ("s8", "u8"):
        return random.randint(0, 256, size).astype(np.uint8)
    count = size // np.dtype(TYPES[kind]).itemsize
    return random.randint(-3, 4, count).astype(np.float32).astype(TYPES[kind]).view(np.uint8)


def on_image(name, kernel, arguments, size, kind="bytes", **launch):
    """A probe whose last arguments are an image of shared memory for each block, and its size."""
    image = values(name + " image", size * launch.get("blocks", 1), kind)
    return Probe(name, kernel, [*arguments, image, size], size + 8, **launch)


# ---- Copies


def tensor_copy(label, operation, element, extents, strides, box, start, width=16, offset=0):
    """`strides` are in elements."""
    name = f"{('load', 'store', 'add')[operation]} {element} {label}"
    code, size = ELEMENTS[element]
    tensor = Map(values(name, 16384, element), code, extents, [stride * size for stride in strides], box, width)
    coordinates = np.array([*start, 0, 0, 0, 0][:5], np.int32).tobytes()
    arguments = [tensor, operation, len(box), coordinates, offset, int(np.prod(box)) * size]
    return on_image(name, "tensor_copy", arguments, 4096, element)


def tensor_copies():
    for operation in (LOAD, STORE):
        for element, width in itertools.product(("u8", "u16", "u32", "u64"), WIDTHS):
            unit = 16 // ELEMENTS[element][1]
            side = width // 16 * unit
            # The box hangs over both far edges, and the rows end one element into a unit of 16 bytes.
            yield tensor_copy(
                f"edge, width {width}", operation, element, (side + 1, 13), [12 * unit], (side, 12), (unit, 3), width
            )
        shapes = {
            "rank 1": ((1001,), [], (256,), (896,)),
            "rank 2, wide rows": ((100, 9), [104], (88, 4), (8, 2)),
            "rank 3, panels": ((32, 10, 3), [96, 32], (32, 8, 3), (0, 4, 0), 64),
            "rank 4, permuted": ((16, 6, 5, 4), [320, 16, 80], (16, 4, 2, 2), (0, 3, 2, 1), 32),
            "rank 5": ((64, 3, 5, 2, 3), [64, 192, 960, 1920], (64, 1, 4, 1, 3), (0, 2, 2, 1, 1), 128),
            "tile at 384": ((64, 9), [64], (64, 8), (0, 0), 128, 384),
            "rows narrower than the swizzle": ((64, 9), [64], (16, 8), (16, 0), 128),
            "box larger than the tensor": ((16, 3), [24], (64, 8), (0, 0), 128),
            "wholly outside": ((64, 9), [64], (64, 4), (64, 16), 128),
            "clipped by two extra axes": (
                (64, 2**30, 21, 2**30 + 1),
                [64, 64, 2**33 - 64],
                (64, 8, 1, 1),
                (0, 2**30 - 5, 9, 2**30),
                128,
            ),
        }
        yield from (tensor_copy(label, operation, "u16", *shape) for label, shape in shapes.items())
    yield tensor_copy("negative start", LOAD, "u16", (64, 20), [64], (64, 8), (-8, -3), 128)
    yield tensor_copy("stride 0", LOAD, "u16", (64, 20, 3), [0, 64], (64, 4, 2), (0, 8, 1), 128)
    for element, width in itertools.product(("f32", "f16", "bf16", "s32"), (128, 16)):
        side = 128 // ELEMENTS[element][1]
        yield tensor_copy(f"width {width}", ADD, element, (side + 5, 10), [2 * side], (side, 8), (side // 2, 4), width)


def other_copies():
    for width in WIDTHS:
        name = f"multicast, width {width}"
        tensor = Map(values(name, 4096), 0, (200, 14), [208], (width, 8), width)
        yield on_image(name, "multicast", [tensor, 8 * width], 2048, blocks=2)
    yield on_image("bulk copies", "bulk_copy", [values("bulk", 1024, "f32")], 1024, "f32")
    for size, by_barrier in itertools.product((4, 8, 16), (0, 1)):
        name = f"cp.async of {size}, {'mbarrier' if by_barrier else 'group'}"
        definition = kernel(
            f"async_copy_{size}",
            "const u8* memory, int by_barrier, u32* image, int bytes",
            f"async_copy<{size}>(memory, by_barrier, image, bytes);",
        )
        yield on_image(
            name, f"async_copy_{size}", [values(name, 1024), by_barrier], 1024, threads=64, definition=definition
        )


def kernel(name, parameters, body):
    return f'extern "C" __global__ void __launch_bounds__(128, 1) {name}({parameters}) {{ {body} }}\n'


def matrix_moves():
    for opcode, count, trans in itertools.product(("ldmatrix", "stmatrix"), (1, 2, 4), ("", ".trans")):
        name = f"{opcode}.x{count}{trans}"
        registers = "{" + ", ".join(f"%{i}" for i in range(count)) + "}"
        operands = f"{registers}, [%4]" if opcode == "ldmatrix" else f"[%4], {registers}"
        move = (
            f'[](u32* r, u32 at) {{ asm volatile("{opcode}.sync.aligned.m8n8.x{count}{trans}.shared.b16 {operands};"'
            ' : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]) : "r"(at) : "memory"); }'
        )
        symbol = name.replace(".", "_")
        definition = kernel(symbol, "u32* r, u32* image, int bytes", f"move_matrices(r, image, bytes, {move});")
        yield on_image(name, symbol, [values(name, 512)], 1024, definition=definition)


# ---- Products


def descriptors(start, rows, width, mn_major):
    """For two steps of an operand that lies in panels `width` bytes wide. Together they are 64 bytes deep."""
    panel = (32 if mn_major else rows) * width
    leading, stride = (8 * width, panel) if mn_major and width == 16 else (panel, 8 * width)
    step = 16 * width if mn_major else 32 // width * panel + 32 % width
    common = leading >> 4 << 16 | stride >> 4 << 32 | {128: 1, 64: 2, 32: 3, 16: 0}[width] << 62
    return [common | start >> 4, common | start + step >> 4]


def warp_group_product(types, n, width, in_registers=False, majors=(0, 0)):
    symbol = f"wgmma_{'_'.join(types)}_n{n}_{'r' if in_registers else 'km'[majors[0]]}{'km'[majors[1]]}"
    name = f"{symbol}, width {width}"
    instruction = wgmma(n, types, in_registers=in_registers, accumulates="keep", constraint="+r", transposes=majors)
    a = "u32* a, u64" if in_registers else "u32*, u64 a"
    multiply = f"[](u32* d, {a}, u64 b, bool keep) {{ {instruction} }}"
    definition = kernel(
        symbol,
        "Descriptors at, int keep, const u32* fragments, u32* sums, const u32* image, int bytes",
        f"warp_group_product<{n}>(at, keep, fragments, sums, image, bytes, {multiply});",
    )
    at = np.array(descriptors(0, 64, width, majors[0]) + descriptors(8192, n, width, majors[1]), np.uint64)
    sums = values(name + " sums", 256 * n, "s32" if types[0] in ("s8", "u8") else "f32")
    arguments = [at.tobytes(), int(width != 64), values(name, 4096, types[0]), sums]
    probe = on_image(name, symbol, arguments, 40960, types[1], threads=128, definition=definition)
    probe.arrays()[-1][:8192] = values(name + " a", 8192, types[0])
    return probe


def warp_group_products():
    bf16 = ("bf16", "bf16")
    for width in WIDTHS:
        yield from (warp_group_product(bf16, 24, width, False, majors) for majors in itertools.product((0, 1), (0, 1)))
        yield warp_group_product(("f16", "f16"), 96, width, True, (0, 1))
        yield warp_group_product(("f16", "f16"), 8, width, True)
        yield from (warp_group_product((name, name), 16, width) for name in ("f16", "tf32", "s8", "e4m3"))
    yield from (warp_group_product(bf16, n, 128, False, (0, major)) for n, major in ((128, 0), (176, 0), (256, 1)))
    for types in [bf16, ("tf32", "tf32"), ("s8", "u8"), ("u8", "s8"), ("u8", "u8"), ("e4m3", "e5m2"), ("e5m2", "e5m2")]:
        yield from (warp_group_product(types, 8, 128, in_registers) for in_registers in (False, True))


def warp_products():
    forms = [(16, "f16", "f16"), (16, "bf16", "bf16"), (8, "f16", "f16"), (8, "tf32", "tf32"), (4, "tf32", "tf32")]
    forms += [(32, "s8", "s8"), (32, "u8", "u8"), (32, "s8", "u8"), (16, "s8", "s8"), (32, "e4m3", "e5m2")]
    for depth, a, b in forms:
        name, total = f"mma_k{depth}_{a}_{b}", "s32" if a in ("s8", "u8") else "f32"
        is_deep = depth * np.dtype(TYPES[a]).itemsize == 32
        operands = "{%4, %5, %6, %7}, {%8, %9}" if is_deep else "{%4, %5}, {%8}"
        body = (
            "uint4 x = a[threadIdx.x], z = d[threadIdx.x]; uint2 y = b[threadIdx.x];"
            f'asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.{total}.{a}.{b}.{total}'
            f' {{%0, %1, %2, %3}}, {operands}, {{%0, %1, %2, %3}};"'
            ' : "+r"(z.x), "+r"(z.y), "+r"(z.z), "+r"(z.w)'
            ' : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.x), "r"(y.y)); d[threadIdx.x] = z;'
        )
        arguments = [values(name + " a", 512, a), values(name + " b", 256, b), values(name, 512, total)]
        yield Probe(name, name, arguments, definition=kernel(name, "const uint4* a, const uint2* b, uint4* d", body))


def conversions():
    edges = [0, 1e-45, 6e-8, 1e-3, 0.5, 1 + 2**-11, 1 + 2**-8, 1.0625, 1.5, 2.5, 464, 465, 61440, 65519, 65520]
    edges += [2**31, 2**32, 2**63, 2**64, 3e38, np.inf]
    inputs = np.array([np.nan, *edges, *(-np.array(edges))], np.float32)
    yield Probe("conversions", "conversions", [inputs, np.zeros((len(inputs), 16), np.uint64)], threads=len(inputs))


PROBES = [*tensor_copies(), *other_copies(), *matrix_moves(), *warp_group_products(), *warp_products(), *conversions()]
SOURCE = Path(__file__).with_name("probes.cu").read_text() + "".join(dict.fromkeys(p.definition for p in PROBES))
