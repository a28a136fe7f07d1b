"""At full size, every kind of product is proved, keeps its registers and its tensor cores, and can be written out."""

import numpy as np
import pytest

import hocket as ct
from hocket import ops

from ..through_explicit import kernel_in
from .product_reference import bf16, e4m3, e8m0

S = 8192


def blank(*shape, dtype=bf16):
    return np.empty(shape, dtype)


def fp8(scale_a, scale_b, **options):
    scales = (blank(*shape[::-1], dtype=np.float32).T for shape in (scale_a, scale_b))
    return ops.scaled_mm(blank(S, S, dtype=e4m3), blank(S, S, dtype=e4m3).T, *scales, out_dtype=bf16, **options)


CALLS = {
    "square": lambda: ops.matmul(blank(S, S), blank(S, S)),
    "skinny": lambda: ops.matmul(blank(16, S), blank(1024, S).T),
    "gelu": lambda: ops.linear(blank(S, S), blank(S, S), blank(S), activation="gelu_tanh"),
    "snake": lambda: ops.linear(blank(S, S), blank(S, S), blank(S), activation="snake", alpha=blank(S)),
    "swiglu": lambda: ops.swiglu(blank(S, S), blank(S, S), blank(S, S)),
    "fp8_fast": lambda: fp8((), (), use_fast_accum=True),
    "fp8_rows": lambda: fp8((S, 1), (1, S)),
    "fp8_blocks": lambda: fp8((S, 64), (64, 64)),
    "mxfp4_weights": lambda: ops.scaled_mm(
        blank(16, S), blank(S, S // 2, dtype=np.uint8).T, None, blank(S, S // 32, dtype=e8m0).T
    ),
    "row_groups": lambda: ops.grouped_mm(blank(S, 1024), blank(8, 4096, 1024).mT, blank(8, dtype=np.int32)),
    "depth_groups": lambda: ops.grouped_mm(blank(S, 4096).T, blank(S, 4096), blank(8, dtype=np.int32)),
}


@pytest.mark.as_written
@pytest.mark.parametrize("name", CALLS)
def test_schedule(name, monkeypatch):
    launches = {}
    monkeypatch.setattr(
        ct, "launch", lambda _, grid, kernel, args, **__: launches.update({kernel.__name__: (kernel, args)})
    )
    CALLS[name]()
    compiled = ct.compile(*launches["product"], target="sm_90a")
    report = compiled.report
    assert (report.verdict, report.spill_bytes, report.notes) == ("proved", 0, [])
    assert len(report.roles) == 2 and "wgmma" in compiled.ptx and "mma.sync" not in compiled.ptx
    assert kernel_in(compiled.explicit).__name__ == "product"
