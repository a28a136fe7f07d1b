"""float32 on the tensor cores: no less exact than a chain of fmas, for any numbers."""

import os
from unittest import mock

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Int, Output, aligned, assert_specialized, grid_over, matmul, product

LARGEST = np.finfo(np.float32).max
LONG = 1056  # terms, which are split


def normal(shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def multiplied(launch, a, b, tiles=(64, 64, 32)):
    out = Output((a.shape[0], b.shape[1])).array
    launch(grid_over(out.shape, *tiles), matmul, a, b, out, *tiles)
    return out


def exactly(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)


def chained_fmas(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for column, row in zip(a.T.astype(np.float64), b, strict=True):
        total = (total + np.outer(column, row)).astype(np.float32)
    return total


def assert_close(got, a, b):
    """To within a few roundings of the terms' sizes. Two parts of bfloat16 would be 30 times further off."""
    with np.errstate(all="ignore"):
        expected, sizes = product(a, b).astype(np.float32), product(abs(a), abs(b))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~is_finite], expected[~is_finite])
    assert (abs(got[is_finite] - expected[is_finite]) <= sizes[is_finite] * 2.0**-21 + 2.0**-148).all()


def assert_on_tensor_cores(instruction, kernel, *args):
    with mock.patch.dict(os.environ, HOCKET_BOUNDED_WAITS="0"):  # which take registers
        return assert_specialized(kernel, *args, instruction=instruction)


SPLIT, WIDE = ".f32.bf16.bf16", ".f64.f64.f64.f64"


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(
    ("tiles", "orders"), [((128, 128, 32), "CC"), ((128, 256, 64), "CF"), ((16, 64, 8), "FC")], ids=str
)
def test_a_short_sum_is_rounded_once(launch, tiles, orders):
    a, b = aligned(normal((136, 72)), orders[0]), aligned(normal((72, 136)), orders[1])
    out = multiplied(launch, a, b, tiles)
    np.testing.assert_array_equal(out, exactly(a, b))
    assert not assert_on_tensor_cores(WIDE, matmul, a, b, out, *tiles).fallbacks


@ct.kernel
def long_matmul(a, b, out, M: Int, N: Int, K: Int):
    total = ct.zeros((M, N), ct.float32)
    for k in range(ct.cdiv(LONG, K)):
        total = ct.mma(
            ct.load(a, (0, k), (M, K), padding_mode=ZERO), ct.load(b, (k, 0), (K, N), padding_mode=ZERO), total
        )
    ct.store(out, (0, 0), total)


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(("tiles", "orders"), [((128, 128, 32), "CC"), ((32, 64, 64), "FF")], ids=str)
def test_a_long_sum_is_split(launch, tiles, orders):
    a, b = aligned(normal((tiles[0], LONG)), orders[0]), aligned(normal((LONG, tiles[1])), orders[1])
    out = Output(tiles[:2]).array
    launch((1,), long_matmul, a, b, out, *tiles)
    assert_close(out, a, b)
    assert (out != exactly(a, b)).mean() > 0.1, "the audit has failed"
    report = assert_on_tensor_cores(SPLIT, long_matmul, a, b, out, *tiles)
    assert "relay" in [role.name for role in report.roles] and not report.fallbacks


def spread(x, seed):
    return x * 2 ** np.random.default_rng(seed).integers(-40, 41, x.shape).astype(np.float32)


def with_elements(x, *values):
    x[np.arange(len(values)) * 7, np.arange(len(values)) * 5] = values
    return x


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda a, b: (spread(a, 0), spread(b, 1)), id="wide exponents"),
        pytest.param(lambda a, b: (a * np.float32(1e-42), b * np.float32(1e25)), id="subnormal operands"),
        pytest.param(lambda a, b: (abs(a) * np.float32(1e-21), abs(b) * np.float32(1e-21)), id="subnormal results"),
        pytest.param(lambda a, b: (a * np.float32(1e15), b * np.float32(1e20)), id="large results"),
        pytest.param(lambda a, b: (with_elements(a, LARGEST, -LARGEST), b / 8), id="the largest float"),
        pytest.param(lambda a, b: (a, with_elements(b, np.inf, -np.inf, np.nan)), id="not finite"),
        pytest.param(lambda a, b: (with_elements(a, np.inf), with_elements(b, 1e-45, 0)), id="infinity by the least"),
    ],
)
@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("length", [64, LONG])
def test_hostile_numbers(launch, change, length):
    a, b = change(normal((64, length)), normal((length, 32), 1))
    assert_close(multiplied(launch, a, b, (64, 32, 32)), a, b)


def with_bands(a, b, beside, count):
    band = np.arange(len(a))[:, None] * 16 + 15 - np.arange(len(b))
    return a * np.float32(np.where(band == 0, 1, beside * ((band > 0) & (band <= count)))), b


def with_huge_last(a, b):
    a[:, -1] *= 1e5
    return a, b


def with_huge_neighbours(a, b):
    a[:, 4] *= 1e5
    a[:, 5], b[5] = -a[:, 4], b[4]
    return a, b


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda a, b: with_bands(a, b, 0, 0), id="one term"),
        pytest.param(lambda a, b: with_bands(a, b, 1e-4, 1), id="a faint band"),
        pytest.param(lambda a, b: with_bands(a, b, 1e-5, LONG), id="a faint triangle"),
        with_huge_last,
        with_huge_neighbours,
    ],
)
def test_a_long_sum_is_rounded_once_where_a_chain_of_fmas_errs_little(launch, change, side):
    a, b = change(normal((64 if side == "left" else 32, LONG)), normal((LONG, 32 if side == "left" else 64), 1))
    a, b = (a, b) if side == "left" else (b.T.copy(), a.T.copy())
    a[0], b[:, 0] = normal((LONG,), 2), normal((LONG,), 3)  # so that the glance leaves it to the audit
    assert (multiplied(launch, a, b, (64, 32, 32)) != exactly(a, b)).mean() < 0.01


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("share", [0.003, 0.03, 1])
def test_a_long_sum_errs_less_than_a_chain_of_fmas(launch, share):
    a, b = normal((64, LONG)) * (np.random.default_rng(0).random((64, LONG)) < share), normal((LONG, 32))
    ours, chain = (
        np.linalg.norm(x - product(a, b)) for x in (multiplied(launch, a, b, (64, 32, 32)), chained_fmas(a, b))
    )
    assert ours < 0.9 * chain


@pytest.mark.backends("emulator", "gpu")
def test_blocks_that_split_fail_and_skip_follow_each_other(launch):
    """One resident block takes them all, and its producer has to load for each form."""
    a, b = normal((192, LONG)), normal((LONG, 32), 1)
    a[:64] = with_bands(a[:64], b, 0, 0)[0]
    with_huge_last(a[65:128], b)  # which the glance at the first row misses
    out = Output((192, 32)).array
    kernel = matmul.replace_hints(schedule=ct.Schedule(persistent=True))
    launch((3,), kernel, a, b, out, 64, 32, 32)
    assert_close(out, a, b)
    is_rounded_once = (out == exactly(a, b)).reshape(3, -1).mean(1) > 0.99
    assert list(is_rounded_once) == [True, True, False]


def test_a_second_attempt_has_its_loads_run_ahead():
    a, b, out = normal((64, LONG)), normal((LONG, 64)), np.zeros((64, 64), np.float32)
    compiled = ct.compile(long_matmul, (a, b, out, 64, 64, 32), target="sm_90a")
    assert {"fails", "is_hopeless"} <= {channel.name for channel in compiled.report.channels}
    assert "ld.global.nc.v" not in compiled.ptx


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(
    ("side", "terms", "factor"), [("left", np.s_[40:], 0), ("right", np.s_[:], 1e-30), ("left", 500, 1e4)], ids=str
)
def test_a_sum_that_looks_hopeless_is_not_split(launch, side, terms, factor):
    """Only its first row or column does."""
    a, b = normal((64, LONG)), normal((LONG, 32), 1)
    (a[0] if side == "left" else b[:, 0])[terms] *= np.float32(factor)
    assert (multiplied(launch, a, b, (64, 32, 32)) != exactly(a, b)).mean() < 0.01


@ct.kernel
def in_float64(a, b, out):
    ct.store(
        out, (0, 0), ct.mma(ct.load(a, (0, 0), (32, 64)), ct.load(b, (0, 0), (64, 32)), ct.zeros((32, 32), ct.float64))
    )


def test_an_accumulator_may_be_float64(launch):
    a, b, out = normal((32, 64)), normal((64, 32)), np.zeros((32, 32))
    launch((1,), in_float64, a, b, out)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b, 0, 1e-13)


def test_a_permutation_keeps_every_bit(launch):
    a, order = spread(normal((64, 64)), 0), np.random.default_rng(0).permutation(64)
    a[0] = normal((64,)) * np.float32(1e-40)
    np.testing.assert_array_equal(multiplied(launch, a, np.eye(64, dtype=np.float32)[:, order].copy()), a[:, order])


@ct.kernel
def least_products(a, b, out, skipped):
    x, least = ct.load(a, (0, 0), (64, 32)), ct.full((64, 64), np.inf, ct.float32)
    for j in range(ct.num_tiles(b, 1, (32, 64))):
        if j != skipped:
            step = ct.mma(x, ct.load(b, (0, j), (32, 64)), ct.zeros((64, 64), ct.float32), use_fast_acc=True)
            least = ct.minimum(least, step)
    ct.store(out, (0, 0), least)


@pytest.mark.parametrize("size", [1, 1e30])
def test_an_overflow_is_seen_though_the_loop_drops_it(launch, size):
    """`minimum` passes over a NaN, so the result does not show that a step has failed."""
    a, b, out = normal((64, 32)), normal((32, 192)), Output((64, 64))
    b[:, :64] *= np.float32(size)
    launch((1,), least_products, a, b, out.array, 1)
    expected = np.minimum(product(a, b[:, :64]), product(a, b[:, 128:]))
    np.testing.assert_allclose(out.array, expected, 1e-3, 1e-5)
    assert_on_tensor_cores(SPLIT, least_products, a, b, out.array, 1)


@ct.kernel
def added_in_each_step(a, b, out):
    for k in range(ct.num_tiles(a, 1, (64, 32))):
        x, y = ct.load(a, (0, k), (64, 32), padding_mode=ZERO), ct.load(b, (k, 0), (32, 64), padding_mode=ZERO)
        ct.store(out, (0, 0), ct.mma(x, y, ct.load(out, (0, 0), (64, 64)), use_fast_acc=True))


def test_effects_are_not_repeated(launch):
    a, b, out = with_elements(normal((64, 96)), 1e36), normal((96, 64)), np.zeros((64, 64), np.float32)
    launch((1,), added_in_each_step, a, b, out)
    assert_close(out, a, b)
    assert_on_tensor_cores(SPLIT, added_in_each_step, a, b, out)


@ct.kernel
def chained(q, k, v, out, M: Int):
    query, acc = ct.load(q, (0, 0), (M, 64)), ct.zeros((M, 64), ct.float32)
    for j in range(ct.num_tiles(k, 0, (32, 64))):
        scores = query @ ct.load(k, (j, 0), (32, 64)).transpose()
        acc = ct.mma(ct.maximum(scores, 0), ct.load(v, (j, 0), (32, 64)), acc, use_fast_acc=True)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("size", [1, 1e30])
def test_one_product_feeds_another(launch, size):
    q, k, v, out = normal((128, 64)) * np.float32(size), normal((96, 64)), normal((96, 64), 1), Output((128, 64))
    launch((1,), chained, q, k, v, out.array, 128)
    np.testing.assert_allclose(out.array / size, product(np.maximum(product(q, k.T), 0), v) / size, 0, 1e-4)
    assert "relay" in [role.name for role in assert_on_tensor_cores(SPLIT, chained, q, k, v, out.array, 128).roles]


def test_a_target_with_slow_float64_makes_a_chain_of_fmas():
    a = normal((64, 64))
    compiled = ct.compile(matmul, (a, a, a.copy(), 64, 64, 32), target="sm_86")
    assert "mma" not in compiled.ptx.replace("matmul", "") and ".f64" not in compiled.ptx
    assert "not take float32" in "".join(compiled.report.fallbacks)


def assert_keeps_small_terms(launch, tiles, length, term):
    a, b = np.ones((tiles[0], length), np.float32), np.ones((length, tiles[1]), np.float32)
    a[:, 32:], a[:, 1:32] = term, 0
    np.testing.assert_allclose(multiplied(launch, a, b, tiles), product(a, b), 2.0**-23)


def test_a_sum_keeps_terms_that_a_chain_of_fmas_would_lose(launch):
    assert_keeps_small_terms(launch, (64, 32, 32), 1056, 2.0**-26)


@pytest.mark.backends("emulator", "gpu")
def test_a_narrow_sum_keeps_steps_that_are_too_small_to_change_it(launch):
    """That is more than the program asks: as written, and so in the interpreter, each step rounds to float32."""
    assert_keeps_small_terms(launch, (8, 64, 32), 640, 2.0**-30)


@ct.kernel
def hasty(a, b, out):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, 32))):
        total = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(b, (k, 0), (32, 64)), total, use_fast_acc=True)
    ct.store(out, (0, 0), total)


def test_a_fast_sum_makes_only_six_products(launch):
    a, b, out = normal((64, 64)), normal((64, 64), 1), Output((64, 64)).array
    launch((1,), hasty, a, b, out)
    assert_close(out, a, b)
    assert ct.compile(hasty, (a, b, out), target="sm_90a").ptx.count(".f32.bf16.bf16") == 6 * 32 // 16


@ct.kernel
def log_sums(q, k, out, scale: float, M: Int, N: Int):
    """What the forward pass of attention keeps for its backward pass."""
    query = ct.load(q, (ct.bid(0), 0), (M, 64))
    top, total = ct.full((M, 1), -np.inf, ct.float32), ct.zeros((M, 1), ct.float32)
    for j in range(ct.num_tiles(k, 0, (N, 64))):
        scores = (query @ ct.load(k, (j, 0), (N, 64)).transpose()) * scale
        new_top = ct.maximum(top, ct.max(scores, 1, keepdims=True))
        top, total = new_top, total * ct.exp(top - new_top) + ct.sum(ct.exp(scores - new_top), 1, keepdims=True)
    ct.store(out, (ct.bid(0), 0), top + ct.log(total))


@ct.kernel
def weights_again(q, k, sums, out, scale, M: Int, N: Int):
    """The backward pass has the keys in its rows. It gets its scale from memory, and only after the product."""
    key = ct.load(k, (ct.bid(0), 0), (M, 64))
    for i in range(ct.num_tiles(q, 0, (N, 64))):
        scores = (key @ ct.load(q, (i, 0), (N, 64)).transpose()) * ct.load(scale, 0, ())
        ct.store(out, (ct.bid(0), i), ct.exp(scores - ct.load(sums, (i, 0), (N, 1)).transpose()))


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(("size", "scale"), [(1, 0.125), (1e9, 0.125), (1, 1e9), ("cancelling", 0.125)])
@pytest.mark.parametrize("tiles", [(64, 32), (16, 16)], ids=str)
def test_scores_cancel_with_those_of_another_kernel(launch, tiles, size, scale):
    """The last bit of a score of 1e9 would make a weight e^64, and so would that of a term which cancels."""
    q, k, sums, out = normal((64, 64)), normal((64, 64), 1), Output((64, 1)), Output((64, 64))
    if size == "cancelling":
        q[:, 3], q[:, 40], k[:, 40] = 1e9, -1e9, k[:, 3]
    else:
        q *= np.float32(size)
    launch((1,), log_sums, q, k, sums.array, scale, 64, 32)
    launch((64 // tiles[0],), weights_again, q, k, sums.array, out.array, np.float32([scale]), *tiles)
    np.testing.assert_allclose(out.array.sum(0), 1, 1e-5)
    assert_on_tensor_cores(WIDE, log_sums, q, k, sums.array, scale, 64, 32)
    assert_on_tensor_cores(WIDE, weights_again, q, k, sums.array, out.array, np.float32([scale]), 64, 32)
