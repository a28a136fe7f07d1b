"""Loops in which one product feeds another: rotation, split loops, deferred sums, relays and the order of blocks."""

import ml_dtypes
import numpy as np
import pytest

import hocket as ct

from ..ops import sass
from .support import ZERO, Int, Output, aligned, bf16, integers, matmul, product


def choices(kernel, *args):
    report = ct.compile(kernel, args, target="sm_90a").report
    assert report.verdict == "proved" and report.spill_bytes == 0 and "C75" not in str(report), str(report)
    return "\n".join(report.choices)


@ct.kernel
def banded(q, k, v, out, totals, start, stop, low, high):
    """Sums relu(q k) v over the columns whose distance from the row lies in [low, high). Each step halves the past."""
    i = ct.bid(0)
    rows = i * 128 + ct.arange(128, dtype=ct.int32)[:, None]
    x = ct.load(q, (i, 0), (128, 64), padding_mode=ZERO)
    acc, total = ct.ones((128, 64), ct.float32), ct.full((128,), 3, ct.float32)
    for j in range(start, stop):
        s = ct.mma(x, ct.load(k, (j, 0), (64, 64), padding_mode=ZERO).transpose(), ct.zeros((128, 64), ct.float32))
        distance = j * 64 + ct.arange(64, dtype=ct.int32)[None, :] - rows
        p = ct.minimum(ct.maximum(ct.where((low <= distance) & (distance < high), s, 0), 0), 8)
        total = total * 0.5 + ct.sum(p, 1)
        acc = ct.mma(p.astype(v.dtype), ct.load(v, (j, 0), (64, 64), padding_mode=ZERO), acc * 0.5)
    ct.store(out, (i, 0), acc)
    ct.store(totals, i, total)


BOUNDS = [
    *((1, 1 + trips, -999, 999) for trips in (-1, 0, 1, 2)),
    (0, 9, -200, 150),  # masked steps at both ends
    (0, 9, 5, 6),  # no clear step
    (3, 8, -(2**31), 2**31 - 1),
    (2, 7, 100, -100),
]


@pytest.mark.parametrize("dtype", [bf16, ml_dtypes.float8_e4m3fn])
def test_rotated_and_split_loops_mean_what_the_plain_one_does(launch, dtype):
    q, k, v = (aligned(integers((n, 64), dtype, seed, -1, 2)) for seed, n in enumerate((500, 570, 570)))
    for start, stop, low, high in BOUNDS:
        out, totals = Output((500, 64)), Output((500,))
        args = q, k, v, out.array, totals.array, start, stop, low, high
        launch((4,), banded, *args)
        distance = np.arange(570) - np.arange(500)[:, None]
        p = np.where((low <= distance) & (distance < high), product(q, k.T), 0).clip(0, 8)
        acc, total = np.ones((500, 64)), np.full(500, 3.0)
        for j in range(start, stop):
            part = slice(64 * j, 64 * j + 64)
            acc, total = acc / 2 + product(p[:, part], v[part]), total / 2 + p[:, part].sum(1)
        out.check(acc)
        totals.check(total)
    made = choices(banded, *args)
    assert all(words in made for words in ("is rotated", "is split", "their own parts of this sum", "take turns"))
    assert ("a role of its own" in made) == (dtype != bf16)


@ct.kernel
def wrapping_mask(a, b, c, offset, limit):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(6):
        index = ct.broadcast_to(offset + k * 64 + ct.arange(64, dtype=ct.int32)[None, :], (64, 64))
        acc = ct.mma(ct.where(limit < index, ct.load(a, (0, k), (64, 64)), 0), ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(c, (0, 0), acc)


@pytest.mark.parametrize("offset", [0, 2**31 - 200])
def test_a_mask_whose_index_wraps_is_kept(launch, offset):
    a, b, out = integers((64, 384)), integers((384, 64)), Output((64, 64))
    launch((1,), wrapping_mask, a, b, out.array, offset, 70)
    out.check(product(a * ((offset + np.arange(384)).astype(np.int32) > 70), b))


@ct.kernel
def scaled_peaks(a, b, c, scale):
    s = ct.mma(ct.load(a, (0, 0), (64, 64)), ct.load(b, (0, 0), (64, 64)), ct.zeros((64, 64), ct.float32)) * scale
    ct.store(c, (0, 0), s - ct.max(s, 1, keepdims=True))


@pytest.mark.parametrize("scale", [0.5, 0.0, -2.0])
def test_a_scale_of_any_sign_can_be_folded(launch, scale):
    a, b, out = integers((64, 64)), integers((64, 64), seed=1), Output((64, 64))
    launch((1,), scaled_peaks, a, b, out.array, scale)
    out.check(product(a, b) * scale - (product(a, b) * scale).max(1, keepdims=True))


@ct.kernel
def triangle(a, b, visits, GROWS: ct.Constant[bool]):
    x, acc = ct.bid(1), ct.zeros((64, 64), ct.float32)
    for k in range(0 if GROWS else x, x + 1 if GROWS else 7):
        acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
    visits.tiled_view((1, 1, 1, 64, 64)).atomic_store_add((ct.bid(0), x, ct.bid(2), 0, 0), acc[None, None, None])


@pytest.mark.parametrize("grows", [True, False])
def test_uneven_blocks_are_each_dealt_once(launch, grows):
    a, b = integers((64, 448)), integers((448, 64))
    for grid in (1, 1, 1), (2, 7, 1), (5, 2, 3), (11, 3, 1):
        visits = np.zeros((*grid, 64, 64), np.float32)
        launch(grid, triangle, a, b, visits, grows)
        for x in range(grid[1]):
            span = slice(64 * x + 64) if grows else slice(64 * x, None)
            assert (visits[:, x] == product(a[:, span], b[span])).all()
    made = choices(triangle, a, b, visits, grows)
    assert "uneven along grid axis 1" in made and "the atomic add to `visits` uses TMA" in made


@pytest.mark.parametrize("rows", [8, 24])
def test_a_skinny_product_is_computed_transposed(launch, rows):
    a, b, out = aligned(integers((rows, 200))), aligned(integers((200, 250))), Output((rows, 250))
    args = a, b, out.array, rows, 128, 64
    launch((1, 2), matmul, *args)
    out.check(product(a, b))
    assert f"the 128x{rows}x64 product uses wgmma" in choices(matmul, *args)


@ct.kernel
def decoded_weights(a, b, c, TN: Int):
    acc = ct.zeros((128, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        y = ct.load(b, (k, ct.bid(0)), (64, TN), padding_mode=ZERO).astype(a.dtype) * 2
        acc = ct.mma(ct.load(a, (0, k), (128, 64), padding_mode=ZERO), y, acc)
    ct.store(c, (0, ct.bid(0)), acc)


@pytest.mark.parametrize("order", "CF")
def test_a_computed_right_operand_is_relayed(launch, order):
    a, b, out = aligned(integers((128, 700))), aligned(integers((700, 512), np.int8), order, 99), Output((128, 512))
    launch((4,), decoded_weights, a, b, out.array, 128)
    out.check(2 * product(a, b))
    assert "a role of its own" in choices(decoded_weights, a, b, out.array, 128)


@ct.kernel
def two_products(a, b, c, out):
    first = ct.mma(ct.load(a, (0, 0), (64, 128)), ct.load(b, (0, 0), (128, 64)), ct.zeros((64, 64), ct.float32))
    ct.store(out, (0, 0), ct.mma(first.astype(c.dtype), ct.load(c, (0, 0), (64, 128)), ct.zeros((64, 128), ct.float32)))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_chain_is_the_same_on_one_warp_group_and_on_two(launch, groups):
    a, b, c, out = integers((64, 128)), integers((128, 64)), integers((64, 128), seed=1), Output((64, 128))
    launch((1,), two_products.replace_hints(schedule=ct.Schedule(warp_groups=groups)), a, b, c, out.array)
    out.check(product(product(a, b).astype(bf16), c))


@ct.kernel
def two_ways(x, w, sums, out, steps, SIDE: ct.Constant[str]):
    """Each step's tile goes into a sum that the loop keeps, and into a product that only memory sees."""
    own = ct.load(w, (ct.bid(0), 0), (128, 64))
    acc = ct.zeros((128, 64), ct.float32)
    for j in range(steps):
        y = ct.load(x, (j, 0), (64, 64))
        p = ct.minimum(ct.maximum(ct.mma(own, y.transpose(), ct.zeros((128, 64), ct.float32)), 0), 4).astype(x.dtype)
        left, right = (p, own) if SIDE == "left" else (own, p)
        part = ct.mma(left.transpose(), right, ct.zeros((64, 64), ct.float32))
        acc = ct.mma(p, y, acc)
        sums.tiled_view((64, 64)).atomic_store_add((j, 0), part)
    ct.store(out, (ct.bid(0), 0), acc)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("schedule", [{}, {"cluster": 2}, {"warp_groups": 1}], ids=str)
def test_a_product_that_only_memory_sees_is_delayed(launch, side, schedule):
    kernel = two_ways.replace_hints(schedule=ct.Schedule(**schedule))
    x, w = (aligned(integers((rows, 64), bf16, rows, -1, 2)) for rows in (320, 640))
    for steps in 0, 1, 2, 5:
        sums, out = aligned(np.zeros((320, 64), np.float32)), Output((640, 64))
        args = x, w, sums, out.array, steps, side
        launch((5,), kernel, *args)
        p = product(w, x.T).clip(0, 4) * (np.arange(320) < 64 * steps)
        parts = product(p.T, w).reshape(5, 64, 64)
        np.testing.assert_array_equal(sums.reshape(5, 64, 64), parts if side == "left" else parts.swapaxes(1, 2))
        out.check(product(p, x))
    if not schedule:
        made = choices(kernel, *args)
        assert "is rotated" in made and "not persistent: the blocks that add" in made
        assert "spare warps send" in made and ct.compile(kernel, args, target="sm_90a").report.spill_bytes == 0
        assert ct.emulate((1,), kernel, args, target="sm_90a").total.bank_conflicts == 0
        assert "exchange: 2 slots" in str(ct.compile(kernel, args, target="sm_90a").report)


def dot(x, y):
    return ct.mma(x, y, ct.zeros((64, 64), ct.float32))


@ct.kernel
def cube(a, out):
    x = ct.load(a, (0, 0), (64, 64))
    square = dot(x, x)
    ct.store(out, (0, 0), dot(square.astype(x.dtype), x))


@pytest.mark.as_written
def test_the_report_tells_two_calls_of_a_helper_apart():
    report = ct.compile(cube, (integers((64, 64)), np.empty((64, 64), np.float32)), target="sm_90a").report
    product_line = dot.__code__.co_firstlineno + 1
    assert [line for line in report.choices if "product uses" in line] == [
        f"test_chains.py:{product_line}: the 64x64x64 product uses wgmma (called from test_chains.py:{call})"
        for call in (product_line + 6, product_line + 7)
    ]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_left_operand_outlives_a_step(launch, is_scaled):
    """Left to itself, ptxas 13.0 gives its registers to the operand of the second product, which has as many."""

    @ct.kernel(schedule=ct.Schedule(rotate=False))
    def chain(x, y, z, out):
        left = ct.load(x, (ct.bid(0), 0), (128, 64))
        left = left * 2 if is_scaled else left
        total = ct.zeros((128, 64), ct.float32)
        for j in range(y.shape[0] // 64):
            inner = ct.mma(left, ct.load(y, (j, 0), (64, 64)).transpose(), ct.zeros((128, 64), ct.float32))
            total = ct.mma(ct.maximum(inner, 0).astype(x.dtype), ct.load(z, (j, 0), (64, 64)), total)
        ct.store(out, (ct.bid(0), 0), total)

    x, y, z = np.random.default_rng(0).integers(-1, 2, (3, 256, 64)).astype(np.float16)
    out = np.zeros((256, 64), np.float32)
    launch((2,), chain, x, y, z, out)
    np.testing.assert_array_equal(out, np.maximum((1.0 + is_scaled) * x.astype(np.float32) @ y.T, 0) @ z)
    compiled = ct.compile(chain, (x, y, z, out), target="sm_90a")
    assert sass.kept_operands(*sass.disassembled(compiled.cubin)) == [True] * 4
