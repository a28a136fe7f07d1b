"""What ends one tile runs under the products of the next, in whatever loop repeats the tiles."""

import time

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Output, aligned, assert_specialized, bf16, check_matmul, integers, matmul, product

DEFERRED = "the store is deferred"


@pytest.mark.parametrize("steps", [0, 1, 3, 5])
def test_a_deferred_store_ends_however_few_steps_follow(launch, steps):
    """Each tile has four boxes to send, and each resident block has two or three tiles."""
    a, b, out = integers((500, 64 * steps + 64)), integers((64 * steps + 64, 272)), Output((500, 272), bf16)

    @ct.kernel
    def kernel(a, b, c, steps):
        acc = ct.ones((128, 256), ct.float32)
        for k in range(steps):
            x = ct.load(a, (ct.bid(0), k), (128, 64), padding_mode=ZERO)
            acc = ct.mma(x, ct.load(b, (k, ct.bid(1)), (64, 256), padding_mode=ZERO), acc)
        ct.store(c, (ct.bid(0), ct.bid(1)), acc.astype(ct.bfloat16))

    launch((4, 2), kernel, a, b, out.array, steps)
    out.check(product(a[:, :-64], b[:-64]) + 1)
    assert DEFERRED in str(assert_specialized(kernel, a, b, out.array, steps))


@pytest.mark.backends("emulator", "gpu")
def test_an_odd_tile_leaves_in_few_boxes_and_makes_room_for_a_fourth_slot(launch):
    """Each warp has 34 parts, which make 10 boxes. Most are held, and go in every other step."""
    a, b, out = integers((256, 1408)), integers((400, 1408)).T, Output((400, 256), bf16)
    args = a, b, out.array.T, 256, 136, 64
    launch((1, 3), matmul, *args)
    out.check(product(a, b).T)
    report = assert_specialized(matmul, *args)
    assert DEFERRED in str(report) and [channel.depth for channel in report.channels] == [4]
    assert ct.compile(matmul, args, target="sm_90a").cuda.count("hk::tma_store<") <= 2 * 10


def test_a_deferred_store_ends_where_tiles_differ_in_their_steps(launch):
    a, b, out = integers((896, 128)), integers((128, 256)), Output((896, 256), bf16)

    @ct.kernel
    def kernel(a, b, c):
        acc = ct.ones((128, 256), ct.float32)
        for k in range(ct.bid(0) % 3):
            acc = ct.mma(ct.load(a, (ct.bid(0), k), (128, 64)), ct.load(b, (k, 0), (64, 256)), acc)
        ct.store(c, (ct.bid(0), 0), acc.astype(ct.bfloat16))

    launch((7,), kernel, a, b, out.array)
    out.check(product(a * (np.arange(128) // 64 < np.arange(896)[:, None] // 128 % 3), b) + 1)
    assert DEFERRED in str(assert_specialized(kernel, a, b, out.array))


def test_a_store_is_deferred_from_round_to_round_of_a_cut(launch):
    a, b, out = integers((600, 80)), integers((80, 528)), Output((600, 528), bf16)
    args = check_matmul(launch, a, b, (256, 512, 64), out)
    assert DEFERRED in str(assert_specialized(matmul, *args))


@pytest.mark.parametrize("cluster", [1, 2])
def test_a_tile_that_is_left_out_passes_on_what_is_held(launch, cluster):
    """Seven tiles make an odd grid, whose last pair has a block that stores nothing."""
    a, b, out = integers((896, 128)), integers((128, 128)), Output((896, 128), bf16)

    @ct.kernel(schedule=ct.Schedule(cluster=cluster))
    def kernel(a, b, c, skipped):
        if cluster == 1 and skipped >> ct.bid(0) & 1 == 1:
            return
        acc = ct.zeros((128, 128), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            acc = ct.mma(ct.load(a, (ct.bid(0), k), (128, 64)), ct.load(b, (k, 0), (64, 128)), acc)
        ct.store(c, (ct.bid(0), 0), acc.astype(ct.bfloat16))

    for skipped in 0b0001010, 0b1110000:
        out.array[...] = 7
        launch((7,), kernel, a, b, out.array, skipped)
        is_skipped = (cluster == 1) & (skipped >> np.arange(896)[:, None] // 128 & 1 == 1)
        out.check(np.where(is_skipped, 7, product(a, b)))
    assert DEFERRED in str(assert_specialized(kernel, a, b, out.array, skipped))


@ct.kernel
def own_loop(a, b, bias, c, d, REREAD: ct.Constant[bool]):
    for i in range(ct.bid(0), ct.cdiv(a.shape[0], 128), ct.num_blocks(0)):
        acc = ct.load(c, (i - 1, 0), (128, 64), padding_mode=ZERO) if REREAD else ct.zeros((128, 64), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            acc = ct.mma(ct.load(a, (i, k), (128, 64), padding_mode=ZERO), ct.load(b, (k, 0), (64, 64)), acc)
        acc += ct.load(bias, (0, 0), (1, 64))
        ct.store(c, (i, 0), acc)
        ct.store(d, (i, 0), (-acc).astype(ct.bfloat16))


@pytest.mark.parametrize("reread", [False, True])
def test_a_loop_of_the_user_defers_unless_it_reads_what_it_stored(launch, reread):
    a, b, bias = integers((384, 128)), integers((128, 64)), integers((1, 64), np.float32)
    c, d = Output((384, 64)), Output((384, 64), bf16)
    arguments = a, b, bias, c.array, d.array, reread
    launch((1,), own_loop.replace_hints(schedule=ct.Schedule(persistent=False)), *arguments)
    tiles = (product(a, b) + bias).reshape(3, 128, 64)
    expected = (tiles.cumsum(0) if reread else tiles).reshape(384, 64)
    c.check(expected)
    d.check(-expected)
    report = assert_specialized(own_loop.replace_hints(schedule=ct.Schedule(persistent=False)), *arguments)
    assert (DEFERRED in str(report)) != reread


@pytest.mark.as_written
def test_no_store_is_deferred_without_registers_or_against_a_hint():
    a = aligned(integers((256, 256)))
    assert DEFERRED in str(assert_specialized(matmul, a, a, a.copy(), 128, 256, 64))
    assert DEFERRED not in str(assert_specialized(matmul, a, a, a.astype(np.float32), 128, 256, 64))
    hinted = matmul.replace_hints(schedule=ct.Schedule(defer_stores=False))
    assert DEFERRED not in str(assert_specialized(hinted, a, a, a.copy(), 128, 256, 64))


def test_the_loads_of_an_epilogue_start_before_the_last_wait():
    a = integers((128, 64))
    arguments = a, a, np.zeros((1, 64), np.float32), a.astype(np.float32), a.copy(), False
    cuda = ct.compile(own_loop, arguments, target="sm_90a").cuda
    assert cuda.rindex("hk::mma_commit") < cuda.rindex("hk::load_global") < cuda.rindex("hk::mma_wait<0>")


@pytest.mark.parametrize("gap", [32, 63, 64, 100])
def test_stores_wait_for_each_other_only_if_they_overlap(launch, gap):
    @ct.kernel
    def twice(out, first):
        ct.store_at(out, (0, first), ct.full((32, 64), 1, ct.float32))
        ct.store_at(out, (0, first + gap), ct.full((32, 64), 2, ct.float32))

    out, expected = np.zeros((32, 200), np.float32), np.zeros((32, 200))
    launch((1,), twice, out, 3)
    expected[:, 3:67], expected[:, 3 + gap : 67 + gap] = 1, 2
    np.testing.assert_array_equal(out, expected)
    assert ("bar.sync" in ct.compile(twice, (out, 3)).ptx) == (gap < 64)


@pytest.mark.as_written
def test_a_pair_of_blocks_that_defer_their_stores_is_proved_quickly():
    """Each block holds any number of its 15 boxes, and the proof need not tell those states apart."""

    def seconds(cluster):
        @ct.kernel(schedule=ct.Schedule(cluster=cluster))
        def kernel(a, b, c):
            acc = ct.zeros((128, 240), ct.float32)
            for k in range(ct.cdiv(a.shape[1], 64)):
                acc = ct.mma(ct.load(a, (ct.bid(0), k), (128, 64)), ct.load(b, (0, k), (240, 64)).transpose(), acc)
            ct.store(c, (ct.bid(0), 0), acc.astype(ct.bfloat16))

        arguments = integers((896, 128)), integers((240, 128)), integers((896, 240))
        assert DEFERRED in str(assert_specialized(kernel, *arguments))
        start = time.process_time()
        ct.compile(kernel, arguments, target="sm_90a")  # NVRTC's part is in the cache
        return time.process_time() - start

    assert seconds(2) < 100 * seconds(1)


def test_a_store_is_deferred_into_a_loop_that_only_one_role_runs(launch):
    """The other consumer has the same choices of what to send, but makes them at other times."""

    @ct.kernel(schedule=ct.Schedule(ping_pong=True))
    def kernel(a, c, steps):
        acc, ones = ct.ones((64, 32), ct.float32), ct.ones((64, 32), ct.bfloat16)
        for _ in range(4):
            acc = ct.mma(ct.ones((64, 64), ct.bfloat16), ones, acc)
        for k in range(steps):
            acc = ct.mma(ct.load(a, (ct.bid(0), k), (64, 64)), ones, acc)
        ct.store(c, (ct.bid(0), 0), acc)

    a, out = integers((704, 128)), Output((704, 32))
    launch((11,), kernel, a, out.array, 2)
    out.check(257 + product(a, np.ones((128, 32))))
    report = ct.compile(kernel, (a, out.array, 2), target="sm_90a").report
    assert DEFERRED in str(report) and len(report.roles) == 3 and report.verdict == "proved"


@pytest.mark.parametrize(("columns", "commits"), [(48, 1), (96, 1), (160, 3)])
def test_narrow_boxes_share_a_staging_buffer_and_a_commit(launch, columns, commits):
    a, b, out = integers((300, 64)), integers((336, 64)).T, Output((300, 336), bf16)
    kernel = matmul.replace_hints(schedule=ct.Schedule(defer_stores=False))
    arguments = a, b, out.array, 128, columns, 64
    launch((3, ct.cdiv(336, columns)), kernel, *arguments)
    out.check(product(a, b))
    assert ct.compile(kernel, arguments, target="sm_90a").ptx.count("cp.async.bulk.commit_group") == commits


@ct.kernel
def transposed_result(a, b, c, COLUMNS: ct.Constant[int]):
    x, y = ct.load(a, (0, 0), (64, 64)), ct.load(b, (0, ct.bid(0)), (64, COLUMNS), padding_mode=ct.PaddingMode.ZERO)
    ct.store(c, (ct.bid(0), 0), ct.mma(x, y, ct.zeros((64, COLUMNS), ct.float32)).astype(c.dtype).transpose())


def test_a_transposed_result_leaves_by_tma_with_any_multiple_of_8_columns(launch):
    a, b, out = integers((64, 64)), integers((170, 64)).T, Output((170, 64), bf16)
    launch((2,), transposed_result, a, b, out.array, 88)
    out.check(product(a, b).T)
    assert "the store to `c` uses TMA" in str(
        ct.compile(transposed_result, (a, b, out.array, 88), target="sm_90a").report
    )


@pytest.mark.parametrize("n", [69, 70])
def test_unaligned_rows_are_stored_with_neighbouring_lanes_side_by_side(launch, n):
    """Tensor cores leave each lane with pairs, so a store straight from there would half fill eight sectors."""
    a, b, c = integers((70, 64)), integers((n, 64)).T, np.zeros((70, n), bf16)
    launch((2, 2), matmul, a, b, c, 64, 64, 64)
    np.testing.assert_array_equal(c, product(a, b).astype(bf16))
    assert "stmatrix" in ct.compile(matmul, (a, b, c, 64, 64, 64), target="sm_90a").ptx
