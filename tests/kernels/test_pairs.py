"""Products that two blocks make together, on the emulator alone."""

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Int, Output, aligned, bf16, grid_over, integers, matmul, product

TARGET = "sm_100a"
TOGETHER = "two blocks make this product together"


def run(kernel, grid, arguments, is_pair=True):
    """On one pair of SMs, so that its rings run on from tile to tile."""
    ct.emulate(grid, kernel, arguments, target=TARGET, sms=2)
    compiled = ct.compile(kernel, arguments, target=TARGET)
    assert compiled.report.verdict == "proved" and compiled.report.spill_bytes == 0
    assert (TOGETHER in str(compiled.report)) == is_pair, str(compiled.report)
    assert f"cta_group::{1 if is_pair else 2}" not in compiled.ptx
    return compiled


def run_matmul(a, b, tiles, is_pair=True, **hints):
    out = Output((a.shape[0], b.shape[1]), np.int32 if a.dtype == np.int8 else np.float32)
    grid = grid_over(out.array.shape, *tiles)
    compiled = run(matmul.replace_hints(**hints), grid, (a, b, out.array, *tiles), is_pair)
    out.check(product(a, b))
    return compiled


@pytest.mark.parametrize(
    ("dtype", "tiles", "order"),
    [(bf16, (128, 256, 64), "C"), (np.int8, (128, 128, 64), "F"), (np.float16, (256, 80, 32), "F")],
    ids=str,
)
def test_the_planner_pairs_large_tiles(dtype, tiles, order):
    m, n, k = 3 * tiles[0] - 8, tiles[1] + 16, 3 * tiles[2] - 16  # the last block has no partner
    a, b = aligned(integers((m, k), dtype), outside=0), aligned(integers((k, n), dtype), order, outside=0)
    compiled = run_matmul(a, b, tiles)
    slot_bytes = (tiles[0] + tiles[1] // 2) * tiles[2] * np.dtype(dtype).itemsize
    assert slot_bytes in [channel.slot_bytes for channel in compiled.report.channels]


def test_num_ctas_shares_out_the_rows():
    a, b = integers((400, 128)), integers((128, 256))
    assert "axis of 256 is divided" in str(run_matmul(a, b, (256, 256, 32), num_ctas=2).report)


@pytest.mark.parametrize(("tiles", "cluster", "is_pair"), [((128, 32, 16), 2, True), ((128, 128, 16), 1, False)])
def test_a_hint_decides(tiles, cluster, is_pair):
    run_matmul(integers((256, 160)), integers((160, 128)), tiles, is_pair, schedule=ct.Schedule(cluster=cluster))


@ct.kernel
def gathered(a, rows, b, c, TN: Int):
    acc = ct.zeros((128, TN), ct.float32)
    chosen = ct.load(rows, ct.bid(0), 128)
    for k in range(a.shape[1] // 32):
        left = ct.gather(a, (chosen[:, None], k * 32 + ct.arange(32, dtype=ct.int32)[None, :]))
        acc = ct.mma(left, ct.load(b, (k, ct.bid(1)), (32, TN), padding_mode=ZERO), acc)
    ct.store(c, (ct.bid(0), ct.bid(1)), acc)


@pytest.mark.parametrize("depth", [0, 320])
def test_the_left_operand_may_come_by_cp_async(depth):
    a, b, out = integers((100, 320))[:, :depth], integers((320, 128)), Output((384, 128))
    rows = integers(384, np.int32, low=0, high=100)
    compiled = run(gathered, (3, 1), (a, rows, b, out.array, 128))
    out.check(product(a[rows], b[:depth]))
    assert depth == 0 or "the load from `a` uses cp.async" in str(compiled.report)


def test_the_report_says_why_blocks_stay_apart():
    b = integers((64, 132))[:, :128]  # TMA cannot take such rows
    report = run_matmul(integers((256, 64)), b, (128, 128, 32), is_pair=False).report
    assert "each block makes its own products: a right operand does not come by TMA" in str(report)
