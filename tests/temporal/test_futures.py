"""Loads and products in flight, on every backend."""

import ml_dtypes
import numpy as np
import pytest

import hocket as ct

from ..kernels.support import ZERO, Int, Output, bf16, check_matmul, integers, product


def test_a_role_waits_for_its_own_loads(launch):
    @ct.kernel
    def kernel(x, out):
        steps = x.shape[0]
        total = ct.zeros((1, 64), x.dtype)
        ahead = ct.load_async(x, (0, 0), (1, 64))
        for k in range(steps):
            row = ahead.wait()
            if k + 1 < steps:
                ahead = ct.load_at_async(x, (k + 1, 0), (1, 64))
            total += row
        ct.store(out, (0, 0), total)

    x, out = integers((5, 64), np.float32), Output((1, 64))
    launch((1,), kernel, x, out.array)
    out.check(x.sum(0, keepdims=True))


@ct.kernel
def one_role(a, b, c, TM: Int, TN: Int, TK: Int):
    """It fills its own channel, two steps ahead."""
    ring = ct.channel(3)
    steps = ct.cdiv(a.shape[1], TK)

    def fetch(k):
        if k < steps:
            x = ct.load_async(a, (ct.bid(0), k), (TM, TK), padding_mode=ZERO)
            ring.put(x, ct.load_async(b, (ct.bid(1), k), (TN, TK), order="F", padding_mode=ZERO).permute((1, 0)))

    fetch(0)
    fetch(1)
    acc = ct.zeros((TM, TN), c.dtype)
    for k in range(steps):
        fetch(k + 2)
        acc = ct.mma_async(*ring.get(), acc).wait()
        ring.consumed()
    ct.store(c, (ct.bid(0), ct.bid(1)), acc)


def test_a_role_fills_its_own_channel(launch):
    check_matmul(launch, integers((96, 160)), integers((160, 64)), (64, 64, 32), kernel=one_role)


@ct.kernel
def chain(a, b, c, TM: Int, FAST: ct.Constant[bool]):
    ring = ct.channel(4)
    with ct.role("producer"):
        for k in range(4):
            ring.put(ct.load_async(a, (0, k), (TM, 32)), ct.load_async(b, (k, 0), (32, 64)))
    with ct.role("consumer"):
        acc = ct.ones((TM, 64), c.dtype)
        for _ in range(2):
            for _ in range(2):
                acc = ct.mma_async(*ring.get(), acc, use_fast_acc=FAST)
        ct.store(c, (0, 0), acc.wait())


@pytest.mark.parametrize(
    ("dtype", "accumulator", "rows", "fast"),
    [
        (bf16, np.float32, 64, False),
        (np.float16, np.float16, 64, False),
        (ml_dtypes.float8_e4m3fn, np.float32, 64, False),
        (ml_dtypes.float8_e4m3fn, np.float32, 64, True),
        (ml_dtypes.float8_e5m2, np.float16, 16, False),
        (np.int8, np.int32, 64, False),
        (np.float32, np.float32, 5, False),
    ],
)
def test_nested_loops_carry_any_product(launch, dtype, accumulator, rows, fast):
    a, b, out = integers((rows, 128), dtype), integers((128, 64), dtype), Output((rows, 64), accumulator)
    launch((1,), chain, a, b, out.array, rows, fast)
    out.check(product(a, b) + 1)


def test_products_of_registers_meet_tiles_at_branches(launch):
    @ct.kernel
    def kernel(a, out):
        x = ct.load(a, (0, 0), (64, 64))
        acc = ct.zeros((64, 64), ct.float32)
        for k in range(4):
            if k % 2 == ct.bid(0):
                acc = ct.mma_async(x + k.astype(x.dtype), x, acc)
            if k == 2:
                break
        ct.store(out, (ct.bid(0), 0), acc.wait())

    a, out = integers((64, 64)), Output((128, 64))
    launch((2,), kernel, a, out.array)
    out.check(np.concatenate([product(2 * a.astype(float) + 2, a), product(a.astype(float) + 1, a)]))
