"""Waits, fences and releases follow from dataflow. The emulator reports a race even where the values come out right."""

import numpy as np
import pytest

import hocket as ct

from .support import Int, Output, assert_specialized, bf16, integers, product


@pytest.fixture
def rounds(backend):
    """Seeds, and a number of blocks that gives every resident block several."""
    return (range(20), 500) if backend == "gpu" else (range(1), 10)


@ct.kernel
def sum_tiles(a, c):
    total = ct.zeros((64,), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        total += ct.sum(ct.load(a, (ct.bid(0), k), (64, 64)).astype(ct.float32), 1)
    ct.store(c, ct.bid(0), total)


def test_a_loop_that_only_sums_each_tile(launch, rounds):
    seeds, blocks = rounds
    for seed in seeds:
        a, out = integers((64 * blocks, 576), seed=seed), Output((64 * blocks,))
        launch((blocks,), sum_tiles, a, out.array)
        out.check(a.astype(np.float64).sum(1))


@ct.kernel
def sum_and_multiply(a, c, SUM_FIRST: ct.Constant[bool]):
    acc, total = ct.zeros((64, 64), ct.float32), ct.zeros((1, 64), ct.float32)
    for k in range(a.shape[1] // 32):
        x = ct.load(a, (ct.bid(0), k, 0), (1, 32, 64)).reshape((32, 64))
        if SUM_FIRST:
            total += ct.sum(x.astype(ct.float32), 0, keepdims=True)
        acc = ct.mma(x.transpose(), x, acc)
        if not SUM_FIRST:
            total += ct.sum(x.astype(ct.float32), 0, keepdims=True)
    ct.store(c, (ct.bid(0), 0, 0), (acc + total)[None])


@pytest.mark.parametrize("sum_first", [False, True])
def test_a_slot_is_held_for_both_its_readers(launch, rounds, sum_first):
    seeds, blocks = rounds
    for seed in seeds:
        a, out = integers((blocks, 320, 64), seed=seed), Output((blocks, 64, 64))
        launch((blocks,), sum_and_multiply, a, out.array, sum_first)
        out.check(product(a.swapaxes(1, 2), a) + a.astype(np.float64).sum(1, keepdims=True))
    assert_specialized(sum_and_multiply, a, out.array, sum_first)


@ct.kernel
def dequantized(a, scales, b, c):
    acc = ct.zeros((128, 64), ct.float32)
    for k in range(8):
        x = ct.load(a, (ct.bid(0), k), (128, 64)).astype(ct.bfloat16) * ct.load(scales, (ct.bid(0), k), (128, 1))
        acc = ct.mma(x, ct.load(b, (k, 0), (64, 64)), acc)
    ct.store(c, (ct.bid(0), 0), acc)


def test_a_register_operand_outlives_its_product(launch, rounds):
    seeds, blocks = rounds
    for seed in seeds[:5]:
        a, scales = integers((128 * blocks, 512), np.int8, seed), integers((128 * blocks, 8), seed=seed)
        b, out = integers((512, 64)), Output((128 * blocks, 64))
        launch((blocks,), dequantized, a, scales, b, out.array)
        out.check(product(a * scales.astype(np.float32).repeat(64, 1), b))
    assert_specialized(dequantized, a, scales, b, out.array)


@ct.kernel
def through_scratch(a, b, scratch, c):
    n, zeros = ct.bid(0), ct.zeros((128, 64), ct.float32)
    for k in range(2):
        hidden = ct.mma(ct.load(a, (n, 0), (128, 32)), ct.load(b, (0, k), (32, 64)), zeros)
        ct.store(scratch, (n, k), hidden.astype(scratch.dtype))
    total = ct.zeros((128, 128), ct.float32)
    for _ in range(2):
        total += ct.load(scratch, (0, n), (128, 128), order="F")
    ct.store(c, (n, 0), total)


def test_later_loads_see_a_blocks_own_stores(launch, rounds):
    seeds, blocks = rounds
    for seed in seeds:
        a, b = integers((128 * blocks, 32), seed=seed), integers((32, 128))
        scratch, out = np.full((128 * blocks, 128), np.nan, bf16), Output((128 * blocks, 128))
        launch((blocks,), through_scratch, a, b, scratch, out.array)
        out.check(2 * product(a, b).reshape(blocks, 128, 128).swapaxes(1, 2).reshape(-1, 128))
    assert "the store to `scratch` uses TMA" in str(assert_specialized(through_scratch, a, b, scratch, out.array))


@ct.kernel
def shift(source, destination, TILE: Int):
    for _ in range(3):
        ct.store(destination, (ct.bid(0), 0), ct.load(source, (ct.bid(0), 0), (1, TILE)) + 1)


@pytest.mark.parametrize("by", [0, 700])
def test_overlapping_arguments_keep_program_order(launch, rounds, by):
    x = integers((rounds[1], 4096 + by), np.int32, high=1000)
    expected = x.copy()
    for _ in range(3):
        expected[:, by:] = expected[:, :4096] + 1
    launch((len(x),), shift, x[:, :4096], x[:, by:], 4096)
    np.testing.assert_array_equal(x, expected)


def test_an_array_and_its_reverse_keep_program_order(launch, rounds):
    x = integers((rounds[1], 4096), np.int32, high=1000)
    expected = x[:, ::-1] + 3
    launch((len(x),), shift, x, x[:, ::-1], 4096)
    np.testing.assert_array_equal(x, expected)


@ct.kernel
def square_in_place(x):
    for _ in range(2):
        tile = ct.load(x, (ct.bid(0), 0), (64, 64))
        ct.store(x, (ct.bid(0), 0), ct.mma(tile, tile, ct.zeros((64, 64), ct.float32)).astype(x.dtype))


def test_a_load_does_not_run_ahead_of_a_store(launch):
    x = np.concatenate([np.eye(64)[np.random.default_rng(n).permutation(64)] for n in range(5)]).astype(bf16)
    expected = np.linalg.matrix_power(x.reshape(5, 64, 64).astype(np.float64), 4)
    launch((5,), square_in_place, x)
    np.testing.assert_array_equal(x.astype(np.float64), expected.reshape(-1, 64))
    assert "the kernel writes that array" in str(ct.compile(square_in_place, (x,)).report)


@ct.kernel
def powers_in_place(x, steps):
    """Each round reads what the last has stored, and how many steps it has left for this one."""
    block = ct.bid(0)
    for _ in range(3):
        count = ct.load(steps, block, ())
        total = ct.zeros((64, 64), ct.float32)
        for k in range(count):
            total = ct.mma(ct.load(x, (block, k), (64, 64)), ct.load(x, (block, 0), (64, 64)), total)
        ct.store(x, (block, 0), total.astype(x.dtype))
        ct.store(steps, block, count - 1)


@pytest.mark.parametrize("is_read", [False, True])
def test_the_producer_draws_tickets_that_nothing_else_touches(launch, is_read):
    @ct.kernel
    def queued(a, b, out, counter, seen):
        tile = ct.bid(0)
        while tile < ct.num_tiles(a, 0, (64, 64)):
            acc = ct.zeros((64, 64), ct.float32)
            for k in range(ct.num_tiles(a, 1, (64, 64))):
                acc = ct.mma(ct.load(a, (tile, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
            ct.store(out, (tile, 0), acc)
            tile = ct.num_blocks(0) + ct.atomic_add(counter, 0, 1, memory_order=ct.MemoryOrder.RELAXED)
            if is_read:
                ct.store(
                    seen,
                    ct.bid(0),
                    ct.load(counter, 0, (), memory_order=ct.MemoryOrder.RELAXED, memory_scope=ct.MemoryScope.DEVICE),
                )

    a, b, out, counter = integers((320, 128)), integers((128, 64)), Output((320, 64)), np.zeros(1, np.int32)
    arguments = a, b, out.array, counter, np.zeros(2, np.int32)
    launch((2,), queued, *arguments)
    out.check(a.astype(np.float32) @ b.astype(np.float32))
    assert counter == 5
    producer = ct.compile(queued, arguments, target="sm_90a").explicit.partition("producer")[2]
    assert ("atomic_add" in producer) != is_read


def test_loads_run_ahead_within_a_loop_that_writes_nothing(launch, rounds):
    rows = np.random.default_rng(0).permuted(np.tile(np.arange(64), (rounds[1], 3, 1)), axis=-1)
    tiles, steps = np.eye(64)[rows], np.full(rounds[1], 3, np.int32)
    x = tiles.transpose(0, 2, 1, 3).reshape(-1, 192).astype(bf16)
    assert_specialized(powers_in_place, x, steps)
    launch((len(steps),), powers_in_place, x, steps)
    for count in 3, 2, 1:
        tiles[:, 0] = (tiles[:, :count].sum(1) @ tiles[:, 0]).astype(bf16)
    np.testing.assert_array_equal(x[:, :64].astype(np.float64), tiles[:, 0].reshape(-1, 64))


@ct.kernel
def split_sum(a, b, lock, c):
    k = ct.bid(0)
    part = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), ct.zeros((64, 64), ct.float32))
    while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) != 0:
        pass
    ct.store(c, (0, 0), ct.load(c, (0, 0), (64, 64)) + part)
    ct.atomic_xchg(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE)


def test_blocks_that_share_a_lock_are_not_made_persistent(launch, rounds):
    blocks = rounds[1]
    a, b, out = integers((64, 64 * blocks)), integers((64 * blocks, 64)), Output((64, 64))
    lock, out.array[...] = np.zeros(1, np.int32), 0
    launch((blocks,), split_sum, a, b, lock, out.array)
    out.check(product(a, b))
    assert "not persistent" in str(assert_specialized(split_sum, a, b, lock, out.array))


@ct.kernel
def two_parts(a, out, steps, GAP: Int, STEP: Int):
    """Each step stores two tiles of 64 x 64 elements, at offsets into raw memory."""
    lanes, acc = ct.arange(64, dtype=ct.int64), ct.zeros((64, 64), ct.float32)
    for step in range(steps):
        acc = ct.mma(ct.load(a, (0, 0), (64, 64)), ct.load(a, (step, 0), (64, 64)), acc)
        places = step.astype(ct.int64) * STEP + lanes[:, None] * 64 + lanes[None, :]
        out.get_raw_memory().store_offset(places, acc)
        out.get_raw_memory().store_offset(places + GAP, acc + 1)


@pytest.mark.parametrize(("gap", "step"), [(4096, 8192), (2048, 8192), (4096, 4096), (6144, 8192), (4096, 0)])
def test_stores_to_parts_of_a_record_keep_their_order_where_they_meet(launch, gap, step):
    a, out = integers((192, 64)), np.zeros(1 << 15, np.float32)
    expected, acc = out.copy(), 0
    for i in range(3):
        acc = acc + product(a[:64], a[64 * i : 64 * i + 64]).ravel()
        expected[i * step :][:4096], expected[i * step + gap :][:4096] = acc, acc + 1
    launch((1,), two_parts, a, out, 3, gap, step)
    np.testing.assert_array_equal(out, expected)
    if step == 0:
        assert "fence.proxy.async.global" not in ct.compile(two_parts, (a, out, 3, gap, step), target="sm_90a").ptx


@ct.kernel
def scattered_by_offsets(a, rows, out):
    acc = ct.zeros((128, 128), ct.float32)
    for step in range(a.shape[1] // 64):
        x = ct.load(a, (0, step), (128, 64))
        acc = ct.mma(x, x.transpose(), acc)
    places = ct.load(rows, 0, 128).astype(ct.int64)[:, None] * 128 + ct.arange(128, dtype=ct.int64)[None, :]
    out.get_raw_memory().store_offset(places, acc.astype(ct.bfloat16))


def test_the_offsets_of_a_scatter_do_not_pass_through_shared_memory(launch):
    a, rows = integers((128, 64), low=-1, high=2), np.random.default_rng(0).permutation(128).astype(np.int32)
    launch((1,), scattered_by_offsets, a, rows, out := np.zeros((128, 128), bf16))
    np.testing.assert_array_equal(out[rows], product(a, a.T))
    assert ct.compile(scattered_by_offsets, (a, rows, out), target="sm_90a").ptx.count("bar.sync") < 12
