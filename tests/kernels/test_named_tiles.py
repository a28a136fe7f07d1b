"""Tiles in registers that only PTX names, and loops in which two tiles must not share those."""

import numpy as np
import pytest

import hocket as ct

from .support import Int, Output, aligned, bf16, integers, product


@ct.kernel
def chain(q, k, v, out):
    x, acc = ct.load(q, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)
    for j in range(k.shape[0] // 64):
        scores = ct.mma(x, ct.load(k, (j, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
        weights = ct.minimum(ct.abs(scores) * 0.5 - 1.0, 4.0)
        acc = ct.mma(weights.astype(v.dtype), ct.load(v, (j, 0), (64, 64)), acc * 0.5)
    ct.store(out, (0, 0), acc)


def test_plain_arithmetic_between_products_is_left_to_ptxas(launch):
    q, k, v = (aligned(integers((rows, 64), bf16, rows, -1, 2)) for rows in (64, 192, 193))
    out, expected = Output((64, 64)), np.zeros((64, 64))
    launch((1,), chain, q, k, v, out.array)
    for part in (slice(first, first + 64) for first in range(0, 192, 64)):
        expected = expected / 2 + product(np.minimum(abs(product(q, k[part])) / 2 - 1, 4), v[part])
    out.check(expected)
    body = ct.compile(chain, (q, k, v, out.array), target="sm_90a").cuda.partition("HK_FN void wgmma_")[2]
    assert "abs.f32" in body and "hk::abs" not in body and '"+f"' not in body


def step_of(how, a, b, add_product):
    if how == 0:
        return add_product(b), a
    if how == 1:
        return add_product(a), a
    if how == 2:
        return add_product(a), b - a
    return b * 2.0, add_product(a) - b


@ct.kernel
def two_sums(x, y, first, second, HOW: Int):
    a = b = ct.zeros((64, 64), ct.float32)
    for j in range(y.shape[0] // 64):
        left, right = ct.load(x, (0, j), (64, 64)), ct.load(y, (j, 0), (64, 64))
        a, b = step_of(HOW, a, b, lambda acc: ct.mma(left, right, acc))  # noqa: B023
    ct.store(first, (0, 0), a)
    ct.store(second, (0, 0), b)


@pytest.mark.parametrize("how", range(4))
def test_a_sum_outlives_the_one_that_takes_its_place(launch, how):
    x, y = aligned(integers((64, 192), bf16, 0)), aligned(integers((192, 64), bf16, 1))
    first, second = Output((64, 64)), Output((64, 64))
    launch((1,), two_sums, x, y, first.array, second.array, how)
    a = b = np.zeros((64, 64))
    for part in (slice(start, start + 64) for start in range(0, 192, 64)):
        a, b = step_of(how, a, b, product(x[:, part], y[part]).__add__)
    first.check(a)
    second.check(b)


@ct.kernel
def every_op(x, y, out, factor, IS_NAMED: ct.Constant[bool]):
    s = ct.zeros((64, 32), ct.float32)
    for j in range(y.shape[0] // 64):
        s = ct.mma(ct.load(x, (0, j), (64, 64)), ct.load(y, (j, 0), (64, 32)), s)
    if not IS_NAMED:
        s = ct.load(out, (0, 0), (64, 32))
    t = s * factor
    results = (
        *(s, t, -t, ct.abs(t), t + t, s - t, ct.fma(t, s, t), ct.mul(s, factor, flush_to_zero=True)),
        *(ct.minimum(t, s), ct.maximum(t, s), ct.maximum(t, s, propagate_nan=True)),
        *(ct.exp2(t), ct.exp2(t, flush_to_zero=True)),
        *(ct.where(t < s, s, 7.0), ct.where(ct.arange(32, dtype=ct.int32) < 9, t, s)),
    )
    for row, result in ct.static_iter(enumerate(results)):
        ct.store(out, (row, 0), result)


def test_an_op_gives_the_same_bits_on_a_named_tile():
    x, y = aligned(integers((64, 128), bf16, 0)), aligned(integers((128, 32), bf16, 1))
    for factor in (1.37, -0.0, 1e-42, np.inf, np.nan):
        named = np.zeros((15 * 64, 32), np.float32)
        ct.emulate((1,), every_op, (x, y, named, factor, True), target="sm_90a")
        ct.emulate((1,), every_op, (x, y, plain := named.copy(), factor, False), target="sm_90a")
        np.testing.assert_array_equal(named.view(np.uint32), plain.view(np.uint32))
    body = ct.compile(every_op, (x, y, named, 1.0, True), target="sm_90a").cuda.partition("hocket_every_op")[2]
    assert all(each in body for each in ("max.NaN.f32", "mul.rn.ftz.f32", "ex2.approx.f32", "selp.f32"))
