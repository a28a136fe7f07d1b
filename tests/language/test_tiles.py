"""Making, rearranging, reducing and multiplying tiles, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import hocket as ct


def check(launch, cases, *arrays, dtype=np.float64):
    """Each case is a function of the arrays, loaded whole, and its expected result. One kernel computes them all."""
    functions = [function for function, _ in cases.values()]
    expected = [np.asarray(result) for _, result in cases.values()]
    shapes = [array.shape for array in arrays]

    @ct.kernel
    def kernel(inputs, out):
        tiles = tuple(ct.load(A, (0,) * A.ndim, shape) for A, shape in ct.static_iter(zip(inputs, shapes, strict=True)))
        for row, function in ct.static_iter(enumerate(functions)):
            result = function(*tiles)
            ct.static_assert(result.shape == expected[row].shape, f"case {row} has shape {result.shape}")
            ct.store(out, (row, 0), result.reshape((1, -1)).astype(out.dtype))

    out = np.zeros((len(cases), max(result.size for result in expected)), dtype)
    launch((1,), kernel, arrays, out)
    for name, row, result in zip(cases, out, expected, strict=True):
        np.testing.assert_array_equal(row[: result.size], result.ravel().astype(dtype), name)


def small_integers(shape, dtype, seed=0, bound=4):
    low = 0 if np.dtype(dtype).kind == "u" else -bound
    return np.random.default_rng(seed).integers(low, bound + 1, shape).astype(dtype)


def test_making_tiles(launch):
    cases = {
        "zeros": (lambda s: ct.zeros((2, 4), ct.float16), np.zeros((2, 4))),
        "ones": (lambda s: ct.ones(8, np.int8), np.ones(8)),
        "full": (lambda s: ct.full((2, 3), s, ct.float32), np.full((2, 3), 5)),
        "full of a float": (lambda s: ct.full((), -2.5, ct.int32), -2),
        "full fp8": (lambda s: ct.full(4, 1000, ct.float8_e4m3fn), [448] * 4),
        "arange": (lambda s: ct.arange(16, dtype=ct.int64), np.arange(16)),
        "arange from": (lambda s: ct.arange(6, dtype=ct.float32, start=s, step=-0.5), 5 - np.arange(6) / 2),
        "astile": (lambda s: ct.astile(((1, 2.5), (-3, 4)), dtype=ct.bfloat16), [[1, 2.5], [-3, 4]]),
        "astile at run time": (lambda s: ct.astile((s, 7, s * 2), dtype=ct.int16), [5, 7, 10]),
        "astile of bools": (lambda s: ct.astile((True, False), dtype=ct.bool_), [1, 0]),
        "dtype call": (lambda s: ct.int8(300) + ct.int8(s), 49),
    }
    check(launch, cases, np.array(5, np.int32))


def test_rearranging(launch):
    x = np.arange(2 * 4 * 8, dtype=np.int32).reshape(2, 4, 8)
    inserted = x.copy()
    inserted[:, 2:, :4] = -1
    cases = {
        "reshape": (lambda t, i: ct.reshape(t, (-1, 16)), x.reshape(-1, 16)),
        "permute": (lambda t, i: t.permute((2, 0, -2)), x.transpose(2, 0, 1)),
        "transpose": (lambda t, i: t.reshape((8, 8)).transpose(), x.reshape(8, 8).T),
        "transpose two axes": (lambda t, i: ct.transpose(t, 0, -1), x.swapaxes(0, 2)),
        "expand_dims": (lambda t, i: ct.expand_dims(t, -2), np.expand_dims(x, -2)),
        "subscript": (lambda t, i: t[None, ..., None, :], x[None, ..., None, :]),
        "broadcast_to": (
            lambda t, i: ct.broadcast_to(t[:, None], (2, 2, 3, 4, 8)),
            np.tile(x[:, None], (2, 1, 3, 1, 1)),
        ),
        "cat": (lambda t, i: ct.cat((t, -t), 1), np.concatenate([x, -x], 1)),
        "cat last": (lambda t, i: ct.cat((t, -t), -1), np.concatenate([x, -x], -1)),
        "extract": (lambda t, i: t.extract((1, 0, 3), (1, 4, 2)), x[1:, :, 6:]),
        "extract at run time": (lambda t, i: ct.extract(t, (0, i, i), (2, 2, 4)), x[:, 2:, 4:]),
        "extract a scalar": (lambda t, i: t.extract((i, 3, 5), ()), x[1, 3, 5]),
        "item": (lambda t, i: t.extract((0, 2, 1), (1, 1, 1)).item(), x[0, 2, 1]),
        "insert": (lambda t, i: t.insert((0, i, 0), ct.full((2, 2, 4), -1, t.dtype)), inserted),
    }
    check(launch, cases, x, np.array(1, np.int32))


def test_packing_bytes(launch):
    data = np.random.default_rng(1).integers(0, 120, 64, np.uint8)
    nibbles = np.arange(16, dtype=np.uint8)
    packed = nibbles[::2] | nibbles[1::2] << 4
    fp4 = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)

    def unpacking(dtype):
        return lambda b, p, f: ct.unpack_from_bytes(b, dtype), data.view(dtype)

    def packing(dtype):
        return lambda b, p, f: ct.pack_to_bytes(f.astype(dtype).reshape((4, 4))), fp4.astype(dtype).view(np.uint8)

    dtypes = [np.int8, np.float16, np.int32, np.float64]
    cases = {f"unpack {dtype}": unpacking(dtype) for dtype in dtypes} | {
        f"pack {dtype}": packing(dtype) for dtype in dtypes
    }
    cases["unpack fp4"] = (lambda b, p, f: ct.unpack_from_bytes(p, ct.float4_e2m1fn), fp4)
    cases["pack fp4"] = (lambda b, p, f: ct.pack_to_bytes(f.astype(ct.float4_e2m1fn)), packed)
    check(launch, cases, data, packed, fp4)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.int32, np.uint64, np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
)
def test_reductions_and_scans(launch, dtype):
    given = small_integers((2, 4, 12), dtype, bound=2)
    x = given.astype(float)
    cases = {
        "sum": (ct.sum, x.sum()),
        "sum of an axis": (lambda t: ct.sum(t, 1), x.sum(1)),
        "sum of two": (lambda t: ct.sum(t, (0, -1), keepdims=True), x.sum((0, -1), keepdims=True)),
        "sum of bools": (lambda t: ct.sum(t > 0, 2), (x > 0).sum(2)),
        "prod": (lambda t: ct.prod(t, axis=1), x.prod(1)),
        "max": (lambda t: ct.max(t, -1, keepdims=True), x.max(-1, keepdims=True)),
        "min": (lambda t: ct.min(t, 0), x.min(0)),
        "argmax": (lambda t: ct.argmax(t, 2), x.argmax(2)),
        "argmin": (lambda t: ct.argmin(t, 1, keepdims=True), x.argmin(1, keepdims=True)),
        "flat argmax": (ct.argmax, x.argmax()),
        "cumsum": (lambda t: ct.cumsum(t, 2), x.cumsum(2)),
        "reversed cumsum": (lambda t: ct.cumsum(t, reverse=True), x[::-1].cumsum(0)[::-1]),
        "cumprod": (lambda t: ct.cumprod(t, 1), x.cumprod(1)),
    }
    check(launch, cases, given)


def test_reductions_of_nan(launch):
    nan, inf = np.nan, np.inf
    x = np.array([[1, nan, 3, 3], [nan, nan, nan, nan], [nan, -inf, nan, -inf], [2, 0, 0, 2]], np.float32)
    cases = {
        "max": (lambda t: ct.max(t, 1), [3, nan, -inf, 2]),
        "min": (lambda t: ct.min(t, 1, propagate_nan=True), [nan, nan, nan, 0]),
        "argmax": (lambda t: ct.argmax(t, 1), [2, 0, 1, 0]),
        "argmin": (lambda t: ct.argmin(t, 1), [0, 0, 1, 1]),
        "argmax of NaN": (lambda t: ct.argmax(t, 1, propagate_nan=True), x.argmax(1)),
        "argmin of NaN": (lambda t: ct.argmin(t, 1, propagate_nan=True), x.argmin(1)),
    }
    check(launch, cases, x)


def test_reduce_and_scan_with_a_function(launch):
    a, b = small_integers((2, 4, 16), np.int32, bound=2)

    def compose(a1, b1, a2, b2):
        return a1 * a2, a2 * b1 + b2

    def recurrence(a, b):
        states = [np.zeros(4)]
        for step in range(16):
            states.append(a[:, step] * states[-1] + b[:, step])
        return np.stack(states[1:], 1)

    def modular(s, t):
        modulus = ct.max(abs(t)) + 3
        return ct.reduce(s, 1, lambda p, q: (p + q) % modulus, 0)

    def both(s, t):
        low, total = ct.reduce((s, t), 1, lambda p, q, r, u: (min(p, r), q + u + 0), (99, 0), keepdims=True)
        return low * 100 + total

    cases = {
        "xor": (lambda s, t: ct.reduce(s, 0, lambda p, q: p ^ q, 0), np.bitwise_xor.reduce(a, 0)),
        "capture": (modular, a.sum(1) % (abs(b).max() + 3)),
        "pair": (both, a.min(1, keepdims=True) * 100 + b.sum(1, keepdims=True)),
        "scan": (lambda s, t: ct.scan((s, t), 1, compose, (1, 0))[1], recurrence(a, b)),
        "reversed scan": (
            lambda s, t: ct.scan((s, t), -1, compose, (1, 0), reverse=True)[1],
            recurrence(a[:, ::-1], b[:, ::-1])[:, ::-1],
        ),
    }
    check(launch, cases, a, b)


@pytest.mark.parametrize(
    ("left", "right", "accumulator"),
    [
        (ct.float16, ct.float16, ct.float16),
        (ct.float16, ct.float16, ct.float32),
        (ct.bfloat16, ct.bfloat16, ct.float32),
        (ct.tfloat32, ct.tfloat32, ct.float32),
        (ct.float32, ct.float32, ct.float32),
        (ct.float64, ct.float64, ct.float64),
        (ct.float8_e4m3fn, ct.float8_e4m3fn, ct.float32),
        (ct.float8_e5m2, ct.float8_e5m2, ct.float16),
        (ct.int8, ct.uint8, ct.int32),
    ],
    ids=str,
)
def test_mma(launch, left, right, accumulator):
    x, y = small_integers((2, 16, 32), np.float32), abs(small_integers((32, 8), np.float32, 1))

    def mma(a, b, shape):
        return ct.mma(a.astype(left), b.astype(right), acc=ct.ones(shape, accumulator))

    cases = {
        "plain": (lambda a, b: mma(a.reshape((32, 32)), b, (32, 8)), x.reshape(32, 32) @ y + 1),
        "batched": (lambda a, b: mma(a, b, (2, 16, 8)), x @ y + 1),
        "one row": (lambda a, b: mma(a.extract((1, 3, 0), (1, 1, 32)), b, (1, 1, 8)), x[1:, 3:4] @ y + 1),
    }
    check(launch, cases, x, y)


def test_matmul(launch):
    x, y, v = (
        small_integers((2, 4, 8), np.float16),
        small_integers((8, 6), np.float32, 1),
        small_integers(8, np.int8, 2),
    )
    cases = {
        "promoted": (lambda a, b, u: a @ b, x @ y),
        "by a vector": (lambda a, b, u: ct.matmul(a, u), x @ v),
        "of a vector": (lambda a, b, u: u @ b, v @ y),
        "of two vectors, which wraps": (lambda a, b, u: (u * 30) @ u, (v * 30) @ v),
    }
    check(launch, cases, x, y, v)


SCALED_FORMATS = {
    "mxfp8": (ct.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp8_e5m2": (ct.float8_e5m2, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp6": (ct.float6_e2m3fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp6_e3m2": (ct.float6_e3m2fn, ml_dtypes.float8_e8m0fnu, 32),
    "mxfp4": (ct.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, 32),
    "nvfp4": (ct.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 16),
}


@pytest.mark.parametrize(
    "formats", ["mxfp8 mxfp8", "nvfp4 nvfp4", "mxfp6 mxfp6_e3m2", "mxfp8_e5m2 mxfp4", "nvfp4 mxfp6"]
)
def test_mma_scaled(launch, formats):
    def operand(name, rows, seed):
        dtype, scale_dtype, block = SCALED_FORMATS[name]
        rng = np.random.default_rng(seed)
        values = rng.uniform(-6, 6, (rows, 64)).astype(getattr(ml_dtypes, dtype.name)).astype(np.float32)
        scales = 2.0 ** rng.integers(-2, 3, (rows, 64 // block))
        return dtype, values, scales.astype(scale_dtype), values * scales.repeat(block, 1)

    (left, x, x_scale, a), (right, y, y_scale, b) = map(operand, formats.split(), (64, 8), (0, 1))

    @ct.kernel
    def kernel(x, x_scale, y, y_scale, out, SCALES: ct.Constant):
        a, a_scale = ct.load(x, (0, 0), (64, 64)), ct.load(x_scale, (0, 0), (64, SCALES[0]))
        b, b_scale = ct.load(y, (0, 0), (64, 8), order="F"), ct.load(y_scale, (0, 0), (SCALES[1], 8), order="F")
        ones = ct.ones((64, 8), ct.float32)
        ct.store(out, (0, 0), ct.mma_scaled(a.astype(left), a_scale, b.astype(right), b_scale, ones))

    arguments = x, x_scale, y, y_scale, np.zeros((64, 8), np.float32), (x_scale.shape[1], y_scale.shape[1])
    launch((1,), kernel, *arguments)
    np.testing.assert_allclose(arguments[4], a @ b.T + 1, atol=2e-3)
    assert "decoded to bfloat16" in str(ct.compile(kernel, arguments, target="sm_90a").report)


@pytest.mark.parametrize("dtype", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])
def test_arrays_of_six_bit_floats(launch, dtype):
    @ct.kernel
    def kernel(codes, wide, x, narrow):
        ct.store(wide, 0, ct.load(codes, 0, 64).astype(ct.float32))
        ct.store(narrow, 0, ct.load(x, 0, 1024).astype(narrow.dtype))

    codes, wide = np.arange(64, dtype=np.uint8).view(dtype), np.zeros(64, np.float32)
    x, narrow = np.arange(-512, 512, dtype=np.float32) / 16, np.zeros(1024, dtype)
    launch((1,), kernel, codes, wide, x, narrow)
    np.testing.assert_array_equal(wide, codes.astype(np.float32))
    np.testing.assert_array_equal(narrow.view(np.uint8), x.astype(dtype).view(np.uint8))


def test_the_two_kinds_of_fp8_mix(launch):
    x, y = small_integers((64, 32), ml_dtypes.float8_e4m3fn), small_integers((32, 8), ml_dtypes.float8_e5m2, 1)
    expected = x.astype(np.float32) @ y.astype(np.float32)
    check(launch, {"mixed": (lambda a, b: ct.mma(a, b, ct.zeros((64, 8), ct.float32)), expected)}, x, y)


@ct.kernel
def multiply_packed(a, a_scales, b, b_scales, out, K: ct.Constant, LEFT: ct.Constant, RIGHT: ct.Constant):
    def unpacked(x, rows, k):
        packed = ct.load(x, (0, k), (rows, K // 2))
        return ct.unpack_from_bytes(packed.reshape(-1), ct.float4_e2m1fn).reshape((rows, K))

    acc = ct.zeros((64, 32), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, K // 2))):
        x_scales, y_scales = ct.load(a_scales, (0, k), (64, K // LEFT)), ct.load(b_scales, (0, k), (32, K // RIGHT))
        acc = ct.mma_scaled(unpacked(a, 64, k), x_scales, unpacked(b, 32, k).transpose(), y_scales.transpose(), acc)
    ct.store(out, (0, 0), acc)


def packed_operand(rows, block):
    """Its bytes, its scales, and the numbers that they stand for."""
    random = np.random.default_rng(rows)
    codes = random.integers(0, 16, (rows, 512), np.uint8)
    scales = random.choice([0.5, 1, 2] if block == 32 else [0.75, 1, 2.5], (rows, 512 // block))
    numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scales.repeat(block, 1)
    dtype = ml_dtypes.float8_e8m0fnu if block == 32 else ml_dtypes.float8_e4m3fn
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.astype(dtype), numbers


@pytest.mark.parametrize(
    ("depth", "blocks", "form"),
    [(128, (32, 32), "2X.m16n8k64"), (256, (16, 16), "4X.m16n8k64"), (32, (32, 32), "1X"), (64, (16, 32), "bf16.bf16")],
    ids=str,
)
def test_mma_scaled_of_packed_operands(launch, backend, monkeypatch, depth, blocks, form):
    (*a, left), (*b, right) = map(packed_operand, (64, 32), blocks)
    for target in (None, "sm_120a") if backend == "emulator" else (None,):
        if target:
            monkeypatch.setenv("HOCKET_TARGET", target)
        arguments = *a, *b, np.zeros((64, 32), np.float32), depth, *blocks
        launch((1,), multiply_packed, *arguments)
        np.testing.assert_array_equal(arguments[4], left @ right.T)
        assert not target or form in ct.compile(multiply_packed, arguments).ptx
