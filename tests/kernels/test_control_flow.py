"""Roles take the same steps on every path, so that no trip count or branch can hang them."""

import itertools

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Int, Output, aligned, assert_specialized, bf16, check_matmul, integers, matmul, product

DEPTH = 4  # of the ring of a 128x256x64 product


def steps(a, b, acc, first, stop, row=0):
    rows, columns = acc.shape
    for k in range(first, stop):
        x = ct.load(a, (row, k), (rows, 64), padding_mode=ZERO)
        acc = ct.mma(x, ct.load(b, (k, 0), (64, columns), padding_mode=ZERO), acc)
    return acc


def test_every_trip_count_from_the_extent(launch):
    for trips in range(2 * DEPTH + 2):
        a, b = aligned(integers((1152, 64 * trips))), aligned(integers((64 * trips, 256)))
        args = check_matmul(launch, a, b, (128, 256, 64), Output((1152, 256), bf16))
    assert assert_specialized(matmul, *args).channels[0].depth == DEPTH


@ct.kernel
def trips_by_block(a, b, c):
    acc = steps(a, b, ct.zeros((128, 256), ct.float32), 0, ct.bid(0) * 7 % (2 * DEPTH + 2))
    ct.store(c, (ct.bid(0), 0, 0), acc.astype(c.dtype)[None])


def test_every_trip_count_in_one_launch(launch):
    a, b, out = integers((128, 576)), integers((576, 256)), Output((20, 128, 256), bf16)
    launch((20,), trips_by_block, a, b, out.array)
    out.check([product(a[:, : 64 * (n * 7 % 10)], b[: 64 * (n * 7 % 10)]) for n in range(20)])
    assert not assert_specialized(trips_by_block, a, b, out.array).fallbacks


@ct.kernel
def constant_trips(a, b, c, TRIPS: Int):
    ct.store(c, (ct.bid(0), 0), steps(a, b, ct.zeros((128, 256), ct.float32), 0, TRIPS, ct.bid(0)).astype(c.dtype))


@pytest.mark.parametrize("trips", [0, 1, DEPTH - 1, DEPTH, DEPTH + 1, 2 * DEPTH + 1])
def test_constant_trip_counts(launch, trips):
    a, b, out = integers((512, 576)), integers((576, 256)), Output((512, 256), bf16)
    launch((4,), constant_trips, a, b, out.array, trips)
    out.check(product(a[:, : 64 * trips], b[: 64 * trips]))


@ct.kernel
def grouped_by_k(a, b, ends, c):
    start, stop = ct.load(ends, ct.bid(0), ()), ct.load(ends, ct.bid(0) + 1, ())
    acc = steps(
        a.slice(1, start, stop), b.slice(0, start, stop), ct.zeros((64, 64), ct.float32), 0, ct.cdiv(stop - start, 64)
    )
    ct.store(c, (ct.bid(0), 0, 0), acc[None])


@pytest.mark.parametrize("sizes", [(128, 0, 128), (0, 0, 0), (5, 131, 70)], ids=str)
def test_groups_along_the_sum_may_be_empty(launch, sizes):
    ends = np.cumsum((0, *sizes), dtype=np.int32)
    a, b, out = integers((256, 64)), integers((256, 64), seed=1), Output((3, 64, 64))
    launch((3,), grouped_by_k, a.T, b, ends, out.array)
    out.check([product(a[start:stop].T, b[start:stop]) for start, stop in itertools.pairwise(ends)])
    assert_specialized(grouped_by_k, a.T, b, ends, out.array)


@ct.kernel
def flagged(a, b, flags, c):
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(flags.shape[1]):
        if ct.load(flags, (ct.bid(0), k), ()):
            acc = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(b, (k, 0), (64, 128)), acc)
    ct.store(c, (ct.bid(0), 0, 0), acc[None])


def test_loads_and_products_under_a_loaded_flag(launch):
    a, b, out = integers((128, 896)), integers((896, 128)), Output((9, 128, 128))
    flags = np.array([[0] * 14, [1] * 14, [0, 1] * 7], np.int32).repeat(3, 0)
    launch((9,), flagged, a, b, flags, out.array)
    out.check([product(a * row.repeat(64), b) for row in flags])
    assert not assert_specialized(flagged, a, b, flags, out.array).fallbacks


@ct.kernel
def early_return(a, b, c):
    if ct.bid(0) % 3 == 1:
        return
    ct.store(c, (ct.bid(0), 0, 0), steps(a, b, ct.zeros((64, 64), ct.float32), 0, 3)[None])


def test_a_return_before_the_loop_keeps_the_roles(launch):
    a, b, out = integers((64, 192)), integers((192, 64)), Output((20, 64, 64))
    out.array[1::3] = 5
    launch((20,), early_return, a, b, out.array)
    out.check([np.full((64, 64), 5) if n % 3 == 1 else product(a, b) for n in range(20)])
    assert not assert_specialized(early_return, a, b, out.array).fallbacks


@ct.kernel
def either_loop(a, b, flags, c):
    acc = ct.zeros((128, 128), ct.float32)
    if ct.load(flags, ct.bid(0), ()):
        acc = steps(a, b, acc, 0, a.shape[1] // 64)
    else:
        acc = steps(a, b, acc, 1, 3)
        acc = -acc
    ct.store(c, (ct.bid(0), 0, 0), acc[None])


def test_loops_on_both_sides_of_a_branch_keep_the_roles(launch):
    a, b, out = integers((128, 448)), integers((448, 128)), Output((10, 128, 128))
    flags = np.array([0, 1, 1, 1, 0, 0, 0, 1, 0, 1], np.int32)
    launch((10,), either_loop, a, b, flags, out.array)
    out.check([product(a, b) if flag else -product(a[:, 64:192], b[64:192]) for flag in flags])
    assert_specialized(either_loop, a, b, flags, out.array)


@ct.kernel
def until_large(a, b, c):
    acc, k = ct.zeros((64, 64), ct.float32), 0
    while ct.max(acc) < 200:
        acc, k = steps(a, b, acc, k, k + 1), k + 1
    ct.store(c, (0, 0), acc)


def test_a_while_that_stops_on_a_computed_value(launch):
    a, b, out = np.ones((64, 640), bf16), np.ones((640, 64), bf16), Output((64, 64))
    launch((1,), until_large, a, b, out.array)
    out.check(np.full((64, 64), 256))
    assert "depends on the mma" in str(ct.compile(until_large, (a, b, out.array)).report)


@ct.kernel
def loops_in_a_row_and_nested(a, b, c):
    acc, k = steps(a, b, ct.zeros((128, 64), ct.float32), 0, ct.bid(0) % 3), ct.bid(0) % 3
    while k < 9:
        acc, k = steps(a, b, acc, k, min(k + 4, 9)), k + 4
    ct.store(c, (ct.bid(0), 0, 0), acc[None])


def test_two_loops_in_a_row_and_one_inside_a_while(launch):
    a, b, out = integers((128, 576)), integers((576, 64)), Output((10, 128, 64))
    launch((10,), loops_in_a_row_and_nested, a, b, out.array)
    out.check([product(a, b)] * 10)
    assert not assert_specialized(loops_in_a_row_and_nested, a, b, out.array).fallbacks


@ct.kernel
def attention(q, k, v, out, query_ends, key_ends, CAUSAL: ct.Constant[bool]):
    """Packed sequences. The causal mask is aligned at the end, and a row with no key gives zeros."""
    n, i = ct.bid(1), ct.bid(0)
    q, out = tuple(
        x.slice(0, ct.load(query_ends, n, ()), ct.load(query_ends, n + 1, ())) for x in ct.static_iter((q, out))
    )
    k, v = tuple(x.slice(0, ct.load(key_ends, n, ()), ct.load(key_ends, n + 1, ())) for x in ct.static_iter((k, v)))
    if i * 128 >= q.shape[0]:
        return
    queries = ct.load(q, (i, 0), (128, 64), padding_mode=ZERO)
    last = (i * 128 + ct.arange(128, dtype=ct.int32) + k.shape[0] - q.shape[0])[:, None]
    peak, weight = ct.full((128, 1), -1e30, ct.float32), ct.zeros((128, 1), ct.float32)
    acc = ct.zeros((128, 64), ct.float32)
    for j in range(ct.cdiv(k.shape[0], 64)):
        keys = ct.load(k, (0, j), (64, 64), order=(1, 0), padding_mode=ZERO)
        scores = ct.mma(queries, keys, ct.zeros((128, 64), ct.float32)) / 16
        at = (j * 64 + ct.arange(64, dtype=ct.int32))[None, :]
        scores = ct.where(at <= last if CAUSAL else at < k.shape[0], scores, -float("inf"))
        higher = max(peak, ct.max(scores, 1, keepdims=True))
        p, fade = ct.exp(scores - higher), ct.exp(peak - higher)
        peak, weight = higher, weight * fade + ct.sum(p, 1, keepdims=True)
        acc = ct.mma(p.astype(v.dtype), ct.load(v, (j, 0), (64, 64), padding_mode=ZERO), acc * fade)
    ct.store(out, (i, 0), acc / ct.where(weight > 0, weight, 1))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_attention_with_empty_sequences(launch, backend, causal):
    query_ends, key_ends = np.cumsum([[0, 130, 0, 40, 128, 200], [0, 200, 70, 0, 64, 48]], 1, dtype=np.int32)
    q, k, v = integers((498, 64)), integers((462, 64)), integers((462, 64), seed=1)
    k[key_ends[-1] :] = v[key_ends[-1] :] = np.nan
    expected = np.zeros(q.shape)
    for n in range(5):
        rows, keys = slice(*query_ends[n : n + 2]), slice(*key_ends[n : n + 2])
        p = np.exp(product(q[rows], k[keys].T) / 16)
        p = np.tril(p, p.shape[1] - p.shape[0]) if causal else p
        expected[rows] = product(p, v[keys]) / np.maximum(p.sum(1, keepdims=True), 1e-30)

    results = set()
    for _ in range(100 if backend == "gpu" else 1):
        out = Output(q.shape)
        launch((2, 5), attention, q, k, v, out.array, query_ends, key_ends, causal)
        results.add(out.array.tobytes())
    out.check(expected, 5e-3)
    assert len(results) == 1
    assert_specialized(attention, q, k, v, out.array, query_ends, key_ends, causal)
