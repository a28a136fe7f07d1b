"""Of a grid that is as tall as its tallest group, resident blocks take only what has work."""

import numpy as np
import pytest

import hocket as ct

from .support import SENTINEL, ZERO, aligned, integers, product

HEIGHTS, WIDTHS = np.array([130, 0, 256, 1], np.int32), np.array([256, 256, 100, 129], np.int32)


def multiply(x, w, out, group, i, j, steps=1):
    total = ct.zeros((1, 128, 128), ct.float32)
    for k in range(steps * x.shape[2] // 32):
        left = ct.load(x, (group, i, k), (1, 128, 32), padding_mode=ZERO)
        total = ct.mma(left, ct.load(w, (group, k, j), (1, 32, 128), padding_mode=ZERO), total)
    ct.store(out, (group, i, j), total)


@ct.kernel
def by_rows(x, w, heights, widths, out):
    i, j, group = ct.bid(0), ct.bid(1), ct.bid(2)
    if i * 128 < ct.load(heights, group, ()):
        multiply(x, w, out, group, i, j)


@ct.kernel
def by_both(x, w, heights, widths, out):
    group, j, i = ct.bid(0), ct.bid(1), ct.bid(2)
    if (i >= ct.cdiv(ct.load(heights, group, ()), 128)) | (j * 128 >= ct.load(widths, group, ())):
        return
    multiply(x, w, out, group, i, j)


@ct.kernel
def by_each_in_turn(x, w, heights, widths, out):
    i, j, group = ct.bid(0), ct.bid(1), ct.bid(2)
    if group == 0 or i * 128 >= ct.load(heights, group, ()):
        return
    if j * 128 < ct.load(widths, group, ()):
        multiply(x, w, out, group, i, j)


@ct.kernel
def with_holes(x, w, heights, widths, out):
    i, j, group = ct.bid(0), ct.bid(1), ct.bid(2)
    if (i + ct.load(heights, group, ())) % 2 == 1:
        multiply(x, w, out, group, i, j)


def arguments():
    x, w = aligned(integers((4, 256, 32))), aligned(integers((4, 32, 256)))
    return x, w, HEIGHTS, WIDTHS, np.full((4, 256, 256), SENTINEL, np.float32)


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(
    ("kernel", "grid", "works"),
    [
        (by_rows, (2, 2, 4), lambda g, i, j: i * 128 < HEIGHTS[g]),
        (by_both, (4, 2, 2), lambda g, i, j: (i * 128 < HEIGHTS[g]) & (j * 128 < WIDTHS[g])),
        (by_each_in_turn, (2, 2, 4), lambda g, i, j: (g > 0) & (i * 128 < HEIGHTS[g]) & (j * 128 < WIDTHS[g])),
        (with_holes, (2, 2, 4), lambda g, i, j: (i + HEIGHTS[g]) % 2 == 1),
    ],
    ids=["rows", "both", "in turn", "holes"],
)
def test_each_block_with_work_runs(launch, kernel, grid, works):
    x, w, *_, out = args = arguments()
    launch(grid, kernel, *args)
    group, row, column = np.indices(out.shape)
    np.testing.assert_array_equal(out, np.where(works(group, row // 128, column // 128), product(x, w), SENTINEL))
    report = ct.compile(kernel, args, target="sm_90a").report
    assert "only blocks that may pass" in str(report) and report.verdict == "proved"


@pytest.mark.backends("emulator", "gpu")
def test_teams_share_out_many_small_layers(launch):
    heights = np.isin(np.arange(40), (0, 7, 8, 39)).astype(np.int32)
    x, w = aligned(integers((40, 16, 32))), aligned(integers((40, 32, 16)))
    out = np.full((40, 16, 16), SENTINEL, np.float32)
    launch((1, 1, 40), by_rows, x, w, heights, heights, out)
    np.testing.assert_array_equal(out, np.where(heights[:, None, None], product(x, w), SENTINEL))


@ct.kernel
def of_growing_length(x, w, heights, widths, out):
    i, j, group = ct.bid(0), ct.bid(1), ct.bid(2)
    if i * 128 < ct.load(heights, group, ()):
        multiply(x, w, out, group, i, j, i + 1)


@ct.kernel
def with_other_effects(x, w, heights, widths, out):
    i, j, group = ct.bid(0), ct.bid(1), ct.bid(2)
    ct.store(widths, group * 2 + i, j)
    if i * 128 < ct.load(heights, group, ()):
        multiply(x, w, out, group, i, j)


@pytest.mark.parametrize("kernel", [of_growing_length, with_other_effects], ids=lambda x: x.__name__)
def test_the_gpu_deals_other_grids_with_idle_blocks(kernel):
    report = ct.compile(kernel, arguments(), target="sm_90a").report
    assert not report.persistent and "leaves blocks idle" in str(report)


@ct.kernel
def drawn(x, w, heights, tickets, out):
    """A block's group is the number that it draws."""
    group = ct.atomic_add(tickets, 0, 1, memory_order=ct.MemoryOrder.RELAXED)
    if group < heights.shape[0]:
        multiply(x, w, out.slice(1, 0, ct.load(heights, group, ())), group, 0, 0)


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("schedule", [None, ct.Schedule(cluster=2, ping_pong=True)], ids=["plain", "hinted"])
def test_resident_blocks_draw_numbers_and_skip_rows_that_are_not_stored(launch, schedule):
    x, w, *_, out = arguments()
    kernel, heights, tickets = drawn.replace_hints(schedule=schedule), np.int32([64, 0, 65, 128]), np.zeros(1, np.int32)
    launch((7,), kernel, x, w, heights, tickets, out)
    group, row, column = np.indices(out.shape)
    np.testing.assert_array_equal(out, np.where((row < heights[group]) & (column < 128), product(x, w), SENTINEL))
    assert tickets[0] == 7
    report = ct.compile(kernel, (x, w, heights, tickets, out), target="sm_90a").report
    assert report.persistent and "skips this product" in str(report) and report.verdict == "proved" and not report.notes
