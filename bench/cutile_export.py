"""Compiles every variant of cutile_kernels.py for an H100 with NVIDIA's cuTile, for cutile.py to time.

It needs `pip install "cuda-tile[tileiras]"`, and neither Hocket nor a GPU.
"""

import argparse
import importlib.metadata
import io
import time
from pathlib import Path

import cuda.tile as ct
from cuda.tile import compilation
from cutile_kernels import VARIANTS, Variant, functions


def array_of(rank: int) -> compilation.ArrayConstraint:
    """All that cuTile assumes when it is launched on the benchmark's tensors."""
    return compilation.ArrayConstraint(
        ct.bfloat16,
        rank,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=[None] * (rank - 1) + [1],
        stride_divisible_by=[8] * (rank - 1) + [1],
        shape_divisible_by=16,
        base_addr_divisible_by=16,
    )


def cubin_of(variant: Variant) -> bytes:
    kernel = ct.kernel(functions(ct)[variant.kernel], **dict(variant.hints))
    parameters = [*map(array_of, variant.ranks), *map(compilation.ConstantConstraint, variant.constants)]
    signature = compilation.KernelSignature(
        parameters, compilation.CallingConvention.cutile_python_v2(), symbol=variant.kernel
    )
    cubin = io.BytesIO()
    compilation.export_kernel(kernel, [signature], cubin, gpu_code="sm_90", output_format="cubin", debug_info="none")
    return cubin.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the cubins; those that it has are not compiled again")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("cuda-tile", "nvidia-cuda-tileiras"))
    (folder / "versions.txt").write_text(", ".join(versions))
    for variant in VARIANTS:
        if (path := folder / f"{variant}.cubin").exists():
            continue
        start = time.perf_counter()
        try:
            with ct.compiler_timeout(60):
                path.write_bytes(cubin_of(variant))
            print(f"{variant}: {time.perf_counter() - start:.1f} s", flush=True)
        except ct.TileError as error:
            print(f"{variant}: {error}", flush=True)


if __name__ == "__main__":
    main()
