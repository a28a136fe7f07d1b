"""A loop that carries only running sums takes shorter steps than it was written with, where those fit better."""

import re

import numpy as np
import pytest

import hocket as ct

from ..random_programs.comparison import retiled
from .support import Int, Output, aligned, assert_specialized, check_matmul, integers, matmul, product
from .test_retiling import attend

Text = ct.Constant[str]


@pytest.mark.parametrize("tiles", [(128, 256, 128), (128, 128, 512)])
def test_a_deep_product_gets_slots_to_load_ahead_into(launch, tiles):
    args = check_matmul(launch, aligned(integers((128, 336))), aligned(integers((336, 128))), tiles)
    report = assert_specialized(matmul, *args)
    assert re.search(rf"an axis of {tiles[2]} is cut into \d steps", str(report)), str(report)
    assert min(channel.depth for channel in report.channels) >= 3, str(report)


@pytest.mark.parametrize("keys", [256, 512])
def test_long_rows_of_scores_are_computed_once(keys):
    def multiplied(keys):
        ptx = ct.compile(attend, (q, q, q, q.copy(), 128, keys, 128, False), target="sm_90a").ptx
        return re.findall(r"wgmma.mma_async\S*", ptx)

    q = aligned(integers((256, 128)))
    assert multiplied(keys) == multiplied(128)


@pytest.mark.parametrize(("tiles", "size", "cuts"), [((256, 256), 256, ["128", "64"]), ((256, 128), 64, ["128"])])
def test_rows_are_cut_first_and_then_steps_as_far_as_they_need(tiles, size, cuts):
    q = aligned(integers((256, size)))
    report = str(assert_specialized(attend, q, q, q, q.copy(), *tiles, size, False))
    assert re.findall(r"is cut into \d+ \w+ of (\d+)", report) == cuts and "the loop is rotated" in report


@ct.kernel
def attend_causally(q, k, v, out, scale: float, KEYS: Int):
    """Scales the peak of the scores, and masks only from the step that meets the diagonal."""
    first = ct.bid(0) * 128
    queries, rows = ct.load(q, (ct.bid(0), 0), (128, 128)), first + ct.arange(128, dtype=ct.int32)[:, None]
    top, total = ct.full((128, 1), -np.inf, ct.float32), ct.zeros((128, 1), ct.float32)
    acc = ct.zeros((128, 128), ct.float32)
    for j in range(ct.cdiv(first + 128, KEYS)):
        scores = ct.mma(queries, ct.load(k, (j, 0), (KEYS, 128)).transpose(), ct.zeros((128, KEYS), ct.float32))
        if j >= first // KEYS:
            scores = ct.where(j * KEYS + ct.arange(KEYS, dtype=ct.int32)[None, :] <= rows, scores, -np.inf)
        new = max(top, ct.max(scores, 1, keepdims=True) * scale)
        weights, decay, top = ct.exp2(scores * scale - new), ct.exp2(top - new), new
        total = total * decay + ct.sum(weights, 1, keepdims=True)
        acc = ct.mma(weights.astype(v.dtype), ct.load(v, (j, 0), (KEYS, 128)), acc * decay)
    ct.store(out, (ct.bid(0), 0), acc / total)


def test_shorter_steps_are_still_rotated_and_split(launch):
    q, k, v = (aligned(integers((rows, 128), seed=i, low=-1, high=2)) for i, rows in enumerate((384, 512, 512)))
    out = Output((384, 128))
    launch((3,), attend_causally, q, k, v, out.array, 0.125, 256)
    weights = np.tril(np.exp2(product(q, k.T) / 8))
    out.check(product(weights / weights.sum(1, keepdims=True), v), 1e-2)
    report = str(assert_specialized(attend_causally, q, k, v, out.array, 0.125, 256))
    assert all(step in report for step in ("2 steps of 128", "the loop is rotated", "the loop is split")), report


@ct.kernel
def weigh(x, v, out, tops, steps: int, scale: float, FORM: Text, N: Int):
    top, total = ct.full((N, 1), -np.inf, ct.float32), ct.zeros((N, 1), ct.float32)
    acc = ct.zeros((N, N), ct.float32)
    for j in range(steps):
        scores = ct.load(x, (0, j), (N, 8))
        new = ct.maximum(top, ct.max(scores, 1, keepdims=True))
        weights, decay = ct.exp(scores - new), ct.exp(top - new)
        if FORM == "scaled after":
            weights, decay = ct.exp2((scores - new) * scale), ct.exp2((top - new) * scale)
        if FORM == "scaled before":
            weights, decay = ct.exp2(scores * scale - new * scale), ct.exp2((top - new) * scale)
        if FORM == "scaled peak":
            new = ct.maximum(top, ct.max(scores, 1, keepdims=True) * scale)
            weights, decay = ct.exp2(scores * scale - new), ct.exp2(top - new)
        if FORM == "guarded":
            safe = ct.where(new == -np.inf, 0, new)
            weights, decay = ct.exp(scores - safe), ct.exp(top - safe)
        if FORM == "two bases":
            decay = ct.exp2(top - new)
        if FORM == "two scales":
            weights = ct.exp((scores - new) * scale)
        if FORM == "other scores":
            weights = ct.exp(abs(scores) - new)
        total = total * decay + ct.sum(weights * weights if FORM == "squares" else weights, 1, keepdims=True)
        if FORM == "counts steps":
            total += 1
        if FORM == "stores weights":
            ct.store(x, (1, j), weights)
        if FORM == "counts in memory":
            ct.atomic_add(tops, (0, 1), 1.0, memory_order=ct.MemoryOrder.RELAXED)
        kept = acc if FORM == "no decay" else acc * (decay.transpose() if FORM == "decays columns" else decay)
        acc, top = ct.mma(weights, ct.load(v, (j, 0), (8, N)), kept), new
    ct.store(out, (0, 0), acc / total)
    ct.store(tops, (0, 0), top)


def weighed(form):
    x = integers((8, 24), np.float32)
    x[1, :4] = x[2, :8] = x[3, 8:12] = -np.inf  # the first part of a step, a whole step, and a later part
    return x, integers((24, 4), np.float32), np.zeros((4, 4), np.float32), np.zeros((4, 2), np.float32), 3, 1.5, form, 4


@pytest.mark.parametrize("form", ["plain", "scaled after", "scaled before", "scaled peak", "guarded"])
def test_sums_relative_to_a_running_maximum_keep_their_values(monkeypatch, form):
    monkeypatch.setenv("HOCKET_BACKEND", "interpreter")
    expected, found = weighed(form), weighed(form)
    shortened, has_changed = retiled(weigh, found, ["shorten"])
    ct.launch(None, (1,), weigh, expected)
    ct.launch(None, (1,), shortened, found)
    assert has_changed and np.isnan(expected[2]).any(1).tolist() == [False, False, form != "guarded", False]
    np.testing.assert_allclose(found[2], expected[2], atol=1e-5)
    np.testing.assert_array_equal(found[3], expected[3])


def test_a_peak_with_a_negative_factor_is_that_of_the_whole_step(monkeypatch):
    monkeypatch.setenv("HOCKET_BACKEND", "interpreter")
    x = np.random.default_rng(0).standard_normal((8, 24), np.float32)
    expected, found = ((x, *weighed("")[1:5], -1.5, "scaled peak", 4) for _ in range(2))
    ct.launch(None, (1,), weigh, expected)
    ct.launch(None, (1,), retiled(weigh, found, ["shorten"])[0], found)
    np.testing.assert_allclose(found[2], expected[2], atol=1e-5)
    np.testing.assert_array_equal(found[3][:, 0], (x[:4].reshape(4, 3, 8).max(2) * np.float32(-1.5)).max(1))


@pytest.mark.parametrize(
    "form",
    [
        *("two bases", "two scales", "other scores", "squares", "no decay", "decays columns"),
        *("counts steps", "counts in memory", "stores weights"),
    ],
)
def test_a_loop_whose_result_depends_on_its_steps_keeps_them(form):
    assert not retiled(weigh, weighed(form), ["shorten"])[1]
