"""What the report says of races between blocks, from the indices alone."""

import numpy as np
import pytest

import hocket as ct
from hocket import _core
from hocket._runtime.kernel import dispatcher_of

pytestmark = pytest.mark.as_written

ZERO = ct.PaddingMode.ZERO


def tile_at(x, i, j):
    return ct.load(x, (i, j), (4, 8), padding_mode=ZERO)


def lanes(count):
    return ct.arange(count, dtype=ct.int32)


def own_tile(x, y, i, j):
    ct.store(y, (i, j), tile_at(x, i, j) + tile_at(y, i, j))


def own_rows(x, y, i, j):
    for k in range(ct.cdiv(y.shape[1], 8)):
        ct.store(y, (ct.num_blocks(0) - 1 - i, k), tile_at(x, i, k))


def by_quotient_and_remainder(x, y, i, j):
    columns = ct.cdiv(y.shape[1], 8)
    ct.store(y, (i // columns, i % columns), tile_at(x, i, 0))


def shared_out(x, y, i, j):
    for t in range(i, 8, ct.num_blocks(0)):
        own_tile(x, y, t // 4, t % 4)


def shared_out_by_the_other_axis(x, y, i, j):
    for t in range(i, 8, ct.num_blocks(1)):
        own_tile(x, y, t, j)


def scattered(x, y, i, j):
    for half in range(2):
        ct.scatter(y, (j, 8 * i + 4 * half + lanes(4)), i.astype(ct.float32))


def flat(x, y, i, j):
    y.get_raw_memory().store_offset(8 * i.astype(ct.int64) + lanes(8), i.astype(ct.float32))


def by_the_first_column(x, y, i, j):
    if j == 0:
        ct.store(y, (i, 0), tile_at(x, i, j))


def by_atomics(x, y, i, j):
    ct.atomic_add(y, (0, lanes(8)), ct.sum(tile_at(x, i, j), 0))


def split_sum(x, y, i, j):
    ct.store(y, (i, 0), tile_at(y, i, 0) + tile_at(x, i, j))


def split_store(x, y, i, j):
    total = ct.zeros((4, 8), ct.float32)
    for k in range(2 * j, 2 * j + 2):
        total += tile_at(x, i, k)
    ct.store(y, (i, 0), total)


def under_a_lock(x, y, i, j):
    while ct.atomic_cas(x, (31, 31), 0.0, 1.0) != 0:
        pass
    ct.store(y, (i, 0), tile_at(y, i, 0) + j)
    ct.atomic_xchg(x, (31, 31), 0.0)


def the_same_value(x, y, i, j):
    own_tile(x, x, i, j)
    ct.store(y, (0, 0), 1.0)


def overlapping_tiles(x, y, i, j):
    ct.scatter(y, (j, 7 * i + lanes(8)), i.astype(ct.float32))


def reading_a_neighbour(x, y, i, j):
    ct.store(y, (i, j), tile_at(y, i + 1, j))


def by_quotient_alone(x, y, i, j):
    ct.store(y, (i // 2, j), tile_at(x, i, j))


def overlapping_windows(x, y, i, j):
    ct.store(y.as_strided((8, 32), (1, 1)), (i, j), tile_at(x, i, j))


def by_a_loaded_index(x, y, i, j):
    ct.store(y, (ct.load(x, (i, 0), ()).astype(ct.int32), j), tile_at(x, i, j))


def cleared_and_summed(x, y, i, j):
    if i == 0:
        ct.store(y, (0, 0), 0.0)
    ct.atomic_add(y, (0, 0), 1.0)


def by_atomics_of_one_block(x, y, i, j):
    ct.atomic_add(y, (0, 0), i.astype(ct.float32), memory_scope=ct.MemoryScope.BLOCK)


@ct.kernel
def running(x, y, BODY: ct.Constant):
    BODY(x, y, ct.bid(0), ct.bid(1))


def verdict_on(kernel, *args):
    arguments, device = dispatcher_of(kernel).describe(kernel, args)
    return _core.generate(kernel._trace(arguments, "sm_90a"), _core.CompileOptions(device, "sm_90a")).between_blocks


def arrays():
    return np.arange(1024, dtype=np.float32).reshape(32, 32), np.zeros((32, 32), np.float32)


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        (own_tile, {0, 1}),
        (own_rows, {0}),
        (by_quotient_and_remainder, {0}),
        (shared_out, {0}),
        (scattered, {0, 1}),
        (flat, {0}),
        (by_the_first_column, {0, 1}),
        (by_atomics, {0, 1, 2}),
    ],
)
def test_blocks_are_disjoint(body, axes, monkeypatch):
    verdict = verdict_on(running, *arrays(), body)
    assert (verdict.name, verdict.axes) == ("disjoint", axes)
    monkeypatch.setenv("HOCKET_STRICT", "1")
    ct.launch(None, [4 if axis in axes else 1 for axis in range(2)], running, (*arrays(), body))


@pytest.mark.parametrize("body", [split_sum, split_store])
def test_blocks_collide(body):
    report = ct.compile(running, (*arrays(), body), target="sm_90a").report
    assert (report.verdict, report.between_blocks) == ("proved", "collide")
    verdict, between = str(report).splitlines()[-2:]
    assert verdict == "verdict: proved: a block's warps neither deadlock nor race in shared memory"
    assert between.startswith("between blocks: they collide: at test_between_blocks.py:")
    assert "differ only in bid(1) store their own values to the same elements of `y`" in between


@pytest.mark.parametrize(
    "body",
    [
        under_a_lock,
        the_same_value,
        overlapping_tiles,
        reading_a_neighbour,
        by_quotient_alone,
        shared_out_by_the_other_axis,
        overlapping_windows,
        by_a_loaded_index,
        cleared_and_summed,
        by_atomics_of_one_block,
    ],
)
def test_the_indices_do_not_tell(body):
    verdict = verdict_on(running, *arrays(), body)
    assert verdict.name == "unknown" and verdict.text.startswith("not proved: ")


def test_arrays_that_overlap_are_not_disjoint():
    x = arrays()[0]
    assert verdict_on(running, x[:-1], x[1:], own_tile).name == "unknown"


def test_the_blocks_of_an_explicit_loop():
    @ct.kernel
    def looped(x, y, BODY: ct.Constant):
        for i, j, _ in ct.blocks():
            BODY(x, y, i, j)

    assert [verdict_on(looped, *arrays(), body).name for body in (own_tile, split_sum)] == ["disjoint", "collide"]
