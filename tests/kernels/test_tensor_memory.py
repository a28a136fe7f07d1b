"""Products in the tensor memory of data-centre Blackwell, on the emulator. No such GPU has run them."""

import ml_dtypes
import numpy as np
import pytest

import hocket as ct

from ..through_explicit import kernel_in
from .support import Int, Output, aligned, bf16, check_matmul, integers, matmul, product

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
ONE_THREAD = "one thread issues this product"

pytestmark = [pytest.mark.backends("emulator"), pytest.mark.as_written]


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_100a")


def native(kernel, arguments):
    compiled = ct.compile(kernel, arguments)
    report = compiled.report
    assert report.verdict == "proved" and report.spill_bytes == 0, str(report)
    assert "tcgen05.mma" in compiled.ptx and "mma.sync" not in compiled.ptx, str(report)
    assert "never run on hardware" in str(report)
    return compiled


@pytest.mark.parametrize(
    ("left", "right", "orders", "tiles", "kind"),
    [
        (bf16, bf16, "CF", (128, 256, 64), "f16"),
        (np.float16, np.float16, "FC", (256, 96, 32), "f16"),
        (bf16, bf16, "CC", (192, 40, 16), "f16"),
        (E4M3, E5M2, "CF", (128, 128, 128), "f8f6f4"),
        (np.int8, np.int8, "CF", (128, 64, 64), "i8"),
    ],
    ids=str,
)
def test_one_thread_multiplies_ahead_of_the_epilogue(launch, left, right, orders, tiles, kind):
    a = aligned(integers((400, 304), left), orders[0], outside=0)
    b = aligned(integers((304, 272), right), orders[1], outside=0)
    compiled = native(matmul, check_matmul(launch, a, b, tiles))
    assert [role.name for role in compiled.report.roles] == ["consumer", "multiplier", "producer"]
    assert f"kind::{kind}" in compiled.ptx and ONE_THREAD in str(compiled.report)
    assert compiled.report.channels[-1].depth == 2


@pytest.mark.parametrize(
    "schedule", [ct.Schedule(specialize=False), ct.Schedule(blocks_per_sm=2), ct.Schedule(split_k=2)], ids=str
)
def test_other_schedules_use_it_too(launch, schedule):
    kernel = matmul.replace_hints(schedule=schedule)
    native(kernel, check_matmul(launch, integers((200, 400)), integers((400, 144)), (128, 64, 64), kernel=kernel))


def test_int8_goes_to_the_next_unit_where_tcgen05_lacks_it():
    a = integers((256, 256), np.int8)
    compiled = ct.compile(matmul, (a, a.T, np.zeros((256, 256), np.int32), 128, 128, 64), target="sm_103a")
    assert "uses mma.sync: tcgen05 does not take int8" in str(compiled.report)


@ct.kernel
def some_steps(a, b, counts, c):
    acc = ct.zeros((128, 64), ct.float32)
    for k in range(ct.load(counts, ct.bid(0), ())):
        acc = ct.mma(ct.load(a, (ct.bid(0), k), (128, 32)), ct.load(b, (k, 0), (32, 64)), acc)
    ct.store(c, (ct.bid(0), 0), acc)


def test_a_sum_of_no_products_is_zero(launch):
    counts = np.array([0, 3, 2, 1, 0, 0, 3, 0], np.int32)
    a, b, out = integers((1024, 96)), integers((96, 64)), Output((1024, 64))
    launch((8,), some_steps, a, b, counts, out.array)
    out.check(product(a * (np.arange(96) < 32 * counts.repeat(128)[:, None]), b))
    assert ONE_THREAD in str(native(some_steps, (a, b, counts, out.array)).report)


@ct.kernel
def batched(a, b, c):
    acc = ct.zeros((1, 128, 128), ct.float32)
    for k in range(a.shape[2] // 32):
        acc = ct.mma(ct.load(a, (ct.bid(0), 0, k), (1, 128, 32)), ct.load(b, (ct.bid(0), k, 0), (1, 32, 128)), acc)
    ct.store(c, (ct.bid(0), 0, 0), acc)


def test_a_batch_of_one_is_a_matrix(launch):
    a, b, out = integers((4, 128, 96)), integers((4, 96, 128)), Output((4, 128, 128))
    launch((4,), batched, a, b, out.array)
    out.check(product(a, b))
    assert ONE_THREAD in str(native(batched, (a, b, out.array)).report)


@ct.kernel
def chain(q, k, v, out, ROWS: Int):
    """As in attention, most steps scale the sum by 1."""
    query = ct.load(q, (ct.bid(0), 0), (ROWS, 32))
    top, acc = ct.zeros((ROWS, 1), ct.float32), ct.zeros((ROWS, 64), ct.float32)
    for j in range(k.shape[0] // 64):
        scores = ct.mma(query, ct.load(k, (j, 0), (64, 32)).transpose(), ct.zeros((ROWS, 64), ct.float32))
        own = ct.max(scores, 1, keepdims=True)
        factor, top = ct.where(own > top, 0.5, 1), ct.maximum(top, own)
        acc = ct.mma(scores.astype(v.dtype), ct.load(v, (j, 0), (64, 64)), acc * factor)
    ct.store(out, (ct.bid(0), 0), acc)


def run_chain(launch, kernel, rows):
    q, k, v, out = integers((4 * rows, 32)), integers((384, 32)), integers((384, 64)), Output((4 * rows, 64))
    launch((4,), kernel, q, k, v, out.array, rows)
    top, acc = 0, 0
    for j in range(0, 384, 64):
        scores = product(q, k[j : j + 64].T)
        own = scores.max(1, keepdims=True)
        top, acc = np.maximum(top, own), acc * np.where(own > top, 0.5, 1) + product(scores, v[j : j + 64])
    out.check(acc)
    return q, k, v, out.array, rows


@pytest.mark.parametrize("rows", [64, 128])
def test_a_computed_operand_and_a_scaled_sum_stay_in_tensor_memory(launch, rows):
    report = str(native(chain, run_chain(launch, chain, rows)).report)
    assert "left operand of this product goes through tensor memory" in report and "skips scaling" in report
    assert (ONE_THREAD in report) == ("needs an operand from its registers" in report) == (rows == 128)


def test_the_explicit_form_is_lowered_alike(launch):
    compiled = native(chain, run_chain(launch, chain, 128))
    written = kernel_in(compiled.explicit)
    report = native(written, run_chain(launch, written, 128)).report
    assert ONE_THREAD in str(report) and "skips scaling" in str(report)


@ct.kernel
def futures_in_flight(a, b, c, COUNT: Int):
    with ct.role("main", warp_groups=2):
        x = ct.load(a, (0, 0), (128, 32))
        zeros = ct.zeros((128, 128), ct.float32)
        futures = tuple(ct.mma_async(x, ct.load(b, (0, j), (32, 128)), zeros) for j in ct.static_iter(range(COUNT)))
        for j in ct.static_iter(range(COUNT)):
            ct.store(c, (0, j), futures[j].wait())


@pytest.mark.parametrize("count", [3, 5])
def test_futures_that_find_no_columns_wait_in_registers(launch, count):
    a, b, out = integers((128, 32)), integers((32, 128 * count)), Output((128, 128 * count))
    launch((1,), futures_in_flight, a, b, out.array, count)
    out.check(product(a, b))
    report = ct.compile(futures_in_flight, (a, b, out.array, count)).report
    assert report.verdict == "proved" and ("tensor memory is full" in str(report)) == (count == 5)


@ct.kernel
def thin_batch(a, b, c):
    acc = ct.load(c, (0, 0, 0), (4, 16, 8))
    for k in range(a.shape[2] // 64):
        acc = ct.mma(ct.load(a, (0, 0, k), (4, 16, 64)), ct.load(b, (0, 0, k), (4, 8, 64)).transpose(1, 2), acc)
    ct.store(c, (0, 0, 0), acc)


def test_a_batch_of_thin_products_is_the_diagonal_of_one(launch):
    a, b, c = integers((4, 16, 192)), integers((4, 8, 192)), integers((4, 16, 8), np.float32)
    a[1, 3, 5] = b[2, 1, 7] = np.nan  # which must stay in their own matrices
    expected = c + a.astype(float) @ b.astype(float).mT
    launch((1,), thin_batch, a, b, c)
    np.testing.assert_array_equal(c, expected)
    assert "diagonal of one" in str(native(thin_batch, (a, b, c)).report)


@pytest.mark.parametrize("tiles", [(16, 8, 64), (8, 32, 64)], ids=str)
def test_a_thin_sum_has_its_longer_side_padded(launch, tiles):
    report = str(native(matmul, check_matmul(launch, integers((40, 192)), integers((192, 40)), tiles)).report)
    assert f"an axis of {max(tiles[:2])} is padded to 64" in report


@ct.kernel(schedule=ct.Schedule(blocks_per_sm=1))
def two_formats(a, b, c):
    acc = ct.zeros((128, 128), ct.float32)
    for x in ct.static_iter((a, b)):
        for k in range(x.shape[1] // 32):
            tile = ct.load(x, (0, k), (128, 32))
            acc = ct.mma(tile, tile.transpose(), acc)
    ct.store(c, (0, 0), acc)


def test_products_of_one_kind_follow_each_other_whatever_their_formats(launch):
    a, b, out = integers((128, 64), bf16), integers((128, 64), np.float16), Output((128, 128))
    launch((1,), two_formats, a, b, out.array)
    out.check(product(a, a.T) + product(b, b.T))
    assert ONE_THREAD in str(native(two_formats, (a, b, out.array)).report)


def test_an_sm_holds_no_block_that_would_wait_for_columns():
    a, shallow = integers((256, 256)), matmul.replace_hints(schedule=ct.Schedule(depth=2))
    report = native(shallow, (a, a, a.copy(), 128, 256, 16)).report  # whose sums take all the columns
    assert 2 * (report.shared_bytes + 1024) > 228 * 1024
