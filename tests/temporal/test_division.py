"""The blocks of a cluster share one block of the grid: an axis of its tiles, or the steps of its loop."""

import numpy as np
import pytest

import hocket as ct

from ..checker.support import generate_code
from ..kernels.support import ZERO, Int, Output, aligned, bf16, check_matmul, integers, matmul, product

pytestmark = [pytest.mark.as_written, pytest.mark.backends("emulator", "gpu")]

A = np.zeros((256, 256), bf16)


@pytest.fixture(autouse=True)
def _on_hopper(monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_90a")


def divided(kernel, arguments, ranks):
    compiled = ct.compile(kernel, arguments)
    assert f".reqnctapercluster {ranks}, 1, 1" in compiled.ptx, str(compiled.report)
    assert compiled.report.verdict == "proved" and "overridden" not in str(compiled.report), str(compiled.report)
    return compiled


def split(kernel, ranks, **fields):
    return kernel.replace_hints(schedule=ct.Schedule(split_k=ranks, **fields))


@ct.kernel(num_ctas=2)
def walks_over_tiles(a, b, c):
    across = ct.cdiv(c.shape[1], 128)
    for tile in range(ct.bid(0), ct.cdiv(c.shape[0], 64) * across, ct.num_blocks(0)):
        total = ct.zeros((64, 128), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 32)):
            x = ct.load(a, (tile // across, k), (64, 32), padding_mode=ZERO)
            total = ct.mma(x, ct.load(b, (k, tile % across), (32, 128), padding_mode=ZERO), total)
        ct.store(c, (tile // across, tile % across), total.astype(c.dtype))


def test_ranks_take_columns_of_a_product_and_share_its_rows(launch):
    a, b, out = integers((176, 96)), integers((96, 208)), Output((176, 208))
    launch((2,), walks_over_tiles, a, b, out.array)
    out.check(product(a, b))
    ptx = divided(walks_over_tiles, (a, b, out.array), 2).ptx
    assert "m64n64k16" in ptx and "multicast::cluster" in ptx and "st.async" not in ptx


@pytest.mark.parametrize(("tiles", "each"), [((128, 256, 64), "128x128"), ((256, 256, 64), "128x256")])
def test_a_tile_is_halved_along_its_longer_side(tiles, each):
    report = str(divided(matmul.replace_hints(num_ctas=2), (A, A, A.copy(), *tiles), 2).report)
    assert f"the {each}x64 product uses wgmma" in report and "is multicast to 2 blocks of its cluster" in report, report


@pytest.mark.parametrize(
    ("ranks", "tiles", "persistent"), [(2, (128, 64, 32), True), (3, (64, 48, 32), False), (8, (16, 128, 32), True)]
)
def test_any_number_of_steps_is_split(launch, ranks, tiles, persistent):
    kernel = split(matmul, ranks, persistent=persistent, depth=2)
    for steps in 1, ranks, 2 * ranks + 1:
        a, b = integers((2 * tiles[0] + 16, 32 * steps)), integers((32 * steps, 64))
        arguments = check_matmul(launch, a, b, tiles, kernel=kernel)
    assert "st.async" in divided(kernel, arguments, ranks).ptx


@ct.kernel
def gated(a, b, c, bias, out, count):
    gate, value = ct.full((64, 32), 3, ct.float32), ct.zeros((64, 32), ct.float32)
    for k in range(32, a.shape[1], 32):
        x = ct.load_at(a, (0, k), (64, 32))
        gate = ct.mma(x, ct.load_at(b, (k, 0), (32, 32)), gate)
        value += 2 * ct.mma(x, ct.load_at(c, (k, 0), (32, 32)), ct.zeros((64, 32), ct.float32))
    both = ct.maximum(gate, 0) * value + ct.load(bias, 0, 32)[None, :] + ct.load(out, (0, 0), (64, 32))
    ct.store(out, (0, 0), both - ct.max(both, 1, keepdims=True))
    ct.atomic_add(count, 0, 1, memory_order=ct.MemoryOrder.RELAXED)


def test_first_sums_the_epilogue_and_other_effects_count_once(launch):
    a, b, c = integers((64, 192)), integers((192, 32)), integers((192, 32), seed=1)
    bias, out, count = integers(32, np.float32), integers((64, 32), np.float32), np.zeros(1, np.int32)
    both = np.maximum(product(a[:, 32:], b[32:]) + 3, 0) * 2 * product(a[:, 32:], c[32:]) + bias + out
    kernel = split(gated, 4)
    launch((1,), kernel, a, b, c, bias, out, count)
    np.testing.assert_array_equal(out, both - both.max(1, keepdims=True))
    assert count[0] == 1
    divided(kernel, (a, b, c, bias, out, count), 4)


def test_ranks_fold_each_others_terms_in_the_loops_order(launch):
    @ct.kernel
    def horner(x, out, tops):
        acc, top = ct.ones((16, 64), ct.int32), ct.zeros((16, 1), ct.int32)
        for step in range(4):
            term = ct.load(x, (ct.bid(0), step), (16, 64))
            peak = ct.max(term, 1, keepdims=True)
            top = 2 * top - peak
            acc = acc * top + term * step - peak
        ct.store(out, (ct.bid(0), 0), acc)
        ct.store(tops, (ct.bid(0), 0), top)

    x, found = integers((30, 256), np.int32, low=-99, high=9), []
    for kernel in horner, split(horner, 4):
        found.append((np.zeros((30, 64), np.int32), np.zeros((30, 1), np.int32)))
        launch((2,), kernel, x, *found[-1])
    divided(kernel, (x, *found[0]), 4)
    assert all(whole.all() and (whole == parts).all() for whole, parts in zip(*found, strict=True))


def test_a_split_sum_repeats_bit_for_bit_and_in_every_column(launch, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((64, 256)).astype(bf16), rng.standard_normal((256, 1)).astype(bf16).repeat(32, 1)
    outs, kernel = np.zeros((3, 64, 32), np.float32), split(matmul, 4)
    for seed, out in enumerate(outs):
        monkeypatch.setenv("HOCKET_EMULATOR_SEED", str(seed))
        launch((1,), kernel, a, b, out, 64, 32, 32)
    assert (outs == outs[:1, :, :1]).all()
    np.testing.assert_allclose(outs[0], product(a, b), atol=1e-4)


@ct.kernel
def peaks(x, out, where, LENGTH: Int):
    for row in range(ct.bid(1), x.shape[0], ct.num_blocks(1)):
        tile = ct.load(x, (row, 0), (1, LENGTH), padding_mode=ZERO)
        ct.store(out, (row, 0), ct.max(tile, 1, keepdims=True) - tile)
        ct.store(where, row, ct.argmax(tile, 1))


@pytest.mark.parametrize(("ranks", "length", "dtype"), [(2, 2, np.float64), (4, 8192, np.int8), (16, 4096, bf16)])
def test_ranks_reduce_along_their_axis_together(launch, ranks, length, dtype):
    x = aligned(integers((5, length - length // 3), dtype, low=1, high=60), outside=0)
    out, where, kernel = Output(x.shape, dtype), np.zeros(5, np.int32), peaks.replace_hints(num_ctas=ranks)
    launch((1, 2), kernel, x, out.array, where, length)
    out.check(x.max(1, keepdims=True) - x)
    np.testing.assert_array_equal(where, x.argmax(1))
    assert "st.async" in divided(kernel, (x, out.array, where, length), ranks).ptx


@ct.kernel
def centred(x, out, LENGTH: Int):
    row = ct.load(x, (ct.bid(0), 0), (1, LENGTH), padding_mode=ZERO).astype(ct.float32)
    ct.store(out, (ct.bid(0), 0), (row - ct.max(row)).astype(out.dtype))


@pytest.mark.parametrize(("length", "ranks"), [(50257, 4), (131072, 8)])
def test_a_row_too_long_for_one_block_is_divided_with_no_hint(launch, length, ranks):
    x, out = integers((2, length), np.float32), Output((2, length))
    x[:, -1] = 9, 11
    launch((2,), centred, x, out.array, length)
    out.check(x - x[:, -1:])
    report = divided(centred, (x, out.array, length), ranks).report
    assert report.spill_bytes == 0 and "is cut" not in str(report)
    assert "is cut" in str(ct.compile(centred.replace_hints(num_ctas=1), (x, out.array, length)).report)


@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_a_row_waits_narrow_where_it_would_not_fit_wide(launch, dtype):
    x, out = aligned(integers((2, 24576), dtype)), Output((2, 24576), dtype)
    kernel = centred.replace_hints(num_ctas=2, occupancy=4, num_worker_warps=4)
    launch((2,), kernel, x, out.array, 24576)
    out.check(x - x.max(1, keepdims=True))
    report = divided(kernel, (x, out.array, 24576), 2).report
    assert "in their narrow dtype" in str(report) and report.registers <= 128 and report.spill_bytes == 0


@ct.kernel(num_ctas=2)
def shifts(x):
    ct.store_at(x, 1, ct.load(x, 0, 256))


@ct.kernel(num_ctas=2)
def slides(x):
    for start in range(x.shape[0]):
        ct.store_at(x, start, ct.arange(256, dtype=x.dtype))


@ct.kernel(num_ctas=2)
def scans(x):
    ct.store(x, 0, ct.cumsum(ct.load(x, 0, 256)))


@ct.kernel(num_ctas=2)
def picks(x):
    tile = ct.load(x, 0, 256)
    ct.store(x, 0, ct.take_along_axis(tile, tile % 256, 0))


@ct.kernel(num_ctas=2)
def draws_tickets(x):
    ct.store(x, ct.atomic_add(x, 0, 1), ct.arange(256, dtype=x.dtype))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (shifts, "the order of the accesses to `x` may matter"),
        (slides, "the order of the accesses to `x` may matter"),
        (scans, "an axis of 256 is regrouped, scanned or printed"),
        (picks, "an axis of 256 is sliced, joined or indexed"),
        (draws_tickets, "blocks may communicate"),
    ],
    ids=["shifts", "slides", "scans", "picks", "tickets"],
)
def test_the_report_says_why_a_block_stays_whole(kernel, reason):
    compiled = ct.compile(kernel, (np.zeros(512, np.int32),))
    assert f"not divided: {reason}" in str(compiled.report) and "num_ctas=2 is overridden by 1" in str(compiled.report)
    assert "reqnctapercluster" not in compiled.ptx


@pytest.mark.parametrize(
    ("tiles", "target"), [((64, 64, 32), "sm_80"), ((256, 256, 32), "sm_90a")], ids=["no clusters", "no room"]
)
def test_a_split_that_cannot_be_had_is_left_out(tiles, target):
    generated = generate_code(split(matmul, 8), (A, A, A.copy(), *tiles), target)
    assert generated.verdict == "proved" and "store_async" not in generated.machine


def test_a_divided_block_is_written_out_whole():
    kernels = walks_over_tiles, walks_over_tiles.replace_hints(num_ctas=None)
    written, whole = (ct.compile(kernel, (A, A, A.copy())).explicit for kernel in kernels)
    assert written == whole


def test_a_grid_too_wide_for_its_clusters_is_refused(launch):
    x = np.zeros((1, 64), np.float32)
    with pytest.raises(ValueError, match=r"2\^31 blocks or more, with 4 for each"):
        launch((2**29,), peaks.replace_hints(num_ctas=4), x, x.copy(), np.zeros(1, np.int32), 64)
