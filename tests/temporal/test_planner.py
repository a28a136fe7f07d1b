"""A plan that spills, stalls or does not fit gives way to one that does better, and the report says why."""

import numpy as np
import pytest

import hocket as ct

from ..kernels.support import Int, Output, bf16, integers, matmul, product

pytestmark = pytest.mark.as_written
on_hopper = pytest.mark.backends("emulator", "gpu")


def dot(x, y):
    return ct.mma(x, y, ct.zeros((x.shape[0], y.shape[1]), ct.float32))


def compiled_for(kernel, *args):
    return ct.compile(kernel, args, target="sm_90a")


def says(lines, *phrases):
    return any(all(phrase in line for phrase in phrases) for line in lines)


@ct.kernel
def chain(q, k, v, out, ROWS: Int, STEP: Int, WIDTH: Int):
    x, acc = ct.load(q, (0, 0), (ROWS, WIDTH)), ct.zeros((ROWS, WIDTH), ct.float32)
    for i in range(k.shape[0] // STEP):
        weights = ct.maximum(ct.minimum(dot(x, ct.load(k, (i, 0), (STEP, WIDTH)).transpose()), 2), -2)
        acc = ct.mma(weights.astype(q.dtype), ct.load(v, (i, 0), (STEP, WIDTH)), acc)
    ct.store(out, (0, 0), acc)


def chain_arguments(rows, step, width):
    q, k, v = integers((rows, width)), integers((3 * step, width), seed=1), integers((3 * step, width), seed=2)
    return (q, k, v, np.zeros((rows, width), np.float32), rows, step, width)


def test_the_count_of_registers_agrees_with_ptxas():
    """With three blocks on an SM a thread has 80 registers, with two 128, and neither trades them."""
    a = integers((256, 256))
    for columns, blocks in (64, 3), (128, 2):
        report = compiled_for(matmul.replace_hints(occupancy=3), a, a, a.copy(), 64, columns, 32).report
        assert report.spill_bytes == 0
        assert says(report.choices, "occupancy=3 is followed") == (blocks == 3), str(report)
    assert says(report.fallbacks, "an SM holds 2 blocks: otherwise a thread needs about 88 registers here, and has 80")


def test_ping_pong_is_given_up_where_its_sums_would_spill():
    kernel = chain.replace_hints(schedule=ct.Schedule(ping_pong=True))
    report = compiled_for(kernel, *chain_arguments(128, 128, 128)).report
    assert [role.warps for role in report.roles] == [8, 4] and report.spill_bytes == 0, str(report)
    assert says(report.fallbacks, "8 warps compute together: otherwise a thread needs about"), str(report)


@ct.kernel(occupancy=2)
def powers(x, out):
    """The planner does not count the registers that a float64 power takes inside."""
    ct.store(out, (0,), ct.load(x, (0,), (8192,)) ** ct.load(x, (1,), (8192,)))


def test_a_spill_that_only_ptxas_sees_costs_one_more_build_and_none_when_warm(monkeypatch, tmp_path):
    monkeypatch.setenv("HOCKET_CACHE_DIR", str(tmp_path))
    args = np.ones(2 * 8192), np.zeros(8192)
    cold = compiled_for(powers.replace_hints(), *args)
    assert cold.report.spill_bytes == 0 and "otherwise each thread spills" in str(cold.report), str(cold.report)
    files = {file: file.stat().st_ino for file in tmp_path.iterdir()}
    assert len(files) == 2

    warm = compiled_for(powers.replace_hints(), *args)
    assert (warm.cubin, str(warm.report)) == (cold.cubin, str(cold.report))
    assert {file: file.stat().st_ino for file in tmp_path.iterdir()} == files


@ct.kernel
def latent(q, pages, out):
    x, acc = ct.load(q, (0, 0), (64, 512)), ct.zeros((64, 512), ct.float32)
    extra = ct.load(q, (0, 8), (64, 64))
    for i in range(pages.shape[0] // 64):
        page, tail = ct.load(pages, (i, 0), (64, 512)), ct.load(pages, (i, 8), (64, 64))
        scores = ct.mma(extra, tail.transpose(), dot(x, page.transpose()))
        acc = ct.mma(ct.maximum(ct.minimum(scores, 2), -2).astype(q.dtype), page, acc)
    ct.store(out, (0, 0), acc)


@on_hopper
def test_a_second_slot_comes_before_the_staging_of_stores(launch):
    q, pages, out = integers((64, 576)), integers((192, 576)), Output((64, 512))
    launch((1,), latent, q, pages, out.array)
    out.check(product(product(q, pages.T).clip(-2, 2), pages[:, :512]))
    compiled = compiled_for(latent, q, pages, out.array)
    assert {channel.name: channel.depth for channel in compiled.report.channels}["page"] == 2
    assert "cp.async.bulk.commit_group" not in compiled.ptx
    assert says(compiled.report.fallbacks, "stores do not use TMA: otherwise `page` has room for one slot")


@ct.kernel
def two_loops(x, w, other, out):
    acc = ct.zeros((128, 256), ct.float32)
    for k in range(x.shape[1] // 128):
        acc = ct.mma(ct.load(x, (0, k), (128, 128)), ct.load(w, (0, k), (256, 128)).transpose(), acc)
    for k in range(other.shape[1] // 128):
        acc = ct.mma(ct.load(other, (0, k), (128, 128)), ct.load(w, (0, k), (256, 128)).transpose(), acc)
    ct.store(out, (0, 0), acc)


@ct.kernel
def there_and_back(x, w, dx, dw):
    acc = ct.zeros((128, 256), ct.float32)
    for k in range(x.shape[1] // 64):
        acc = ct.mma(ct.load(x, (0, k), (128, 64)), ct.load(w, (0, k), (256, 64)).transpose(), acc)
    d = ct.maximum(ct.minimum(acc, 2), -2).astype(x.dtype)
    for k in range(x.shape[1] // 64):
        xt, wt = ct.load(x, (0, k), (128, 64)), ct.load(w, (0, k), (256, 64))
        ct.store(dx, (0, k), dot(d, wt))
        ct.store(dw, (0, k), dot(d.transpose(), xt))


def assert_two_deep_rings(kernel, *args):
    report = compiled_for(kernel, *args).report
    depths = [channel.depth for channel in report.channels if channel.name != "exchange"]
    assert len(depths) == 2 and min(depths) >= 2, str(report)
    assert says(report.choices, "share their rings") and report.verdict == "proved"


@on_hopper
@pytest.mark.parametrize("steps", [(3, 2), (1, 3)])
def test_loops_share_rings_for_tiles_of_different_arrays(launch, steps):
    x, other = (integers((128, 128 * n), seed=n) for n in steps)
    w, out = integers((256, 384)), Output((128, 256))
    launch((1,), two_loops, x, w, other, out.array)
    out.check(sum(product(each, w[:, : each.shape[1]].T) for each in (x, other)))
    assert_two_deep_rings(two_loops, x, w, other, out.array)


@on_hopper
def test_loops_share_rings_for_tiles_that_are_transposes(launch):
    x, w, dx, dw = integers((128, 192)), integers((256, 192)), Output((128, 192)), Output((256, 192))
    launch((1,), there_and_back, x, w, dx.array, dw.array)
    d = product(x, w.T).clip(-2, 2)
    dx.check(product(d, w))
    dw.check(product(d.T, x))
    assert_two_deep_rings(there_and_back, x, w, dx.array, dw.array)


@ct.kernel(occupancy=2)
def without_a_loop(k, v, out):
    keys = ct.load(k, (ct.bid(0), 0), (64, 128))
    scores = ct.minimum(dot(keys, keys.transpose()), 2)
    ct.store(out, (ct.bid(0), 0), dot(scores.astype(k.dtype), ct.load(v, (ct.bid(0), 0), (64, 128)) * 2))


@on_hopper
def test_roles_make_room_for_the_blocks_of_a_hint_where_there_is_no_loop(launch):
    k, v, out = integers((64, 128)), integers((64, 128), seed=1), Output((64, 128))
    launch((1,), without_a_loop, k, v, out.array)
    out.check(product(np.minimum(product(k, k.T), 2).astype(bf16), v * 2))
    report = compiled_for(without_a_loop, k, v, out.array).report
    assert report.shared_bytes <= 113 * 1024 and says(report.choices, "occupancy=2 is followed"), str(report)
    assert says(report.fallbacks, "no relay: otherwise an SM cannot hold the 2 blocks")


@ct.kernel
def products_of_some_rows(x, w, heights, out, IS_RAGGED: ct.Constant[bool]):
    i, group = ct.bid(0), ct.bid(1)
    if i * 64 < (ct.load(heights, 2 * group + i, ()) if IS_RAGGED else x.shape[1]):
        total = ct.zeros((1, 64, 64), ct.float32)
        for k in range(x.shape[2] // 64):
            total = ct.mma(ct.load(x, (group, i, k), (1, 64, 64)), ct.load(w, (group, k, 0), (1, 64, 64)), total)
        ct.store(out, (group, i, 0), total)


@pytest.mark.parametrize(
    ("is_ragged", "hint", "is_persistent"), [(True, None, False), (True, True, True), (False, None, True)]
)
def test_the_gpu_deals_blocks_that_each_read_whether_they_have_work(is_ragged, hint, is_persistent):
    x, out = np.zeros((2, 128, 128), np.float16), np.zeros((2, 128, 64), np.float32)
    kernel = products_of_some_rows.replace_hints(schedule=ct.Schedule(persistent=hint))
    report = ct.compile(kernel, (x, x, np.zeros(4, np.int32), out, is_ragged), target="sm_90a").report
    assert report.persistent == is_persistent
    assert any("leaves blocks idle" in choice for choice in report.choices) != is_persistent
