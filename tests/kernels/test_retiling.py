"""Tiles that do not suit the hardware are cut, padded or swapped, and give the same values."""

import numpy as np
import pytest

import hocket as ct

from ..checker.support import generate_code
from .support import ZERO, Int, Output, aligned, assert_specialized, check_matmul, integers, matmul, product


def assert_fits(kernel, *args):
    """What `assert_specialized` asks, as far as that can be seen without ptxas."""
    generated = generate_code(kernel, args, "sm_90a")
    assert " wgmma " in generated.machine and "mma_sync" not in generated.machine
    assert generated.machine.count(" role ") > 1 and generated.verdict == "proved"


def test_an_accumulator_too_large_for_registers_is_cut_into_rounds(launch):
    args = check_matmul(launch, aligned(integers((272, 80))), aligned(integers((80, 272))), (256, 256, 32))
    assert "an axis of 256 is cut into 2 rounds of 128" in str(assert_specialized(matmul, *args))


@pytest.mark.parametrize("tiles", [(128, 512, 128), (512, 128, 128), (512, 512, 512), (128, 128, 512)])
def test_a_product_of_large_tiles_keeps_its_roles(tiles):
    a = aligned(integers((64, 64)))
    assert_fits(matmul, a, a, a.copy(), *tiles)


def test_a_product_that_is_stored_transposed_is_computed_so(launch):
    a, b, out = aligned(integers((144, 80))), aligned(integers((80, 272))), Output((272, 144))
    launch((2, 2), matmul, a, b, out.array.T, 128, 256, 64)
    out.check(product(a, b).T)
    assert "the 256x128x64 product uses wgmma" in str(assert_specialized(matmul, a, b, out.array.T, 128, 256, 64))


@ct.kernel
def attend(queries, keys, values, out, ROWS: Int, KEYS: Int, SIZE: Int, STOPS: ct.Constant[bool]):
    q = ct.load(queries, (ct.bid(0), 0), (ROWS, SIZE), padding_mode=ZERO)
    peak, mass = ct.full((ROWS, 1), -1e30, ct.float32), ct.zeros((ROWS, 1), ct.float32)
    total = ct.zeros((ROWS, SIZE), ct.float32)
    rows = ct.bid(0) * ROWS + ct.arange(ROWS, dtype=ct.int32)[:, None]
    for j in range(ct.cdiv((ct.bid(0) + 1) * ROWS if STOPS else keys.shape[0], KEYS)):
        k = ct.load(keys, (j, 0), (KEYS, SIZE), padding_mode=ZERO)
        scores = ct.mma(q, k.transpose(), ct.zeros((ROWS, KEYS), ct.float32))
        scores = ct.where(j * KEYS + ct.arange(KEYS, dtype=ct.int32)[None, :] <= rows, scores, -1e30)
        higher = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
        weights, fade = ct.exp2(scores - higher), ct.exp2(peak - higher)
        mass, peak = mass * fade + ct.sum(weights, 1, keepdims=True), higher
        v = ct.load(values, (j, 0), (KEYS, SIZE), padding_mode=ZERO)
        total = ct.mma(weights.astype(v.dtype), v, total * fade)
    ct.store(out, (ct.bid(0), 0), (total / mass).astype(out.dtype))


@pytest.mark.parametrize(("rows", "keys"), [(256, 128), (128, 512)])
def test_attention_is_cut_along_rows_or_keys(launch, rows, keys):
    q, k, v = (integers((200, 128), seed=seed, low=-1, high=2) for seed in range(3))
    out = Output((200, 128))
    launch((ct.cdiv(200, rows),), attend, q, k, v, out.array, rows, keys, 128, False)
    weights = np.tril(np.exp2(product(q, k.T)))
    out.check(product(weights, v) / weights.sum(1, keepdims=True), 1e-5)
    report = ct.compile(attend, (q, k, v, out.array, rows, keys, 128, False), target="sm_90a").report
    assert f"an axis of {max(rows, keys)} is cut" in str(report) and not report.notes
    assert report.roles and report.spill_bytes < 128, str(report)


def test_many_rounds_of_an_uneven_loop_are_divided_over_a_pair(launch):
    q, k, v = (integers((600, 128), seed=seed, low=-1, high=2) for seed in range(3))
    out = Output((600, 128))
    launch((2,), attend, q, k, v, out.array, 512, 128, 128, True)
    weights = np.tril(np.exp2(product(q, k.T)))
    out.check(product(weights, v) / weights.sum(1, keepdims=True), 1e-5)
    report = ct.compile(attend, (q, k, v, out.array, 512, 128, 128, True), target="sm_90a").report
    assert "512 is divided over a cluster of 2 blocks, and an axis of 256 is cut into 2 rounds" in str(report)


@ct.kernel
def project_and_return(probe, table, out, WIDTH: Int, DEPTH: Int, STEP: Int):
    columns = ct.load(probe, (0, ct.bid(0)), (DEPTH, WIDTH))
    total = ct.zeros((DEPTH, WIDTH), ct.float32)
    for i in range(ct.cdiv(table.shape[0], STEP)):
        rows = ct.load(table, (i, 0), (STEP, DEPTH), padding_mode=ZERO)
        signs = ct.where(ct.mma(rows, columns, ct.zeros((STEP, WIDTH), ct.float32)) > 0, 1, -1)
        again = ct.load(table, (i, 0), (STEP, DEPTH), padding_mode=ZERO)
        total = ct.mma(again.transpose(), signs.astype(rows.dtype), total)
    ct.store(out, (0, ct.bid(0)), total)


@pytest.mark.parametrize(
    ("tiles", "change"), [((16, 512, 128), "128 is cut into 2 steps of 64"), ((4, 128, 64), "4 is padded to 8")]
)
def test_a_chain_gets_wgmma_with_a_wide_step_or_few_columns(launch, tiles, change):
    width, depth, _ = tiles
    probe, table, out = aligned(integers((depth, 2 * width))), integers((200, depth)), Output((depth, 2 * width))
    launch((2,), project_and_return, probe, table, out.array, *tiles)
    out.check(product(table.T, np.where(product(table, probe) > 0, 1, -1)))
    assert change in str(assert_specialized(project_and_return, probe, table, out.array, *tiles))


@ct.kernel
def reciprocal_product(a, b, out):
    ct.store(out, (0, 0), ct.matmul(1 / ct.load(a, (0, 0), (20, 12)), ct.load(b, (0, 0), (12, 7))).astype(out.dtype))


def test_padding_reads_and_writes_nothing_beside_the_tile_and_makes_no_nan(launch):
    a, b, out = np.full((32, 16), np.nan, np.float16), np.full((16, 8), np.inf, np.float16), Output((32, 8))
    a[:20, :12], b[:12, :7] = 2.0 ** integers((20, 12), np.int32), integers((12, 7), np.float16)
    out.array[...] = expected = np.zeros((32, 8))
    launch((1,), reciprocal_product, a, b, out.array)
    expected[:20, :7] = product(1 / a[:20, :12], b[:12, :7])
    out.check(expected)
    assert "mma_sync" in generate_code(reciprocal_product, (a, b, out.array), "sm_90a").machine


@ct.kernel
def softmax(x, y, N: Int):
    row = ct.load(x, ct.bid(0), N)
    weights = ct.exp(row - ct.max(row))
    ct.store(y, ct.bid(0), weights / ct.sum(weights))


@pytest.mark.parametrize(("length", "threads"), [(1000, 64), (1024, 64), (50257, 256)])
def test_a_softmax_of_any_length_fills_its_lanes_and_does_not_spill(launch, length, threads):
    x, y = integers((2, length), np.float32), Output((2 * length,))
    launch((2,), softmax, x.ravel(), y.array, length)
    y.check((np.exp(x) / np.exp(x).sum(1, keepdims=True, dtype=np.float64)).ravel(), 1e-6)
    report = ct.compile(softmax, (x.ravel(), y.array, length), target="sm_80").report
    assert (report.threads, report.spill_bytes) == (threads, 0)


@ct.kernel
def extremes(x, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 37))
    found = ct.max(row), ct.min(row), ct.sum(row), ct.prod(row), ct.argmax(row), ct.argmin(row)
    for i, value in ct.static_iter(enumerate(found)):
        ct.store(out, (ct.bid(0), i), value.astype(ct.float32))


def test_padded_reductions_pass_over_their_padding(launch):
    x = np.repeat(np.float32([[np.nan], [-np.inf], [np.inf], [-0.0], [-1], [1]]), 40, 1)
    x[4:, 36], x[:, 37:] = (-2, 2), 9
    out = np.zeros((6, 6), np.float32)
    launch((6,), extremes, x, out)
    rows = x[:, :37]
    np.testing.assert_array_equal(out[:, :4].T, [f(rows, 1) for f in (np.max, np.min, np.sum, np.prod)])
    np.testing.assert_array_equal(out[1:, 4:].T, [rows[1:].argmax(1), rows[1:].argmin(1)])
    assert np.signbit(out[3, 2])


def digits_of(words):
    return (words[:, :, None] >> 4 * ct.arange(8, dtype=ct.int32) & 15).reshape((words.shape[0], 256))


@ct.kernel
def packed_product(x, packed, zeros, scales, out):
    total = ct.zeros((128, 256), ct.float32)
    for k in range(x.shape[1] // 128):
        digits = digits_of(ct.load(packed, (k, 0), (128, 32))) - digits_of(ct.load(zeros, (k, 0), (1, 32)))
        weights = digits.astype(x.dtype) * ct.load(scales, (k, 0), (1, 256))
        total = ct.mma(ct.load(x, (0, k), (128, 128)), weights, total)
    ct.store(out, (0, 0), total)


def test_a_computed_right_operand_becomes_the_left_where_a_relay_would_spill(launch):
    x, scales, out = integers((128, 256), np.float16), integers((2, 256), np.float16), Output((128, 256))
    packed, zeros = (integers((rows, 32), np.int32, low=-(2**31), high=2**31) for rows in (256, 2))
    launch((1,), packed_product, x, packed, zeros, scales, out.array)
    digits, offsets = ((words[:, :, None] >> 4 * np.arange(8) & 15).reshape(-1, 256) for words in (packed, zeros))
    out.check(product(x, (digits - offsets.repeat(128, 0)) * scales.repeat(128, 0)))
    report = assert_specialized(packed_product, x, packed, zeros, scales, out.array)
    assert "is computed transposed" in str(report) and len(report.roles) == 2
