"""Unroll factors and cache hints reach the instructions, and change no result."""

import re

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Int, Output, integers, product

FIRST, LAST = ct.Eviction.FIRST, ct.Eviction.LAST


@ct.kernel
def hinted_product(a, b, c, UNROLL: Int, TMA: ct.Constant[bool]):
    acc = ct.zeros((128, 64), ct.float32)
    for k in ct.range(ct.cdiv(a.shape[1], 64), unroll=UNROLL):
        x = ct.load(a, (ct.bid(0), k), (128, 64), padding_mode=ZERO, allow_tma=TMA, eviction=FIRST, unroll=UNROLL)
        acc = ct.mma(x, ct.load(b, (k, 0), (64, 64), padding_mode=ZERO, allow_tma=TMA, eviction=LAST), acc)
    ct.store(c, (ct.bid(0), 0), acc, allow_tma=TMA, eviction=FIRST)


@pytest.mark.parametrize("tma", [True, False])
def test_hints_on_a_product(launch, tma):
    for depth in 64, 192, 320:
        a, b, out = integers((500, depth)), integers((depth, 64)), Output((500, 64))
        launch((4,), hinted_product, a, b, out.array, 2, tma)
        out.check(product(a, b))
    compiled = ct.compile(hinted_product, (a, b, out.array, 2, tma), target="sm_90a")
    accesses = re.findall(r"(?:cp\.async\.(?:bulk\.tensor|cg)|st\.global)\S*", compiled.ptx)
    assert len(accesses) >= 3 and all(("L2::cache_hint" in access) != (".cg" in access) for access in accesses)
    assert "evict_first" in compiled.ptx and ("evict_last" in compiled.ptx) == tma
    assert ("eviction is ignored" in str(compiled.report)) != tma
    assert ("unroll is ignored" in str(compiled.report)) == tma
    assert "ct.range(" in compiled.explicit and "eviction=ct.Eviction.LAST" in compiled.explicit
    rolled = ct.compile(hinted_product, (a, b, out.array, 1, tma), target="sm_90a")
    assert compiled.ptx.count("wgmma.mma_async") >= 2 * rolled.ptx.count("wgmma.mma_async")


@ct.kernel
def copy(x, out, UNROLL: ct.Constant):
    tile = ct.load(x, ct.bid(0), 16384, eviction=FIRST, unroll=UNROLL)
    ct.store(out, ct.bid(0), tile, eviction=LAST, unroll=UNROLL)


@pytest.mark.parametrize(("dtype", "step"), [(np.int8, 3), (np.float32, 1), (np.float64, 2)])
def test_hints_on_a_copy(launch, dtype, step):
    x, out = integers(20000 * step, dtype)[::step], Output((20000,), dtype)
    launch((2,), copy, x, out.array, 2)
    out.check(x)
    loads = [
        ct.compile(copy, (x, out.array, unroll)).ptx.count("ld.global.nc.L2::cache_hint") for unroll in (1, 2, None)
    ]
    assert loads[:2] == [1, 2] and loads[2] > 2


def test_a_loop_that_breaks_keeps_its_factor(launch):
    @ct.kernel
    def sum_until_negative(x, out):
        total = 0
        for i in ct.range(1, x.shape[0], 2, unroll=3):
            item = ct.load(x, i, ())
            if item < 0:
                break
            total += item
        ct.store(out, 0, total)

    x, out = np.array([9, 1, 9, 2, 9, 3, 9, 4, 9, -1, 9, 5], np.int32), np.zeros(1, np.int32)
    launch((1,), sum_until_negative, x, out)
    assert out[0] == 10


@pytest.mark.parametrize("factor", [0, 65])
def test_a_factor_out_of_range_is_refused(factor):
    x = np.zeros(4, np.int8)
    with pytest.raises(ct.TileValueError, match=f"unroll must be from 1 to 64, not {factor}"):
        ct.compile(copy, (x, x.copy(), factor))


def test_hints_on_picked_rows(launch):
    @ct.kernel
    def copy_rows(x, rows, out):
        indices = ct.load(rows, 0, 16), ct.Slice(0, 64)
        tile = ct.load_advanced_indexing(x, indices, eviction=FIRST, unroll=1)
        ct.store_advanced_indexing(out, indices, tile, eviction=LAST, unroll=2)

    x, rows, out = integers((16, 64), np.float32), np.arange(16, dtype=np.int32)[::-1].copy(), Output((16, 64))
    launch((1,), copy_rows, x, rows, out.array)
    out.check(x)
    ptx = ct.compile(copy_rows, (x, rows, out.array)).ptx
    assert "evict_first" in ptx and "evict_last" in ptx


def test_no_loop_puts_an_accumulator_in_local_memory(launch):
    @ct.kernel
    def kernel(a, b, c):
        acc = ct.load(c, (0, 0), (64, 64), unroll=1)
        for k in range(ct.num_tiles(a, 1, (64, 64))):
            acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
        ct.store(c, (0, 0), acc + 1, allow_tma=False, unroll=1)

    a, b, c = integers((64, 128)), integers((128, 64)), integers((64, 64), np.float32)
    expected = product(a, b) + c + 1
    launch((1,), kernel, a, b, c)
    np.testing.assert_array_equal(c, expected)
    compiled = ct.compile(kernel, (a, b, c), target="sm_90a")
    assert "st.local" not in compiled.ptx and "unroll is ignored" in str(compiled.report)
