"""Kernels without products, which index as Inductor's do."""

import re

import pytest
import torch
import triton
import triton.language as tl

import hocket as ct
import hocket.triton
from hocket._runtime import kernel as launching

from . import random_flat


@pytest.fixture
def compiled(monkeypatch):
    """What the launches would have run."""
    kernels = []

    def compile_instead(stream, grid, kernel, arguments):
        kernels.append(ct.compile(kernel, arguments, target="sm_90a"))
        return True

    monkeypatch.setattr(launching, "interceptor", compile_instead)
    return kernels


def accesses(kernel):
    """The kinds and widths, with how many there are of each."""
    found = re.findall(r"\b(ld|st)\.global\S*?\.(v\d\.)?[a-z](\d+)\s", kernel.ptx)
    widths = [(kind, int(bits) * int(lanes[1:2] or 1) // 8) for kind, lanes, bits in found]
    return {each: widths.count(each) for each in widths}


@triton.jit
def scaled_rows(x, scales, out, n):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i % 40 + 48 * (i // 40), tl.load(x + i, i < n) * tl.load(scales + i // 40, i < n), i < n)


@pytest.mark.backends("emulator")
def test_runs_survive_a_division_by_a_multiple_of_eight(compiled):
    x = torch.zeros(1024, dtype=torch.float16)
    scaled_rows[(1,)](x, x, x.clone(), 512)
    assert accesses(compiled[0]) == {("ld", 16): 2, ("ld", 2): 2, ("st", 16): 2}


@triton.jit
def turned(x, out, n):
    i, j = (tl.program_id(0) * 32 + tl.arange(0, 32))[:, None], tl.arange(0, 32)[None, :]
    tl.store(out + i * 32 + j, tl.load(x + (i % n + j * 1001)))


@pytest.mark.backends("emulator")
def test_lanes_follow_the_axis_along_which_most_addresses_are_neighbours(compiled):
    x = torch.zeros(40000)
    turned[(1,)](x, x.clone(), 7)
    assert "ld.shared" in compiled[0].ptx and accesses(compiled[0])["st", 16] == 2


@triton.jit
def turned_to_odd_rows(x, out):
    i, j = (tl.program_id(0) * 32 + tl.arange(0, 32))[:, None], tl.arange(0, 32)[None, :]
    tl.store(out + i * 33 + j, tl.load(x + i + j * 1024).to(tl.float32))


@pytest.mark.backends("emulator")
def test_a_warp_stores_whole_lines_of_a_transpose(compiled):
    turned_to_odd_rows[(1,)](torch.zeros(8, dtype=torch.float16), torch.zeros(8))
    assert "st.shared" in compiled[0].ptx and accesses(compiled[0]) == {("ld", 16): 1, ("st", 4): 8}


@triton.jit
def turned_beside_pairs(x, table, out):
    i, j = (tl.program_id(0) * 32 + tl.arange(0, 32))[:, None], tl.arange(0, 32)[None, :]
    pairs = tl.load(table + (i * 128 + j // 2 * 2), j % 2 == 0, 1.0)
    tl.store(out + i * 32 + j, tl.load(x + i + j * 1024) * pairs * tl.load(table + i * 128 + j))


@pytest.mark.backends("emulator")
def test_only_the_tile_that_lies_along_the_rarer_axis_is_converted(compiled):
    turned_beside_pairs[(1,)](torch.zeros(8), torch.zeros(8), torch.zeros(8))
    assert compiled[0].cuda.partition("hocket_turned")[2].count("hk::sync<") == 1
    assert accesses(compiled[0])["ld", 16] >= 2


@triton.jit
def weighted_sums(x, weights, out):
    i, r = (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None], tl.arange(0, 8)[None, :]
    terms = tl.load(weights + (r + 8 * (i // 96))) * tl.load(x + (i % 96 + 96 * r + 768 * (i // 96)))
    tl.store(out + i, tl.sum(terms, 1)[:, None])


def test_weights_that_many_columns_share_are_loaded_where_they_are_needed(device):
    x, weights = torch.randint(9, (2, 8, 96), device=device).float(), torch.randint(9, (2, 8, 1), device=device).float()
    weighted_sums[(3,)](x, weights, out := torch.zeros(2, 96, device=device))
    assert torch.equal(out, (x * weights).sum(1))


@pytest.mark.backends("emulator")
def test_such_weights_are_not_converted(compiled):
    weighted_sums[(3,)](torch.zeros(8), torch.zeros(8), torch.zeros(8))
    before_the_sum = compiled[0].cuda.partition("hocket_weighted")[2].partition("hk::shuffle")[0]
    assert "hk::sync" not in before_the_sum and accesses(compiled[0])["ld", 4] < 8


@triton.jit
def swapped_pairs(x, out):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    of_even, of_odd = tl.load(x + (i // 2 * 2 + 1), i % 2 == 0, 0.0), tl.load(x + i // 2 * 2, i % 2 == 1, 0.0)
    tl.store(out + i, of_even - of_odd)


def test_interleaved_halves_are_told_apart(device):
    x = torch.randn(256, 2, device=device)
    swapped_pairs[(1,)](x, out := torch.zeros_like(x))
    assert torch.equal(out, torch.stack([x[:, 1], -x[:, 0]], 1))


@triton.jit
def column(x, out):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, tl.load(x + i * 392))


@pytest.mark.backends("emulator")
def test_threads_hold_whole_pairs_and_a_strided_load_shortens_no_run(compiled):
    swapped_pairs[(1,)](torch.zeros(8), torch.zeros(8, dtype=torch.float16))
    column[(1,)](torch.zeros(8), torch.zeros(8, dtype=torch.float16))
    assert ("st", 2) not in accesses(compiled[0]) and accesses(compiled[1])["st", 16] == 2


@triton.jit
def row_maxima(x, out):
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out + row, tl.max(tl.load(x + row[:, None] * 128 + tl.arange(0, 128)[None, :]), 1))


def test_only_the_lanes_of_one_line_share_a_row_that_is_reduced(device):
    x = torch.randn(32, 128, device=device)
    row_maxima[(2,)](x, out := torch.zeros(32, device=device))
    assert torch.equal(out, x.amax(1))


@pytest.mark.backends("emulator")
def test_short_rows_take_few_shuffles(compiled):
    row_maxima[(2,)](torch.zeros(8), torch.zeros(8))
    assert compiled[0].ptx.count("shfl.sync") == 3 and accesses(compiled[0])["ld", 16] == 4


@triton.jit
def triangle(out):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, i % 400 <= i // 400)


@pytest.mark.backends("emulator")
def test_a_quotient_that_no_address_needs_is_found_once_for_each_run(compiled):
    triangle[(1,)](torch.zeros(512, dtype=torch.int8))
    assert "trunc" not in compiled[0].cuda.partition("hocket_triangle")[2]


@triton.jit
def quotients(x, counts, out):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.sigmoid(tl.load(x + i)))
    tl.store(out + 128 + i, tl.load(x + i) / tl.load(counts + i))


def test_divisors_that_are_not_tested_may_be_as_extreme_as_they_can(device):
    x = torch.tensor([-88.5, -87.0, -torch.inf, torch.nan, 0.0, 1e-40, 3.0, 3e38] * 16)
    counts = torch.tensor([0, 1, -(2**63), 49]).repeat_interleave(32)
    quotients[(1,)](x.to(device), counts.to(device), out := torch.zeros(256, device=device))
    expected = torch.cat([x.double().sigmoid(), x.double() / counts]).float()
    torch.testing.assert_close(out.cpu(), expected, atol=1e-44, rtol=2e-5, equal_nan=True)


@triton.jit
def reversed_plus_one(x, out, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + n - 1 - i) + 1)


@pytest.mark.backends("emulator")
def test_a_kernel_awaits_the_previous_one_before_it_loads(compiled):
    reversed_plus_one[(1,)](torch.zeros(8), torch.zeros(8), 256)
    assert compiled[0].ptx.index("griddepcontrol.wait") < compiled[0].ptx.index("ld.global")
    assert ".nc" not in compiled[0].ptx


@pytest.mark.backends("gpu")
@pytest.mark.parametrize("blocks", [1, 100, 5000])
def test_kernels_that_start_early_keep_their_order(blocks, device):
    start = torch.arange(256 * blocks, dtype=torch.int32, device=device)
    x, y = start.clone(), torch.zeros_like(start)

    def chain():
        for _ in range(100):
            reversed_plus_one[(blocks,)](x, y, len(x))
            reversed_plus_one[(blocks,)](y, x, len(x))
            x.sub_(1)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    graph.replay()
    assert torch.equal(x, start + 200)


@triton.jit
def column_sums(x, out, rows, COLUMNS: tl.constexpr):
    i, j, total = tl.arange(0, 16)[:, None], tl.program_id(0) * 64 + tl.arange(0, 64), tl.full((64,), 1.0, tl.float32)
    for row in range(0, rows, 16):
        total += tl.sum(tl.load(x + (row + i) * 128 + j, j < COLUMNS), 0)
    tl.store(out + j, total, j < COLUMNS)


def test_ragged_columns_are_summed_with_no_test_or_exchange_in_a_step(device):
    x = torch.randint(9, (80, 128), device=device).float()
    column_sums[(2,)](x, out := torch.zeros(102, device=device), 80, 102)
    assert torch.equal(out, 1 + x[:, :102].sum(0))
    assert "after the loop" in str(hocket.triton.report(column_sums)[0])


@pytest.mark.backends("emulator")
def test_loads_are_no_wider_than_a_mask_that_divides_them_in_every_step(compiled):
    column_sums[(2,)](torch.zeros(8), torch.zeros(8), 80, 102)
    assert {width for kind, width in accesses(compiled[0]) if kind == "ld"} == {8}


@pytest.mark.backends("emulator")
def test_a_loop_keeps_its_read_only_loads_and_does_not_start_early(compiled):
    column_sums[(2,)](torch.zeros(8), torch.zeros(8), 80, 102)
    assert ".nc" in compiled[0].ptx and "griddepcontrol" not in compiled[0].ptx


@pytest.mark.backends("emulator", "gpu")
def test_a_few_blocks_get_more_warps(device):
    @triton.jit
    def running(x, out, ROWS: tl.constexpr):
        row = tl.program_id(0) + tl.arange(0, 1)[:, None]
        at = row * 1024 + tl.arange(0, 1024)[None, :]
        tl.store(out + at, tl.cumsum(tl.load(x + at, row < ROWS), 1), row < ROWS)

    x = torch.randint(9, (2, 1024), dtype=torch.int32, device=device)
    for rows in 2, 10_000:
        running[(2,)](x, out := torch.zeros_like(x), rows)
        assert torch.equal(out, x.cumsum(1).int())
    assert [report.threads for report in hocket.triton.report(running)] == [256, 64]


@pytest.mark.backends("emulator", "gpu")
def test_a_loop_that_only_adds_up_gets_more_warps(device):
    @triton.jit
    def total(x, out, length, TAKES_ROOTS: tl.constexpr):
        sums = tl.zeros((2048,), tl.float32)
        for first in range(0, length, 2048):
            tile = tl.load(x + tl.program_id(0) * length + first + tl.arange(0, 2048))
            sums += tl.sqrt(tile) if TAKES_ROOTS else tile
        tl.store(out + tl.program_id(0), tl.sum(sums))

    for takes_roots in False, True:
        total[(2,)](torch.ones(2, 4096, device=device), out := torch.zeros(2, device=device), 4096, takes_roots)
        assert out.tolist() == [4096, 4096]
    assert [report.threads for report in hocket.triton.report(total)] == [256, 128]


@pytest.mark.parametrize("by", [0, 256])
def test_a_second_sweep_runs_backward_only_if_its_steps_are_independent(by, device):
    @triton.jit
    def centred(x, start: tl.constexpr, n, BY: tl.constexpr):
        total = 0.0
        for first in range(start, n, 256):
            i = first + tl.arange(0, 256)
            total += tl.sum(tl.load(x + i, i < n))
        for first in range(start, n, 256):
            i = first + tl.arange(0, 256)
            tl.store(x + i, tl.load(x + i + BY, i < n) - total, i < n)
            tl.debug_barrier()

    for start, n in (256, 1008), (256, 16), (256, 768):
        x = torch.randint(9, (1300,), device=device).float()
        expected = x.clone()
        expected[start:n] = x[start + by : n + by] - x[start:n].sum()
        centred[(1,)](x, start, n, by)
        assert torch.equal(x, expected)
    assert ("runs backward" in str(hocket.triton.report(centred)[-1])) == (by == 0)


@triton.jit
def waves(x, out):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, tl.sin(tl.load(x + i)))
    tl.store(out + 512 + i, tl.cos(tl.load(x + i)))


def test_sines_of_large_and_small_angles_share_a_run(device):
    angles = torch.tensor([0.5, -3e7, 105614.9, 105615.0, torch.inf, torch.nan, -0.0, 1e30] * 32 + [*range(256)])
    waves[(1,)](angles.to(device), out := torch.zeros(1024, device=device))
    expected = torch.cat([angles.double().sin(), angles.double().cos()]).float()
    torch.testing.assert_close(out.cpu(), expected, atol=3e-7, rtol=0, equal_nan=True)


@triton.jit
def widened(x, out):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, tl.load(x + i).to(tl.bfloat16))


def test_every_byte_is_a_bfloat16(device):
    x = torch.arange(-128, 128, dtype=torch.int8, device=device)
    widened[(1,)](x, out := torch.ones(256, dtype=torch.bfloat16, device=device))
    assert torch.equal(out.view(torch.int16), x.bfloat16().view(torch.int16))


@triton.jit
def divided(x, out, n):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, tl.load(x + i) // n)
    tl.store(out + 512 + i, tl.load(x + i) % n)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_tile_is_divided_by_an_argument(dtype, device):
    most = torch.iinfo(dtype).max
    for n in (3, 641, 2**31 - 1, -7):
        near = [
            n - 1,
            n,
            2**31 - 1,
            (2**31 - 1) // abs(n) * abs(n),
            min(2**32 - 1, most),
            min(2**32, most),
            most,
            -most,
        ]
        x = torch.tensor([*range(2**31 - 256, 2**31), *(each for each in near for _ in range(32))], dtype=dtype)
        divided[(1,)](x.to(device), out := torch.zeros(1024, dtype=dtype, device=device), n)
        assert torch.equal(out.cpu(), torch.cat([x.div(n, rounding_mode="trunc"), x.fmod(n)]))


@triton.jit
def updated(x, BACK: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x + i, tl.load(x + (i + 8 * BACK)) + 1)


@pytest.mark.backends("emulator")
def test_threads_meet_before_a_store_only_if_others_have_loaded_its_places(compiled):
    for back in (0, 1):
        updated[(1,)](torch.zeros(1032), back)
    assert ["hk::sync<" in each.cuda.partition("hocket_updated")[2] for each in compiled] == [False, True]


@triton.jit
def by_address(addresses, out):
    x = tl.load(addresses).to(tl.pointer_type(tl.float16))
    at, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.zeros((64, 64), tl.float32)
    for step in range(2):
        total += tl.dot(tl.load(x + at), tl.load(x + step * 4096 + at))
    tl.store(out + at, total)


@pytest.mark.parametrize("skipped", [0, 1])
def test_tiles_at_a_loaded_address_are_copied_whether_it_is_aligned_or_not(skipped, device):
    x = torch.randint(4, (8200,), device=device).half()[skipped:][:8192].view(2, 64, 64)
    by_address[(1,)](torch.tensor([x.data_ptr()], device=device), out := torch.zeros(64, 64, device=device))
    assert torch.equal(out, x[0].float() @ x.float().sum(0))


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("seed", range(6))
def test_a_random_kernel_agrees_with_the_interpreter(seed, backend):
    random_flat.check(seed, backend)
