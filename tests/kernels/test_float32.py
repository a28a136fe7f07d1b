"""float32 on the tensor cores: as exact as scalar arithmetic, for any numbers."""

import os
from unittest import mock

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Int, Output, aligned, assert_specialized, grid_over, matmul, product

LARGEST = np.finfo(np.float32).max


def normal(shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def multiplied(launch, a, b, tiles=(64, 64, 32)):
    out = Output((a.shape[0], b.shape[1])).array
    launch(grid_over(out.shape, *tiles), matmul, a, b, out, *tiles)
    return out


def assert_close(got, a, b):
    """To within a few roundings of the terms' sizes. Two parts of bfloat16 would be 30 times further off."""
    with np.errstate(all="ignore"):
        expected, sizes = product(a, b).astype(np.float32), product(abs(a), abs(b))
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~is_finite], expected[~is_finite])
    assert (abs(got[is_finite] - expected[is_finite]) <= sizes[is_finite] * 2.0**-21 + 2.0**-148).all()


def assert_split(kernel, *args):
    """A producer that loads both halves of an operand may spill a few of its addresses."""
    with mock.patch.dict(os.environ, HOCKET_BOUNDED_WAITS="0"):  # which take registers
        report = assert_specialized(kernel, *args, loads=None)
    assert "uses TMA" in str(report) and report.spill_bytes <= 16, str(report)
    assert ".f32.bf16.bf16" in ct.compile(kernel, args, target="sm_90a").ptx
    return report


@pytest.mark.parametrize(
    ("tiles", "orders"), [((128, 128, 32), "CC"), ((128, 256, 64), "CF"), ((16, 64, 32), "FC")], ids=str
)
def test_tiles_of_any_size_and_order(launch, tiles, orders):
    a, b = aligned(normal((136, 72)), orders[0]), aligned(normal((72, 136)), orders[1])
    out = multiplied(launch, a, b, tiles)
    assert_close(out, a, b)
    report = assert_split(matmul, a, b, out, *tiles)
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
def test_hostile_numbers(launch, change):
    a, b = change(normal((64, 64)), normal((64, 64), 1))
    assert_close(multiplied(launch, a, b), a, b)


def test_a_permutation_keeps_every_bit(launch):
    a, order = spread(normal((64, 64)), 0), np.random.default_rng(0).permutation(64)
    a[0] = normal((64,)) * np.float32(1e-40)
    np.testing.assert_array_equal(multiplied(launch, a, np.eye(64, dtype=np.float32)[:, order].copy()), a[:, order])


@ct.kernel
def least_products(a, b, out, skipped):
    x, least = ct.load(a, (0, 0), (64, 32)), ct.full((64, 64), np.inf, ct.float32)
    for j in range(ct.num_tiles(b, 1, (32, 64))):
        if j != skipped:
            least = ct.minimum(least, x @ ct.load(b, (0, j), (32, 64)))
    ct.store(out, (0, 0), least)


@pytest.mark.parametrize("size", [1, 1e30])
def test_an_overflow_is_seen_though_the_loop_drops_it(launch, size):
    """`minimum` passes over a NaN, so the result does not show that a step has failed."""
    a, b, out = normal((64, 32)), normal((32, 192)), Output((64, 64))
    b[:, :64] *= np.float32(size)
    launch((1,), least_products, a, b, out.array, 1)
    expected = np.minimum(product(a, b[:, :64]), product(a, b[:, 128:]))
    np.testing.assert_allclose(out.array, expected, 1e-3, 1e-5)
    assert_split(least_products, a, b, out.array, 1)


@ct.kernel
def added_in_each_step(a, b, out):
    for k in range(ct.num_tiles(a, 1, (64, 32))):
        step = ct.load(a, (0, k), (64, 32), padding_mode=ZERO) @ ct.load(b, (k, 0), (32, 64), padding_mode=ZERO)
        ct.store(out, (0, 0), ct.load(out, (0, 0), (64, 64)) + step)


def test_effects_are_not_repeated(launch):
    a, b, out = with_elements(normal((64, 96)), 1e36), normal((96, 64)), np.zeros((64, 64), np.float32)
    launch((1,), added_in_each_step, a, b, out)
    assert_close(out, a, b)
    assert_split(added_in_each_step, a, b, out)


@ct.kernel
def chained(q, k, v, out, M: Int):
    query, acc = ct.load(q, (0, 0), (M, 64)), ct.zeros((M, 64), ct.float32)
    for j in range(ct.num_tiles(k, 0, (32, 64))):
        scores = query @ ct.load(k, (j, 0), (32, 64)).transpose()
        acc = ct.mma(ct.maximum(scores, 0), ct.load(v, (j, 0), (32, 64)), acc)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize("size", [1, 1e30])
def test_one_product_feeds_another(launch, size):
    q, k, v, out = normal((128, 64)) * np.float32(size), normal((96, 64)), normal((96, 64), 1), Output((128, 64))
    launch((1,), chained, q, k, v, out.array, 128)
    np.testing.assert_allclose(out.array / size, product(np.maximum(product(q, k.T), 0), v) / size, 0, 1e-4)
    assert "relay" in [role.name for role in assert_split(chained, q, k, v, out.array, 128).roles]


@pytest.mark.parametrize(
    ("tiles", "target", "reason"),
    [((64, 64, 8), "sm_90a", "K is at least 16"), ((64, 64, 32), "sm_86", "mma.sync does not take float32")],
)
def test_scalar_arithmetic_keeps_what_it_does_better(tiles, target, reason):
    a = normal((64, 64))
    compiled = ct.compile(matmul, (a, a, a.copy(), *tiles), target=target)
    assert "mma" not in compiled.ptx.replace("matmul", "") and reason in "".join(compiled.report.fallbacks)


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
@pytest.mark.parametrize(("size", "scale"), [(1, 0.125), (1e9, 0.125), (1, 1e9)])
@pytest.mark.parametrize("tiles", [(64, 32), (16, 16)], ids=["split", "whole"])
def test_scores_cancel_with_those_of_another_kernel(launch, tiles, size, scale):
    """The last bit of a score of 1e9 would make a weight e^64."""
    q, k, sums, out = normal((64, 64)) * np.float32(size), normal((64, 64), 1), Output((64, 1)), Output((64, 64))
    launch((1,), log_sums, q, k, sums.array, scale, 64, 32)
    launch((64 // tiles[0],), weights_again, q, k, sums.array, out.array, np.float32([scale]), *tiles)
    np.testing.assert_allclose(out.array.sum(0), 1, 1e-5)
    assert_split(log_sums, q, k, sums.array, scale, 64, 32)
    assert_split(weights_again, q, k, sums.array, out.array, np.float32([scale]), 64, 32)


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(("tiles", "length"), [((64, 32, 32), 256), ((128, 128, 32), 1056)], ids=["short", "long"])
def test_a_sum_of_few_terms_is_rounded_once(launch, tiles, length):
    """A chain of fmas rounds each of its eight terms, and so errs half again as much."""
    a, b = normal((tiles[0], length)), normal((length, tiles[1]))
    a[:, np.arange(length) % (length // 8) > 0] = 0
    exact = product(a, b)
    errors = [np.linalg.norm(x - exact) for x in (multiplied(launch, a, b, tiles), exact.astype(np.float32))]
    assert errors[0] < 1.3 * errors[1]
