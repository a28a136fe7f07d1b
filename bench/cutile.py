"""Times Hocket beside NVIDIA's cuTile compiler on the same source. Needs an H100, PyTorch and cuda-bindings.

cuTile's side is compiled beforehand, on any machine, by cutile_export.py. Each compiler is represented by its fastest
variant that gives the right result. Hocket is given the same tiles, and no hints. PyTorch is timed too, for scale.
"""

import argparse
import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cutile_kernels
import timing
import torch
import torch.nn.functional as F
from cuda.bindings import driver
from cutile_kernels import Variant
from torch import Tensor

import hocket as ct

FINALISTS = 3
TOLERANCE = 1e-2

Grid = tuple[int, ...]
Call = Callable[..., object]


@dataclasses.dataclass(frozen=True)
class Case:
    """The last array is the output. `work` is in floating-point operations, or bytes."""

    name: str
    work: float
    shapes: list[tuple[int, ...]]
    variants: list[Variant]
    grids: Callable[..., list[Grid]]  # from a variant's constants
    pytorch: Callable[..., Tensor]


def product(kernel: str, m: int, n: int, k: int) -> Case:
    def grids(tm: int, tn: int, _: int) -> list[Grid]:
        sms = torch.cuda.get_device_properties().multi_processor_count
        return [(m // tm, n // tn)] if kernel == "product" else [(m // tm * n // tn,), (sms // 2,), (sms,), (2 * sms,)]

    shapes = [(m, k), (k, n), (m, n)]
    return Case(f"{kernel} {m}x{n}x{k}", 2 * m * n * k, shapes, cutile_kernels.products(kernel), grids, torch.mm)


def attention(heads: int, length: int, causal: bool) -> Case:
    def pytorch(*qkv: Tensor) -> Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*(x[None] for x in qkv), is_causal=causal)[0]

    return Case(
        f"{'causal ' * causal}attention {heads}x{length}x128",
        (2 if causal else 4) * heads * length**2 * 128,
        [(heads, length, 128)] * 4,
        cutile_kernels.attentions(128, causal),
        lambda tm, *_: [(length // tm, heads)],
        pytorch,
    )


def softmax(rows: int, columns: int) -> Case:
    variants, pytorch = cutile_kernels.softmaxes(columns), functools.partial(torch.softmax, dim=1)
    shapes = [(rows, columns)] * 2
    return Case(
        f"softmax {rows}x{columns}", 4 * rows * columns, shapes, variants, lambda n, *_: [(rows // n,)], pytorch
    )


def cases() -> Iterator[Case]:
    for kernel in "product", "banded_product":
        for shape in (4096, 4096, 4096), (8192, 8192, 1024), (8192, 8192, 4096):
            yield product(kernel, *shape)
    for causal in False, True:
        for heads, length in (128, 1024), (64, 4096):
            yield attention(heads, length, causal)
    yield softmax(32768, 1024)
    yield softmax(16384, 8192)


@functools.cache
def hocket_kernel(name: str) -> ct.kernel:
    return ct.kernel(cutile_kernels.functions(ct)[name])


def launch_hocket(variant: Variant, grid: Grid, *arrays: Tensor) -> None:
    ct.launch(torch.cuda.current_stream(), grid, hocket_kernel(variant.kernel), (*arrays, *variant.constants))


def checked(status: driver.CUresult, *results: object) -> object:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status.name)
    return results[0] if results else None


@functools.cache
def cutile_function(cubin: Path, name: str) -> object:
    library = checked(*driver.cuLibraryLoadFromFile(bytes(cubin), None, None, 0, None, None, 0))
    return checked(*driver.cuLibraryGetKernel(library, name.encode()))


def launch_cutile(folder: Path, variant: Variant, grid: Grid, *arrays: Tensor) -> None:
    """As cuTile's own launcher does: an array is its address, extents and strides, and the driver sizes the block."""
    words = [[(x.data_ptr(), ctypes.c_void_p), *((n, ctypes.c_int32) for n in (*x.shape, *x.stride()))] for x in arrays]
    parameters = tuple(zip(*(word for array in words for word in array), strict=True))
    function = cutile_function(folder / f"{variant}.cubin", variant.kernel)
    stream = torch.cuda.current_stream().cuda_stream
    checked(*driver.cuLaunchKernel(int(function), *(*grid, 1, 1)[:3], 1, 1, 1, 0, stream, parameters, 0))


def fastest(calls: dict[str, Call], sets: list[timing.Inputs], expected: Tensor) -> tuple[str, timing.Burst]:
    """Every call is checked and timed roughly, and the best few are raced."""
    rough = {}
    for name, call in calls.items():
        sets[0][-1].fill_(math.nan)
        try:
            call(*sets[0])
            if not (error := timing.relative_error(sets[0][-1], expected)) < TOLERANCE:
                raise ArithmeticError(f"its relative error is {error:.2e}")
        except (RuntimeError, ArithmeticError) as problem:
            print(f"  {name} is left out: {problem}")
        else:
            rough[name] = timing.queued_seconds(functools.partial(call, *sets[-1]))
    bursts = {name: timing.graph_burst(calls[name], sets) for name in sorted(rough, key=rough.get)[:FINALISTS]}
    seconds = timing.race(bursts, rounds=3)
    winner = min(seconds, key=seconds.get)
    return winner, bursts[winner]


def compare(case: Case, folder: Path) -> None:
    def candidates(launch: Call, variants: list[Variant]) -> dict[str, Call]:
        return {
            f"{v} on {grid}": functools.partial(launch, v, grid) for v in variants for grid in case.grids(*v.constants)
        }

    sets = timing.input_sets(lambda: tuple(torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in case.shapes))
    expected = case.pytorch(*sets[0][:-1]).float()
    plain = [variant for variant in case.variants if not variant.hints]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda v: ct.compile(hocket_kernel(v.kernel), (*sets[0], *v.constants)), plain))
    exported = [variant for variant in case.variants if (folder / f"{variant}.cubin").exists()]
    winners = {
        "Hocket": fastest(candidates(launch_hocket, plain), sets, expected),
        "cuTile": fastest(candidates(functools.partial(launch_cutile, folder), exported), sets, expected),
        "PyTorch": ("", timing.graph_burst(lambda *arrays: case.pytorch(*arrays[:-1]), sets)),
    }
    seconds = timing.race({who: burst for who, (_, burst) in winners.items()})
    print(f"{case.name}: {seconds['cuTile'] / seconds['Hocket']:.3f} of cuTile's best of {len(exported)}")
    for who, (name, _) in winners.items():
        print(f"  {who:8} {case.work / seconds[who] / 1e12:6.4g}  {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what cutile_export.py wrote")
    folder = parser.parse_args().folder
    print(f"{torch.cuda.get_device_name()}, {(folder / 'versions.txt').read_text()}; in TFLOP/s, or TB/s for softmax")
    torch.manual_seed(0)
    for case in cases():
        compare(case, folder)


if __name__ == "__main__":
    main()
