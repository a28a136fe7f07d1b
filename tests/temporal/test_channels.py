"""Roles that hand each other tiles, on every backend."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hocket as ct

from ..kernels.support import ZERO, Int, Output, aligned, check_matmul, integers, product

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/explicit_matmul.py"))["matmul"]


@pytest.mark.parametrize("k", [0, 64, 400])
def test_the_example(launch, k):
    a, b = aligned(integers((300, 400))), aligned(integers((400, 272), seed=1))
    check_matmul(launch, a[:, :k], b[:k], (128, 128, 64), kernel=EXAMPLE)


@pytest.mark.backends("emulator")
def test_the_same_source_runs_on_the_portable_path(launch, monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_80")
    check_matmul(launch, aligned(integers((200, 300))), aligned(integers((300, 136))), (128, 64, 32), kernel=EXAMPLE)


def test_the_example_is_as_good_as_the_automatic_kernel():
    a = np.zeros((256, 256), ml_dtypes.bfloat16)
    compiled = ct.compile(EXAMPLE, (a, a, a.copy(), 128, 256, 64), target="sm_90a")
    report = compiled.report
    assert [(role.name, role.warps) for role in report.roles] == [("producer", 4), ("consumer", 8)]
    assert [(channel.name, channel.depth) for channel in report.channels] == [("operands", 4)]
    assert report.persistent and not (report.fallbacks or report.notes or report.spill_bytes), str(report)
    assert "wgmma.wait_group.sync.aligned 1" in compiled.ptx


@ct.kernel
def fan_out(x, sums, maxima, T: Int):
    """The readers come first, and so do not know what the channels hold."""
    loaded, doubled = ct.channel(2), ct.channel(3)
    steps = ct.cdiv(x.shape[0], T)
    with ct.role("sum"):
        total = ct.zeros((T, 32), x.dtype)
        for _ in range(steps):
            tile, weight = doubled.get()
            total += tile * weight.astype(x.dtype)
            doubled.consumed()
        ct.store(sums, (0, 0), total)
    with ct.role("max", warp_groups=2):
        for k in range(steps):
            ct.store(maxima, (k,), ct.max(loaded.get(), 1))
            loaded.consumed()
    with ct.role("double"):
        for k in range(steps):
            doubled.put(loaded.get() * 2, k + 1)
            loaded.consumed()
    with ct.role("load"):
        for k in range(steps):
            loaded.put(ct.load_async(x, (k, 0), (T, 32), padding_mode=ZERO))


@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, 16), (np.int8, 3), (np.float64, 40)])
def test_computed_tiles_and_scalars_go_to_several_readers(launch, dtype, rows):
    x, sums, maxima = integers((5 * rows, 32), dtype), Output((rows, 32), dtype), Output((5 * rows,), dtype)
    launch((1,), fan_out, x, sums.array, maxima.array, rows)
    sums.check((2 * x.reshape(5, rows, 32) * np.arange(1, 6)[:, None, None]).sum(0))
    maxima.check(x.max(1))


def test_every_kind_of_item(launch):
    @ct.kernel
    def kernel(x, out):
        ring = ct.channel(1)
        with ct.role("writer"):
            row = ct.load(x, (0,), (8,))
            ring.put(row > 0, row.astype(ct.float8_e4m3fn), ct.load_async(x, (3,), ()), True, 2.5, ct.int64(1) << 40)
        with ct.role("reader"):
            mask, narrow, third, truth, real, wide = ring.get()
            ct.store(out, (0,), ct.where(mask & truth, narrow.astype(ct.float32), third + real + (wide >> 40)))
            ring.consumed()

    x, out = integers((8,), np.float32), Output((8,))
    launch((1,), kernel, x, out.array)
    out.check(np.where(x > 0, x, x[3] + 3.5))


def test_roles_that_wait_for_each_other(launch):
    @ct.kernel
    def kernel(out, n):
        ct.assert_(n > 0)
        there, back = ct.channel(1), ct.channel(1)
        with ct.role("left"):
            value = ct.arange(64, dtype=ct.int32)
            for k in range(n):
                if k > 0:
                    value = back.get() + 1
                    back.consumed()
                there.put(value)
            ct.store(out, (0,), back.get())
        with ct.role("right"):
            for _ in range(n):
                back.put(there.get() * 2)
                there.consumed()

    out = Output((64,), np.int32)
    launch((1,), kernel, out.array, 3)
    out.check(8 * np.arange(64) + 6)


def test_an_empty_put_publishes_stores(launch):
    @ct.kernel
    def kernel(x, scratch, out):
        stored, loaded = ct.channel(1), ct.channel(1)
        with ct.role("first"):
            ct.store(scratch, (0, 0), ct.load(x, (0, 0), (64, 64)) + 1)
            stored.put()
        with ct.role("second"):
            stored.get()
            loaded.put(ct.load_async(scratch, (0, 0), (64, 64), order="F"))
        with ct.role("third"):
            ct.store(out, (0, 0), loaded.get())

    x, out = integers((64, 64), np.float32), Output((64, 64))
    launch((1,), kernel, x, np.zeros_like(x), out.array)
    out.check(x.T + 1)


def test_several_slots_are_borrowed_and_a_loop_carries_one(launch):
    @ct.kernel
    def differences(x, out):
        ct.assert_(x.shape[0] > 0)
        ring = ct.channel(3)
        with ct.role("producer"):
            for k in range(x.shape[0]):
                ring.put(ct.load_async(x, (k, 0), (1, 128)).reshape(128))
        with ct.role("consumer"):
            previous = ring.get()
            for k in range(1, x.shape[0]):
                row = ring.get()
                ct.store(out, (k - 1, 0), (row - previous)[None, :])
                ring.consumed()
                previous = row
            ring.consumed()

    x, out = integers((7, 128), np.float32), Output((6, 128))
    launch((1,), differences, x, out.array)
    out.check(np.diff(x, axis=0))


def test_what_is_computed_from_a_borrowed_tile_outlives_it(launch):
    """Each of these is a read that some pass would like to make later."""

    @ct.kernel
    def kernel(x, n, out):
        ring = ct.channel(1)
        with ct.role("producer"):
            for k in range(4):
                ring.put(ct.load_async(x, (k, 0), (32, 32)), ct.load_async(n, (k, 0), (32, 32)))
        with ct.role("consumer"):
            for k in range(4):
                real, whole = ring.get()
                square, same, cast = real * real, (whole + 0) * 1, real.astype(ct.float32)
                flipped, kept, narrow = real.transpose(), ct.copy(real), whole.transpose().astype(ct.float32)
                ring.consumed()
                ct.store(out, (0, k, 0), (square + 1 + same + cast + flipped + kept)[None])
                ct.store(out, (1, k, 0), narrow[None])

    x, n, out = integers((128, 32), np.float32), integers((128, 32), np.int32, 1), Output((2, 128, 32))
    launch((1,), kernel, x, n, out.array)
    x, n = x.reshape(4, 32, 32), n.reshape(4, 32, 32)
    out.check(np.stack([x * x + 1 + n + 2 * x + x.mT, n.mT]).reshape(2, 128, 32))


def test_code_around_the_roles_is_common_to_them(launch):
    @ct.kernel
    def kernel(x, counts, out):
        ring = ct.channel(2)
        for block in ct.blocks(order=ct.BlockOrder(band=2, band_axis=1, sweep_axis=0)):
            count = ct.load(counts, (ct.bid(0), block[1]), ())
            if count == 0:
                continue
            with ct.role("producer"):
                for k in range(count):
                    ring.put(ct.gather_async(x, (k, ct.arange(32, dtype=ct.int32))))
            with ct.role("consumer"):
                total = ct.zeros(32, ct.float32)
                for _ in range(count):
                    total += ring.get()
                    ring.consumed()
                ct.store(out, (block[0], block[1], 0), total[None, None])

    x, counts, out = integers((4, 32), np.float32), np.arange(15, dtype=np.int32).reshape(3, 5) % 5, Output((3, 5, 32))
    out.array[...] = 0
    launch((3, 5), kernel, x, counts, out.array)
    out.check(np.concatenate([np.zeros((1, 32)), x.cumsum(0)])[counts])


def test_a_return_ends_its_role_alone(launch):
    @ct.kernel
    def kernel(out):
        with ct.role("early"):
            if ct.bid(0) == 1:
                return
            ct.store(out, (0, ct.bid(0)), 1)
        with ct.role("late", registers=40):
            ct.store(out, (1, ct.bid(0)), 2)

    out = Output((2, 2), np.int32)
    launch((2,), kernel, out.array)
    out.check([[1, -1], [2, 2]])


def test_an_epilogue_in_a_role_of_its_own_and_turns(launch):
    @ct.kernel
    def kernel(a, b, c, TM: Int, TN: Int, TK: Int):
        i, j, steps = ct.bid(0), ct.bid(1), ct.cdiv(a.shape[1], TK)
        operands, results = ct.channel(2), ct.channel(1)
        with ct.role("producer", registers=24):
            for k in range(steps):
                operands.put(ct.load_async(a, (i, k), (TM, TK)), ct.load_async(b, (k, j), (TK, TN)))
        with ct.role("consumer", warp_groups=2):
            acc = ct.zeros((TM, TN), ct.float32)
            for _ in range(steps):
                with ct.turn():
                    future = ct.mma_async(*operands.get(), acc)
                acc = future.wait()
                operands.consumed()
            results.put(acc.astype(ct.bfloat16))
        with ct.role("epilogue"):
            ct.store(c, (i, j), results.get())

    a, b = integers((128, 64)), integers((64, 256), seed=1)
    out = Output((128, 256), ml_dtypes.bfloat16)
    launch((1, 1), kernel, a, b, out.array, 128, 256, 32)
    out.check(product(a, b))
