"""`ops.attention` against its definition in float64."""

import contextlib
import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import hocket as ct
from hocket import ops
from hocket.ops._attention import planning
from hocket.ops._bounds import rising_bounds

from .attention_reference import Reference, assert_close, bf16, inputs, normal, with_gradients

e4m3 = ml_dtypes.float8_e4m3fn


def lengths(*values):
    return np.array(values, np.int32)


def assert_well_scheduled(launched, spill_bytes=0):
    """As the kernels ship: the GPU's tests bound their waits, which takes registers."""
    for kernel, args in launched if "HOCKET_BOUNDED_WAITS" not in os.environ else ():
        report = ct.compile(kernel, args, target=os.environ.get("HOCKET_TARGET", "sm_90a")).report
        assert report.spill_bytes <= spill_bytes and "C75" not in str(report), str(report)


def check(q, k, v, tolerance=None, **options):
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    expected = Reference(q, k, v, **options)
    assert_close(out, expected.out, tolerance)
    np.testing.assert_allclose(lse, expected.lse, atol=0.02)
    return out, lse


FORWARD = {
    "plain": (inputs(200, 400, 128, (2, 2)), {}),
    "causal": (inputs(400, 400, 128, (2, 1), dtype=np.float16), {"is_causal": True}),
    "three warp groups": (inputs(2100, 300, 64), {"is_causal": True}),
    "four warp groups": (inputs(400, 300, 64), {"is_causal": True}),
    "head size 96, grouped": (inputs(130, 260, 96, (4, 2)), {"enable_gqa": True}),
    "head size 256": (inputs(130, 200, 256), {"is_causal": True, "align": "end"}),
    "window and cap": (inputs(640, 640, 128), {"is_causal": True, "window": 300, "softcap": 2.0}),
    "two-sided window, negative scale": (inputs(140, 300, 40, width=24), {"window": 70, "scale": -0.2}),
    "bool mask": (inputs(100, 200, batch=2), {"attn_mask": normal((2, 1, 100, 200)) > 0.5, "is_causal": True}),
    "added mask": (inputs(100, 128, heads=(2, 2)), {"attn_mask": normal((100, 128))}),
    "float32": (inputs(40, 70, 32, dtype=np.float32), {"is_causal": True}),
    "decoding": (inputs(1, 1100, 128, (8, 2)), {"enable_gqa": True}),
    "drafts": (inputs(3, 1100, 64, (4, 1), 2), {"is_causal": True, "align": "end", "key_lengths": lengths(700, 2)}),
}


@pytest.mark.parametrize("case", FORWARD)
def test_forward(launched, case):
    arrays, options = FORWARD[case]
    check(*arrays, **options)
    assert_well_scheduled(launched)


@pytest.mark.parametrize(("queries", "keys", "depth"), [(200, 400, 96), (200, 200, 256), (4096, 101, 128)])
def test_fp8(launched, queries, keys, depth):
    out, _ = check(*inputs(queries, keys, depth, dtype=e4m3), is_causal=True)
    assert out.dtype == bf16
    assert_well_scheduled(launched, spill_bytes=8 * (depth == 256))


def patchy(queries, keys):
    """Of two sequences. It has wide parts that are all seen, all hidden and mixed, and rows that see nothing."""
    row, column = np.indices((queries, keys))
    seen = np.stack([(column < row + 130) & (row > 3), (column < 20) | (column >= 520)])[:, None]
    seen[1, :, 128:, :260] = False
    return seen


MASKS = {
    "bools": patchy(200, 656),
    "numbers in odd rows": np.where(patchy(200, 651), np.arange(651) // 640, -np.inf).astype(np.float32),
    "of keys alone": patchy(1, 651) | (np.arange(651) < [[[[200]]], [[[0]]]]),
}


@pytest.mark.parametrize(("case", "in_order"), [*((case, False) for case in MASKS), ("bools", True)])
def test_masks_that_hide_whole_tiles(launched, case, in_order):
    mask = MASKS[case]
    q, k, v = inputs(200, mask.shape[-1], batch=2)
    expected = Reference(q, k, v, mask)
    got = with_gradients(q, k, v, mask, d_out=q, in_order=in_order)
    for result, right in zip(got, (expected.out, *expected.gradients(q)), strict=True):
        assert_close(result, right, slack=4)
    assert_well_scheduled(launched)


def test_hidden_tiles_are_not_read(launched):
    q, k, v = inputs(200, 1024)
    k[:, :, 400:700] = v[:, :, 500:600] = np.nan
    check(q, k, v, attn_mask=(np.arange(1024) < 300) | (np.arange(1024) >= 800))


def test_blocks_share_the_queries_of_few_keys(launched):
    q, k, v = inputs(700, 100, heads=(3, 1))
    _, *got = with_gradients(q, k, v, d_out=q, enable_gqa=True)
    for gradient, expected in zip(got, Reference(q, k, v).gradients(q), strict=True):
        assert_close(gradient, expected, slack=4)
    assert "add_parts" in [kernel.__name__ for kernel, _ in launched]


def test_rows_that_see_no_key_are_zero(launched):
    out, lse = check(*inputs(128, 64, 128), is_causal=True, align="end")
    assert (out[0, 0, :64] == 0).all() and (lse[0, 0, :64] == -np.inf).all()


def test_peaked_scores_that_keep_growing(launched):
    q, k, v = inputs(200, 400, 128, (2, 2))
    check(q, (k * np.linspace(1, 40, 400)[:, None]).astype(bf16), v)


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True, "sinks": normal((4,))}, {"attn_mask": normal((2, 1, 1, 300)) > -1}],
    ids=["causal", "padded"],
)
def test_heads_of_a_group_share_tiles(launched, monkeypatch, options):
    monkeypatch.setattr(planning, "forward", lambda sizes: planning.Plan(sizes.joined(sizes.padded(128, 64))))
    check(*inputs(140, 300, heads=(4, 1), batch=2), enable_gqa=True, **options)
    assert launched[-1][1][-1].heads == 4


def test_unused_keys_may_hold_anything(launched):
    q, k, v = inputs(100, 128)
    k[:, :, 48:] = v[:, :, 48:] = np.nan
    check(q, k, v, key_lengths=lengths(48))


def test_any_strides_and_leading_axes(launched):
    q, k, v = (
        np.ascontiguousarray(x.transpose(2, 0, 1, 3)).transpose(1, 2, 0, 3) for x in inputs(200, 400, 128, (2, 2), 2)
    )
    assert_close(ops.attention(q, k[:1], v[:1]), Reference(q, k[:1], v[:1]).out)
    assert_close(ops.attention(q[0, 0], k[0, 0], v[0, 0]), Reference(q, k, v).out[0, 0])


@pytest.mark.backends("interpreter")
def test_empty_arrays(launched):
    assert ops.attention(*inputs(0, 5)).shape == (1, 1, 0, 64)
    assert ops.attention(*inputs(5, 5, batch=0)).shape == (0, 1, 5, 64)
    assert (ops.attention(*inputs(5, 0)) == 0).all()


def bent(score, batch, head, query, key, slopes):
    return score + 0.3 * ct.sin(score) - ct.gather(slopes, head) * abs(query - key) + batch


def bent_in_numpy(slopes):
    return lambda score, batch, head, query, key: score + 0.3 * np.sin(score) - slopes[head] * abs(query - key) + batch


@pytest.mark.parametrize("queries", [2, 70])
def test_score_function(launched, queries):
    arrays, slopes = inputs(queries, 140, heads=(4, 2), batch=2), np.linspace(0, 0.1, 4, dtype=np.float32)
    out, lse = ops.attention(*arrays, enable_gqa=True, score_mod=bent, score_args=(slopes,), return_lse=True)
    expected = Reference(*arrays, score=bent_in_numpy(slopes))
    assert_close(out, expected.out)
    np.testing.assert_allclose(lse, expected.lse, atol=0.02)


@pytest.mark.parametrize("page_size", [16, 100])
def test_paged_cache(launched, page_size):
    q, k, v = inputs(1, 1200, 128, (4, 2), 2)
    used, table = (
        lengths(1111, 37),
        np.random.default_rng(0).permutation(2400 // page_size).astype(np.int32).reshape(2, -1),
    )

    def paged(x):
        cache = np.empty((table.size, 2, page_size, 128), bf16)
        x = np.where(np.arange(1200)[:, None] < used[:, None, None, None], x, bf16(np.nan))
        cache[table] = x.reshape(2, 2, -1, page_size, 128).swapaxes(1, 2)
        return cache

    out = ops.attention(q, paged(k), paged(v), enable_gqa=True, key_lengths=used, page_table=table)
    assert_close(out, Reference(q, k, v, key_lengths=used).out)
    assert_well_scheduled(launched)


BACKWARD = ["plain", "causal", "head size 96, grouped", "head size 256", "window and cap", "bool mask", "float32"]


@pytest.mark.parametrize(
    ("case", "in_order"), [*((case, False) for case in BACKWARD), *((case, True) for case in BACKWARD[2:])]
)
def test_backward(launched, case, in_order):
    (q, k, v), options = FORWARD[case]
    d_out, d_lse = normal(q.shape, q.dtype, 3), normal(q.shape[:3], np.float32)
    _, *got = with_gradients(q, k, v, d_out=d_out, d_lse=d_lse, in_order=in_order, **options)
    for gradient, expected in zip(got, Reference(q, k, v, **options).gradients(d_out, d_lse), strict=True):
        assert_close(gradient, expected, slack=4)
    assert_well_scheduled(launched)


@pytest.mark.parametrize("options", [{"is_causal": True, "align": "end"}, {"window": 150}, {}], ids=str)
def test_backward_of_grouped_heads_masks_the_steps_that_need_it(launched, options):
    q, k, v = inputs(330, 300, heads=(2, 1))
    _, *got = with_gradients(q, k, v, d_out=q, enable_gqa=True, **options)
    for gradient, expected in zip(got, Reference(q, k, v, **options).gradients(q), strict=True):
        assert_close(gradient, expected, slack=4)


@pytest.mark.parametrize(("depth", "width"), [(128, 128), (192, 128)])
def test_backward_with_the_largest_tiles_in_teams(launched, monkeypatch, depth, width):
    """Two heads make a team of three, so some blocks are idle."""
    q, k, v = inputs(600, 600, depth, (1, 1), batch=2, width=width)

    def in_teams(sizes, _):
        plans = (plan for _, plan in planning._choices_by_keys(sizes, adds_queries=True))
        return replace(next(plans), team=3), None

    monkeypatch.setattr(planning, "backward", in_teams)
    d_out = normal((*q.shape[:3], width), q.dtype, 3)
    _, *got = with_gradients(q, k, v, d_out=d_out, is_causal=True)
    for gradient, expected in zip(got, Reference(q, k, v, is_causal=True).gradients(d_out), strict=True):
        assert_close(gradient, expected, slack=4)
    [args] = (args for kernel, args in launched if kernel.__name__ == "attention_backward")
    assert args[-4].idle == 1 and args[-1] == (
        depth > 128 and ct.tune.limits().shared_bytes > 99 * 1024
    )  # not a GeForce
    assert_well_scheduled(launched)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_scores_at_the_cap_neither_overflow_nor_vanish(launched, sign, size):
    q, k, v = inputs(64, 256)
    q, k, v = np.full_like(q, 8 * sign), np.full_like(k, 8), (v.astype(np.float32) * size).astype(v.dtype)
    expected = v.astype(np.float64).mean(-2, keepdims=True) / size
    out = ops.attention(q, k, v, softcap=50.0).astype(np.float64) / size
    np.testing.assert_allclose(out, np.broadcast_to(expected, out.shape), atol=2e-3)


@pytest.mark.backends("interpreter")
def test_the_backward_pass_suits_a_small_shared_memory(launched, monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_120a")
    q, k, v = inputs(100, 100, 128)
    _, *got = with_gradients(q, k, v, d_out=q, is_causal=True)
    for gradient, expected in zip(got, Reference(q, k, v, is_causal=True).gradients(q), strict=True):
        assert_close(gradient, expected, slack=4)
    for kernel, args in launched:
        assert "backward" not in kernel.__name__ or ct.compile(kernel, args, target="sm_120a").report.spill_bytes == 0


def test_backward_through_a_score_function(launched):
    (q, k, v), slopes = inputs(70, 140, heads=(4, 2), batch=2), np.linspace(0, 0.1, 4, dtype=np.float32)
    _, *got = with_gradients(q, k, v, d_out=q, enable_gqa=True, score_mod=bent, score_args=(slopes,))
    for gradient, expected in zip(got, Reference(q, k, v, score=bent_in_numpy(slopes)).gradients(q), strict=True):
        assert_close(gradient, expected, slack=4)


def test_a_head_start_meets_nothing_that_is_still_being_prepared(launched, backend, monkeypatch):
    q, k, v = inputs(300, 70, 64, (4, 2), batch=2)

    def with_head_start(sizes, _):
        plans = (plan for _, plan in planning._choices_by_keys(sizes, adds_queries=True))
        return replace(next(plans), head_start=planning.HeadStart(heads=1, sms=2, rows=256)), None

    monkeypatch.setattr(planning, "backward", with_head_start)
    with ct.emulated_stream() if backend == "emulator" else contextlib.nullcontext():
        _, *got = with_gradients(q, k, v, d_out=q, enable_gqa=True)
    for gradient, expected in zip(got, Reference(q, k, v, enable_gqa=True).gradients(q), strict=True):
        assert_close(gradient, expected, slack=4)
    assert "prepare_beside" in [kernel.__name__ for kernel, _ in launched]


def test_packed_sequences_with_empty_ones_between(launched):
    rows, columns = np.cumsum([0, 130, 0, 5, 70], dtype=np.int32), np.cumsum([0, 200, 9, 0, 70], dtype=np.int32)
    q, k, v, d_out = (
        normal((n[-1], h, 128), seed=i) for i, (n, h) in enumerate([(rows, 2), (columns, 1), (columns, 1), (rows, 2)])
    )
    options = {"is_causal": True, "align": "end"}
    got = with_gradients(q, k, v, d_out=d_out, cu_seqlens_q=rows, cu_seqlens_k=columns, **options)

    def sequence(x, starts, i):
        return x[starts[i] : starts[i + 1]].swapaxes(0, 1)[None]

    parts = []
    for i in range(4):
        one = Reference(sequence(q, rows, i), sequence(k, columns, i), sequence(v, columns, i), **options)
        parts.append((one.out, *one.gradients(sequence(d_out, rows, i))))
    for result, expected in zip(got, zip(*parts, strict=True), strict=True):
        assert_close(result, np.concatenate(expected, 2)[0].swapaxes(0, 1), slack=4)
    assert_well_scheduled(launched)


@pytest.mark.backends("interpreter", "gpu")
def test_a_bound_counts_as_no_less_than_those_before_it(launched):
    q, k, v, d_out = (normal((90, 1, 32), seed=i) for i in range(4))
    rows, columns = np.int32([-3, 70, 5, 80, 0, *[0] * 20]), np.int32([4, 99, 50, 60, 70, *[0] * 20])
    raised = np.maximum.accumulate(np.clip([rows, columns], 0, 90), 1, np.int32)
    found, wanted = (
        with_gradients(q, k, v, d_out=d_out, cu_seqlens_q=a, cu_seqlens_k=b) for a, b in ((rows, columns), raised)
    )
    for x, y in zip(found, wanted, strict=True):
        assert_close(x, y.astype(np.float64))


def test_bounds_rise_however_many_there_are():
    bounds = np.arange(2500) + np.random.default_rng(0).integers(-99, 99, 2500)
    bounds[[1000, 2400]] = 2100, 2**40
    assert (rising_bounds(bounds) == np.maximum.accumulate(bounds).clip(0, 2**31 - 1)).all()


@pytest.mark.backends("gpu")
def test_autograd_and_repeatable_bits(backend):
    torch = pytest.importorskip("torch")
    arrays = inputs(1000, 1000, 128, (20, 20))
    q, k, v = (torch.from_numpy(x.astype(np.float32)).to("cuda", torch.bfloat16).requires_grad_() for x in arrays)
    out = ops.attention(q, k, v, is_causal=True)
    assert all(torch.equal(out, ops.attention(q, k, v, is_causal=True)) for _ in range(100))
    expected = Reference(*arrays, is_causal=True).gradients(np.ones(out.shape))
    for gradient, right in zip(torch.autograd.grad(out.sum(), (q, k, v)), expected, strict=True):
        assert_close(gradient.float().cpu().numpy(), right, 2**-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dropout_p": 1.1}, ValueError, "dropout_p must lie between 0 and 1"),
        ({"sinks": normal((3,))}, ValueError, "sinks needs one number for each of 4 heads"),
        ({"window": 0}, ValueError, "window must be a positive integer"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"align": "left"}, ValueError, "align"),
        ({"attn_mask": np.ones((3, 9), bool)}, ValueError, r"attn_mask of shape \(3, 9\)"),
        ({"key_lengths": np.ones(1, np.int64)}, TypeError, "key_lengths must be int32"),
        ({"page_table": lengths([0])}, ValueError, "page_table needs key_lengths"),
        ({"cu_seqlens_q": lengths(0), "attn_mask": 1}, NotImplementedError, "cu_seqlens_q and attn_mask"),
        ({"key": normal((1, 2, 9, 64)), "value": normal((1, 2, 9, 64))}, ValueError, "enable_gqa=True"),
        ({"key": normal((1, 4, 9, 32))}, ValueError, "one head size"),
        ({"value": normal((1, 4, 9, 576))}, NotImplementedError, "at most 512 for values"),
        ({"value": normal((1, 4, 9, 64), np.float16)}, TypeError, "value must be bfloat16"),
    ],
)
def test_what_is_refused_is_named(options, error, words):
    with pytest.raises(error, match=words):
        ops.attention(**dict(zip(("query", "key", "value"), inputs(8, 9, heads=(4, 4)), strict=True)) | options)
