"""Products in float64, and narrow formats decoded by ml_dtypes. Nothing here comes from Hocket."""

import ml_dtypes
import numpy as np

bf16, e4m3, e5m2, e8m0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
NARROW = {"e2m1": ml_dtypes.float4_e2m1fn, "e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn}


def wide(x):
    return np.asarray(x).astype(np.float64)


def normal(*shape, dtype=bf16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.5, 2, shape).astype(np.float32)


def assert_close(got, expected, dtype=bf16, slack=0):
    """Within one rounding to `dtype`, and the error of a float32 sum, plus `slack`. Tensor cores round toward zero."""
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    typical = np.sqrt(np.mean(expected**2)) if expected.size else 0
    floor = 1e-13 if dtype == np.float64 else 1e-5 + slack
    np.testing.assert_allclose(wide(got), expected, float(ml_dtypes.finfo(dtype).eps) + floor, floor * typical)


def unpacked(packed, element):
    """Rows of bytes, low bits first, as rows of numbers."""
    if element not in NARROW:
        return wide(packed)
    bits = ml_dtypes.finfo(NARROW[element]).bits
    fields = np.unpackbits(packed, axis=1, bitorder="little").reshape(len(packed), -1, bits)
    return wide(np.packbits(fields, axis=2, bitorder="little")[..., 0].view(NARROW[element]))


def scaled(values, scales, block):
    return values * wide(scales).repeat(block[0], 0).repeat(block[1], 1)[: len(values), : values.shape[1]]


def swizzled(scales):
    """By the formula for an offset in cuBLAS's layout."""
    rows, blocks = np.indices(scales.shape)
    down, across = -(-len(scales) // 128), -(-scales.shape[1] // 4)
    flat = np.zeros(down * across * 512, np.uint8)
    offsets = (rows // 128 * across + blocks // 4) * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + blocks % 4
    flat[offsets] = scales.view(np.uint8)
    return flat.view(scales.dtype)
