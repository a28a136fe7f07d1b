"""`ops.attention` and its gradients on values and layouts that are meant to break them."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import hocket as ct
from hocket import ops
from hocket.ops._attention import planning
from hocket.ops._attention.forward import Tiles

from .. import hostile
from .attention_reference import Reference, assert_close, bf16, inputs, normal, with_gradients

LOWEST = float(np.finfo(np.float32).min)


def as_numpy(x):
    return x.float().numpy().astype(bf16 if x.dtype == torch.bfloat16 else str(x.dtype).removeprefix("torch."))


def in_torch(q, k, v, mask, d_out, dtype):
    """Attention as PyTorch's plain path computes it, with 16 bits widened to 32."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    leaves = [x.to(dtype).requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
    q, k, v = (x.to(wide) for x in leaves)
    scores = q @ k.mT * q.shape[-1] ** -0.5 + (0 if mask is None else mask.to(wide))
    is_blind = scores.isneginf().all(-1, keepdim=True)
    out = ((scores.masked_fill(is_blind, 0).softmax(-1) * ~is_blind) @ v).to(dtype)
    return out, *torch.autograd.grad(out, leaves, d_out.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("hostile_one", ["query", "value", "mask"])
def test_every_kind_of_value(launched, backend, dtype, hostile_one):
    """Each kind is a sequence of the batch."""
    if backend == "emulator" and dtype != torch.bfloat16 and (dtype, hostile_one) != (torch.float32, "query"):
        pytest.skip("one dtype is enough to emulate, but for huge scores of split products")
    shapes = {"query": (24, 32), "key": (150, 32), "value": (150, 32), "mask": (24, 150), "d_out": (24, 32)}
    kinds = [kind for kind in hostile.KINDS if hostile_one == "mask" or kind not in ("equal", "extreme", "masked")]
    q, k, v, mask, d_out = (
        torch.stack(
            [hostile.values(kind if name == hostile_one else "normal", (1, *shape), dtype, seed) for kind in kinds]
        )
        for seed, (name, shape) in enumerate(shapes.items())
    )
    mask = mask if hostile_one == "mask" else None
    arrays = [as_numpy(x) for x in (q, k, v)]
    got = with_gradients(*arrays, None if mask is None else as_numpy(mask), d_out=as_numpy(d_out))
    exact, peer = (in_torch(q, k, v, mask, d_out, each) for each in (torch.float64, dtype))

    def largest(x):
        return x.double().nan_to_num(0, 0, 0).abs().amax((-2, -1), keepdim=True)

    # Weights are rounded to the dtype, and a gradient of a score is the difference of two products with the values.
    sizes = largest(v), largest(v) * largest(k), largest(v) * largest(q), largest(exact[3])
    for name, ours, *references, size in zip(("out", "d_q", "d_k", "d_v"), got, exact, peer, sizes, strict=True):
        ours = torch.from_numpy(ours.astype(np.float32)).to(dtype)
        for kind, *each, own in zip(kinds, ours, *references, size, strict=True):
            hostile.assert_as_good(*each, size=own, roundings=32 if dtype == torch.float32 else 4, what=(name, kind))


@pytest.mark.parametrize("dtype", [np.float16, bf16])
@pytest.mark.parametrize("in_order", [False, True])
def test_masks_of_large_finite_numbers(launched, dtype, in_order):
    q, k, v = inputs(8, 160, 32, batch=4, dtype=dtype)
    mask = np.zeros((4, 1, 8, 160), np.float32)
    mask[..., :130] = np.float32([-1e9, -1e10, -1e30, LOWEST])[:, None, None, None]
    mask[2:, :, 0] = mask[2:, :, 0, :1]  # in float64 too, these leave nothing of the scores
    d_out = normal(q.shape, dtype, 3)
    expected = in_torch(*(torch.from_numpy(x.astype(np.float32)) for x in (q, k, v, mask, d_out)), torch.float64)
    for x, right in zip(with_gradients(q, k, v, mask, d_out=d_out, in_order=in_order), expected, strict=True):
        assert_close(x, right.detach().numpy(), slack=4)


@pytest.mark.backends("interpreter", "gpu")
@pytest.mark.parametrize("dtype", [np.float16, bf16, np.float32])
@pytest.mark.parametrize(
    "options", [{}, {"in_order": True, "is_causal": True, "align": "end"}], ids=["plain", "causal"]
)
def test_huge_equal_scores_share_the_weight(launched, dtype, options):
    """Each query has another size, and the second half of the keys score far above the first."""
    q, k, v = inputs(64, 200, 32, dtype=dtype)
    q[:], k[:] = 0, 0
    q[..., 0] = np.geomspace(1, 6e4, 64) * (-1) ** np.arange(64)
    k[..., 0] = np.where(np.arange(200) < 100, 64, 128)
    for scale in 0.17, 731.0, 1.3e20:
        d_out = normal(q.shape, dtype, 3)
        out, _, _, d_v = with_gradients(q, k, v, d_out=d_out, scale=scale, **options)
        expected = Reference(q, k, v, scale=scale, **{name: x for name, x in options.items() if name != "in_order"})
        assert_close(out, expected.out, slack=4)
        assert_close(d_v, expected.weights.mT @ d_out.astype(np.float64), slack=4)


@pytest.mark.parametrize("dtype", [np.float16, bf16])
def test_a_late_key_may_outweigh_the_earlier_ones_by_any_factor(launched, monkeypatch, dtype):
    """The rows of one warp rise by anything from nothing to far past float32, and every other one falls."""
    tiles = Tiles(128, 64, 32, 32, keeps_bases=True)
    monkeypatch.setattr(planning, "forward", lambda _: planning.Plan(tiles))
    q, k, v = inputs(128, 250, 32, dtype=dtype)
    q[..., 0], k[..., 0] = np.geomspace(0.1, 3e4, 128) * (-1) ** np.arange(128), np.arange(250) // 70
    out, lse = ops.attention(q, k, v, return_lse=True)
    assert_close(out, Reference(q, k, v).out, slack=4)
    np.testing.assert_allclose(lse, Reference(q, k, v).lse, 1e-5, 0.02)


@pytest.mark.parametrize("fill", [-1e30, LOWEST])
def test_splits_of_a_wholly_masked_row_count_by_their_keys(launched, fill):
    q, k, v = inputs(1, 1100, 64)
    mask = np.full(1100, fill, np.float32)
    out, lse = ops.attention(q, k, v, mask, return_lse=True)
    assert [kernel.__name__ for kernel, _ in launched] == ["sort_tiles", "attention", "merge"]
    assert_close(out, v.astype(np.float64).mean(2, keepdims=True))
    assert lse == mask[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_many_small_weights_beside_a_dominant_one(launched, backend, dtype):
    keys = 1 << (17 if backend == "gpu" else 14)
    q, k, v = (np.zeros((n, 1, 32), dtype) for n in (4, keys, keys))
    q[:, 0, 0], k[5, 0, 0], v[:], v[5] = [0, 6, 10, 14], 1, 1.5, 0
    starts = {"cu_seqlens_q": np.int32([0, 4]), "cu_seqlens_k": np.int32([0, keys])}  # so that one block sums them all
    out = ops.attention(q, k, v, scale=1.0, **starts)[:, 0, 0].astype(np.float64)
    np.testing.assert_allclose(out, 1.5 * (keys - 1) / (keys - 1 + np.exp(q[:, 0, 0].astype(np.float64))), rtol=0.01)


def test_a_cap_in_float32_is_precise(launched):
    q, k, v = inputs(40, 70, 32, dtype=np.float32)
    assert_close(ops.attention(8 * q, k, v, softcap=50.0), Reference(8 * q, k, v, softcap=50.0).out)


@pytest.mark.parametrize(("in_order", "longest"), [(False, 1), (True, 1), (False, np.array(1))])
def test_packed_rows_are_all_written_whatever_the_hint(launched, monkeypatch, in_order, longest):
    monkeypatch.setattr(np, "empty", lambda shape, dtype: np.full(shape, 77, dtype))
    starts, (q, k, v, d_out) = np.int32([3, 3, 290, 300]), (normal((450, 1, 32), seed=seed) for seed in range(4))
    for x in q, k, v, d_out:
        x[:3] = x[300:] = np.nan
    options = {"cu_seqlens_q": starts, "max_seqlen_q": longest, "is_causal": True}
    got = with_gradients(q, k, v, d_out=d_out, in_order=in_order, **options)
    for span in slice(3, 290), slice(290, 300):
        *arrays, outer = (x[span].swapaxes(0, 1)[None] for x in (q, k, v, d_out))
        one = Reference(*arrays, is_causal=True)
        for x, expected in zip(got, (one.out, *one.gradients(outer)), strict=True):
            assert_close(x[span], expected[0].swapaxes(0, 1), slack=4)
    assert not any(x[:3].any() or x[300:].any() for x in got)
    _, lse = ops.attention(q, k, v, return_lse=True, **options)
    assert (lse[:3] == -math.inf).all() and (lse[300:] == -math.inf).all()


@pytest.mark.backends("interpreter")
def test_no_sequences_or_no_keys_give_zeros(launched):
    q = normal((5, 2, 32))
    for keys, starts in (q, np.int32([0])), (q[:0], np.int32([0, 5])):
        assert not any(x.any() for x in with_gradients(q, keys, keys, d_out=q, cu_seqlens_q=starts))
    for arrays in inputs(5, 0), inputs(0, 5):
        assert not any(x.any() for x in with_gradients(*arrays, d_out=arrays[0]))


@pytest.mark.backends("interpreter", "gpu")
@pytest.mark.parametrize("options", [{"align": "end", "window": 20}, {"window": 20}], ids=["the last", "the first"])
def test_cached_keys_that_no_query_sees_may_hold_anything(launched, options):
    q, k, v = inputs(3, 160)
    used = np.int32([150])
    expected = Reference(q, k, v, key_lengths=used, **options)
    is_seen = expected.visible().any(2)[..., None]
    k, v = (np.where(is_seen, x, bf16(np.nan)) for x in (k, v))
    got = with_gradients(q, k, v, d_out=q, key_lengths=used, **options)
    for x, right in zip(got, (expected.out, *expected.gradients(q)), strict=True):
        assert_close(x, right, slack=4)
    pages, table = (x.reshape(10, 1, 16, 64) for x in (k, v)), np.arange(10, dtype=np.int32)[None]
    assert_close(ops.attention(q, *pages, key_lengths=used, page_table=table, **options), expected.out)


def centred(score, *_):
    return score - ct.max(score, 1, keepdims=True)


def test_a_score_function_cannot_look_along_its_tile():
    with pytest.raises(ct.TileTypeError, match="element"):
        ops.attention(*inputs(4, 4), score_mod=centred)


@pytest.mark.backends("emulator", "gpu")
def test_deterministic_gradients_repeat(backend, monkeypatch):
    monkeypatch.setenv("HOCKET_BACKEND", "emulator")
    device, (queries, keys) = ("cuda", (2000, 2000)) if backend == "gpu" else ("cpu", (32, 160))
    q, k, v = (torch.randn(1, 2, n, 32, device=device, requires_grad=True) for n in (queries, keys, keys))
    runs = []
    torch.use_deterministic_algorithms(True)
    try:
        for seed in range(3):
            monkeypatch.setenv("HOCKET_EMULATOR_SEED", str(seed))
            runs.append(torch.cat(torch.autograd.grad(ops.attention(q, k, v).square().sum(), (q, k, v)), 2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {"softcap": 1e6}),
        (1, {"softcap": 1e6, "attn_mask": np.zeros(1, np.float32), "in_order": True}),
        (2**-9, {"scale": -(2.0**16)}),
    ],
)
def test_neither_scale_nor_cap_takes_float16_gradients_out_of_range(size, options):
    q, k, v = inputs(24, 150, 32, dtype=np.float16)
    q, k, d_out = q * size, k * size, normal(q.shape, np.float16, 3) * 4
    _, d_q, d_k, _ = with_gradients(q, k, v, d_out=d_out, **options)
    scale = options.get("scale", 32**-0.5)  # so large a cap changes nothing
    expected = Reference(q.astype(np.float64) * scale, k, v, scale=1).gradients(d_out)
    assert_close(d_q, expected[0] * scale)
    assert_close(d_k, expected[1])


def test_a_query_that_sees_no_key_passes_on_no_gradient_of_its_lse():
    """`logaddexp` of two infinities gives NaN for it."""
    q, k, v = inputs(9, 5, 32)
    options, d_out = {"is_causal": True, "align": "end"}, normal(q.shape, seed=3)
    reference = Reference(q, k, v, **options)
    d_lse = np.where(np.isinf(reference.lse), np.nan, 1).astype(np.float32)
    _, *got = with_gradients(q, k, v, d_out=d_out, d_lse=d_lse, **options)
    for ours, expected in zip(got, reference.gradients(d_out, 1.0), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("options", [{}, {"cu_seqlens_q": torch.tensor([0, 3], dtype=torch.int32)}])
def test_results_may_be_changed_in_place(options):
    x, other = torch.randn(3, 2, 8), torch.zeros((), requires_grad=True)
    with torch.no_grad():
        results = ops.attention(x, x, x, return_lse=True, **options)
    sum(each.add_(other).sum() for each in results).backward()
    assert other.grad == 3 * 2 * 8 + 3 * 2


def test_keys_and_values_need_the_same_pages():
    q, k, v = inputs(1, 4, 8, batch=2)
    with pytest.raises(ValueError, match="2 pages, but value has 1"):
        ops.attention(q, k, v[:1], page_table=np.int32([[0], [1]]), key_lengths=np.int32([4, 4]))
