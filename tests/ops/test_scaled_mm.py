"""Every scaled format against float64, from random bits; and the quantizers against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import hocket as ct
from hocket import ops
from hocket.ops._products import planning
from hocket.ops._products.places import Tiles

from .product_reference import (
    NARROW,
    assert_close,
    bf16,
    e4m3,
    e5m2,
    e8m0,
    normal,
    scaled,
    swizzled,
    uniform,
    unpacked,
    wide,
)

pytestmark = pytest.mark.usefixtures("launched")
quick = pytest.mark.backends("interpreter", "gpu")
CUT = 2**-9  # fp8 tensor cores keep 13 bits of the largest term of a sum
M, N, K = 130, 200, 320
BLOCKS = {"tensor": (999, 999), "row": (1, 999), "1x128": (1, 128), "128x128": (128, 128)}
MICRO = {
    "mxfp8": ("e4m3", e8m0, 32),
    "mxfp8_e5m2": ("e5m2", e8m0, 32),
    "mxfp6_e2m3": ("e2m3", e8m0, 32),
    "mxfp6_e3m2": ("e3m2", e8m0, 32),
    "mxfp4": ("e2m1", e8m0, 32),
    "nvfp4": ("e2m1", e4m3, 16),
}
DTYPES = {"e4m3": e4m3, "e5m2": e5m2, **NARROW}


def operand(kind, rows, seed):
    """The values, the scales, what `elements` should say, and the numbers that they stand for."""
    if kind == "bf16":
        return normal(rows, K), None, None, wide(normal(rows, K))
    if kind in BLOCKS:
        values, block = normal(rows, K, dtype=e4m3, seed=seed), BLOCKS[kind]
        scales = uniform(-(-rows // block[0]), -(-K // block[1]), seed=seed)
        return values, scales, None, scaled(wide(values), scales, block)
    element, scale_dtype, block = MICRO[kind]
    rng = np.random.default_rng(seed)
    scales = (2 ** rng.uniform(-3, 3, (rows, K // block))).astype(scale_dtype)
    if element in NARROW:
        values = rng.integers(0, 256, (rows, K * ml_dtypes.finfo(NARROW[element]).bits // 8), np.uint8)
    else:
        values = normal(rows, K, dtype=DTYPES[element], seed=seed)
    return values, scales, element if element in NARROW else None, scaled(unpacked(values, element), scales, (1, block))


def check_product(left, right, m=M, n=N, arrange=lambda scales, side: scales.T if side else scales, **options):
    (a, b), scales, elements, (x, y) = zip(operand(left, m, 1), operand(right, n, 2), strict=True)
    scales = (each if each is None else arrange(each, side) for side, each in enumerate(scales))
    out = ops.scaled_mm(a, b.T, *scales, out_dtype=np.float32, elements=elements, **options)
    assert_close(out, x @ y.T, np.float32, CUT * (left in BLOCKS))


@pytest.mark.parametrize(
    ("left", "right"), [("row", "row"), ("1x128", "128x128"), ("mxfp8", "mxfp6_e3m2"), ("bf16", "mxfp4")]
)
def test_each_way_to_scale(left, right):
    check_product(left, right, m=20 if left == "bf16" else M)


@quick
@pytest.mark.parametrize(
    ("left", "right"),
    [
        *((kind, kind) for kind in ("tensor", "1x128", *MICRO)),
        ("128x128", "1x128"),
        ("tensor", "row"),
        ("mxfp4", "mxfp8"),
        ("bf16", "nvfp4"),
        ("bf16", "row"),
    ],
)
def test_formats(left, right):
    check_product(left, right)


@pytest.mark.backends("emulator")
def test_tensor_cores_apply_the_scales_where_they_can(launched, monkeypatch, request):
    monkeypatch.setenv("HOCKET_TARGET", request.config.getoption("target") or "sm_100a")
    check_product("mxfp6_e2m3", "mxfp4")
    is_native = any("block_scale" in ct.compile(kernel, arguments).ptx for kernel, arguments in launched)
    assert is_native == ct.tune.limits().applies_scales


def test_a_tile_that_spans_several_blocks_of_scales(monkeypatch):
    monkeypatch.setattr(planning, "choose", lambda *_: planning.Plan(Tiles(64, 256, 128, parts=2)))
    check_product("1x128", "128x128", 70, 400)


@quick
def test_fast_sums_and_large_operands_that_are_decoded_once(launched):
    check_product("tensor", "tensor", use_fast_accum=True)
    launched.clear()
    check_product("mxfp4", "mxfp8", 600, 520)
    assert [kernel.__name__ for kernel, _ in launched] == ["copy", "copy", "product"]


@quick
@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4"])
def test_swizzled_scales(kind):
    check_product(kind, kind, arrange=lambda scales, _: swizzled(scales))
    scales = operand(kind, M, 0)[1]
    assert ops.swizzle_scales(scales).tobytes() == swizzled(scales).tobytes()


@quick
def test_bias_mixed_dtypes_and_a_result_of_8_bits():
    a, b, bias, half = normal(9, 32, dtype=e4m3), normal(32, 24, dtype=e5m2), normal(24), np.array(0.5, np.float32)
    expected = wide(a) @ wide(b) / 4 + wide(bias)
    assert_close(ops.scaled_mm(a, b, half, half, bias, half, bf16), expected)
    assert_close(ops.scaled_mm(a, b, half, half, bias, half), expected / 2, e4m3, 2**-9)


def test_a_long_sum_of_positive_fp8_is_promoted(monkeypatch):
    monkeypatch.setattr("hocket.ops._products.launches.sm_count", lambda _: 1)  # so that the depth is not split
    a, b, one = abs(normal(64, 16384)).astype(e4m3), abs(normal(8, 16384)).astype(e4m3), np.array(1, np.float32)
    np.testing.assert_allclose(ops.scaled_mm(a, b.T, one, one, out_dtype=np.float32), wide(a) @ wide(b).T, 2.5e-3)


def awkward():
    """Blocks of all sizes, zeros, and ties."""
    x = normal(M, K, dtype=np.float32) * 2.0 ** np.arange(-6, 7, dtype=np.float32).repeat(10)[:, None]
    x[0], x[1, :64] = 0, np.arange(-32, 32) / 8
    return x


@quick
@pytest.mark.parametrize("kind", MICRO)
def test_quantizing_to_small_blocks(kind):
    x, (element, scale_dtype, block) = awkward(), MICRO[kind]
    values, scales, *whole = ops.quantize(x, kind)
    assert whole == ([abs(x).max() / np.float32(6 * 448)] if kind == "nvfp4" else [])
    x = x / whole[0] if whole else x
    largest = np.float32(ml_dtypes.finfo(DTYPES[element]).max)
    least = abs(x).reshape(M, -1, block).max(2) / largest
    expected = 2 ** np.ceil(np.log2(np.maximum(wide(least), 2.0**-127))) if scale_dtype is e8m0 else least.astype(e4m3)
    assert scales.dtype == scale_dtype
    np.testing.assert_array_equal(wide(scales), wide(expected))
    divisor = scales.astype(np.float32).repeat(block, 1)
    ratios = np.divide(x, divisor, out=np.zeros_like(x), where=divisor != 0).clip(-largest, largest)
    np.testing.assert_array_equal(unpacked(values, element), wide(ratios.astype(DTYPES[element])))


@quick
@pytest.mark.parametrize("kind", BLOCKS)
def test_quantizing_to_fp8(kind):
    x, (height, width) = awkward(), BLOCKS[kind]
    values, scales = ops.quantize(x, f"fp8_{kind}")
    for i, j in np.ndindex(-(-M // height), -(-K // width)):
        part = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        assert scales[i, j] == abs(x[part]).max() / np.float32(448)
        np.testing.assert_array_equal(wide(values[part]), wide((x[part] / (scales[i, j] or 1)).astype(e4m3)))


A, ONE = normal(4, 256, dtype=e4m3), np.ones((), np.float32)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.scaled_mm(A, A, ONE, ONE), ValueError, "a has 256 elements along K, but b has 4"),
        (lambda: ops.scaled_mm(A, A.T, ONE, uniform(4, 2)), ValueError, r"scale_b of float32 must .* \(2, 4\) or"),
        (lambda: ops.scaled_mm(A, A.T, uniform(4, 4).astype(e8m0), ONE), ValueError, r"shape \(4, 8\)"),
        (lambda: ops.scaled_mm(A, A.T, 1.0, ONE), TypeError, "scale_a must be a PyTorch tensor"),
        (lambda: ops.scaled_mm(A, A.T.astype(bf16), uniform(4, 2), ONE), ValueError, "of one width"),
        (lambda: ops.scaled_mm(A, A.T, ONE, ONE, normal(5)), ValueError, "bias must have 4 elements"),
        (lambda: ops.scaled_mm(A, A.T, ONE, ONE, elements=("e2m3", None)), ValueError, "elements"),
        (lambda: ops.quantize(normal(4, 32), "int3"), ValueError, "format must be one of"),
        (lambda: ops.quantize(normal(4, 33), "mxfp4"), ValueError, "whole number of bytes"),
    ],
)
def test_what_is_refused_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
