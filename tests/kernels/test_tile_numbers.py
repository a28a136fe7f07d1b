"""A kernel that numbers its own tiles has them dealt in bands, where nothing can show their order."""

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, aligned, integers, product


def tile_of(a, b, row, column):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        left = ct.load(a, (row, k), (64, 64), padding_mode=ZERO)
        total = ct.mma(left, ct.load(b, (k, column), (64, 64), padding_mode=ZERO), total)
    return total


def numbered(store):
    @ct.kernel(schedule=ct.Schedule(persistent=True))
    def loop(a, b, out, count, across):
        for number in range(ct.bid(0), count, ct.num_blocks(0)):
            row, column = number // across, number % across
            store(out, row, column, tile_of(a, b, row, column))

    return loop


@ct.kernel(schedule=ct.Schedule(persistent=True))
def flat(a, b, out, count, across):
    row, column = ct.divmod(ct.bid(0), across)
    ct.store(out, (row, column), tile_of(a, b, row, column))


def is_banded(kernel, *args):
    return "run in bands" in str(ct.compile(kernel, args, target="sm_90a").report)


OWN_PLACES = numbered(lambda out, row, column, tile: ct.store(out, (row, column), tile))
MOVING_SLICES = numbered(
    lambda out, row, column, tile: ct.store(out.slice(0, row * 64, min(row * 64 + 64, out.shape[0])), (0, column), tile)
)


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize(
    ("kernel", "blocks"), [(OWN_PLACES, 2), (MOVING_SLICES, 2), (flat, 19)], ids=["loop", "slices", "flat"]
)
def test_each_tile_is_made_and_no_other(launch, kernel, blocks):
    a, b, out = aligned(integers((640, 64))), aligned(integers((64, 128))), np.full((640, 128), 5, np.float32)
    launch((blocks,), kernel, a, b, out, 19, 2)
    expected = product(a, b)
    expected[576:, 64:] = 5
    np.testing.assert_array_equal(out, expected)
    assert is_banded(kernel, a, b, out, 19, 2)


@pytest.mark.parametrize(
    "store",
    [
        pytest.param(lambda out, row, column, tile: ct.store(out, (row, 0), tile), id="the last store wins"),
        pytest.param(lambda out, row, column, tile: ct.store(out, (row, column), tile + ct.bid(0)), id="by whom"),
        pytest.param(
            lambda out, row, column, tile: ct.store(out, (row, column), tile + ct.load(out, (row, 0), (64, 64))),
            id="a step reads another's",
        ),
    ],
)
def test_steps_keep_an_order_that_shows(store):
    a, b, out = aligned(integers((640, 64))), aligned(integers((64, 128))), np.zeros((640, 128), np.float32)
    assert not is_banded(numbered(store), a, b, out, 19, 2)


@pytest.mark.backends("emulator")
def test_steps_keep_their_order_where_the_array_overlaps_itself(launch):
    a, b, memory = aligned(integers((1280, 64))), aligned(integers((64, 128))), np.zeros((20, 1, 64, 64), np.float32)
    out = np.lib.stride_tricks.as_strided(memory, (20, 2, 64, 64), (memory.strides[0], 0, *memory.strides[2:]))
    kernel = numbered(lambda out, row, column, tile: ct.store(out, (row, column, 0, 0), tile[None, None]))
    launch((1,), kernel, a, b, out, 40, 2)
    np.testing.assert_array_equal(memory.reshape(1280, 64), product(a, b)[:, 64:])


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("pitch", [192, 0])
def test_a_slice_with_an_origin_is_banded_unless_its_rows_overlap(launch, pitch):
    a, b, memory = aligned(integers((640, 64))), aligned(integers((64, 128))), np.zeros((10, 64, 192), np.float32)
    out = np.lib.stride_tricks.as_strided(memory, (10, 64, 192), (pitch * 256, *memory.strides[1:]))
    kernel = numbered(lambda out, row, column, tile: ct.store(out.slice(2, 64, 192), (row, 0, column), tile[None]))
    launch((1,), kernel, a, b, out, 20, 2)
    expected = product(a, b).reshape(10, 64, 128)
    np.testing.assert_array_equal(out[..., 64:], expected if pitch else expected[[-1] * 10])
    assert is_banded(kernel, a, b, out, 20, 2)


@ct.kernel
def in_its_own_order(a, b, out, count):
    """Neighbouring steps store to the same tile."""
    for number in range(ct.bid(0), count, ct.num_blocks(0)):
        total = ct.zeros((128, 128), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            left = ct.load(a, (number % 3, k), (128, 64), padding_mode=ZERO)
            total = ct.mma(left, ct.load(b, (k, number % 2), (64, 128), padding_mode=ZERO), total)
        ct.store(out, (number // 2, 0), total)


@pytest.mark.backends("emulator", "gpu")
def test_two_consumers_alternate_in_a_loop_of_tiles_and_store_in_order(launch):
    a, b, out = aligned(integers((384, 64))), aligned(integers((64, 256))), np.zeros((384, 128), np.float32)
    launch((1,), in_its_own_order, a, b, out, 5)
    tiles = product(a, b).reshape(3, 128, 2, 128)
    np.testing.assert_array_equal(out, np.vstack([tiles[last % 3, :, last % 2] for last in (1, 3, 4)]))
    report = ct.compile(in_its_own_order, (a, b, out, 5), target="sm_90a").report
    assert "alternate tiles" in str(report) and report.verdict == "proved"
