"""Attention's dropout and sinks, and the gradients of all that its scores depend on, against float64."""

import functools
import math

import numpy as np
import pytest

import hocket as ct
from hocket import ops
from hocket.ops._attention.captures import without_captures

from .attention_reference import Reference, assert_close, bf16, inputs, normal, with_gradients

MASK, SINKS, FIRST_ARGUMENT = range(3)
on_interpreter = pytest.mark.backends("interpreter", "gpu")


def assert_all_close(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert_close(x, y, 2**-4 if x.dtype != np.float32 else 2**-5)


def kept(queries, keys, rate, batch=1, heads=(1, 1)):
    """What the next call keeps, read from equal weights of one-hot values. The generator is left as it was."""
    state, (q, k, _) = np.random.get_state(), inputs(queries, keys, 16, heads, batch)
    one_hot = np.broadcast_to(np.eye(keys, dtype=bf16), (batch, heads[1], keys, keys))
    out = ops.attention(0 * q, k, one_hot, dropout_p=rate, enable_gqa=True)
    np.random.set_state(state)
    return out != 0


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5])
def test_weights_are_dropped_independently(rate):
    signs = (kept(512, 256, rate, heads=(2, 1))[0] - (1 - rate)) / math.sqrt(rate * (1 - rate))
    square = signs[:, 1:, 1:] * signs[:, 1:, :-1] * signs[:, :-1, 1:] * signs[:, :-1, :-1]
    for terms in signs, signs[0] * signs[1], signs[:, 1:] * signs[:, :-1], signs[..., 1:] * signs[..., :-1], square:
        assert abs(terms.mean()) < 4.5 / math.sqrt(terms.size)
    if rate >= 0.1:  # independent entries have a spectrum with an edge, which any structure would pass
        assert np.linalg.norm(signs[0], 2) < 1.03 * (math.sqrt(512) + math.sqrt(256))


@pytest.mark.parametrize("in_order", [False, True])
@on_interpreter
def test_every_pass_drops_the_same_weights(launched, in_order):
    (q, k, v), options = inputs(150, 200, heads=(2, 1)), {"is_causal": True, "enable_gqa": True, "align": "end"}
    options |= {"attn_mask": normal((150, 200)), "sinks": np.float32([1, 3])} if in_order else {}
    expected = Reference(q, k, v, gains=kept(150, 200, 0.3, heads=(2, 1)) / 0.7, **options)
    wanted = [MASK, SINKS] * in_order
    got = with_gradients(q, k, v, d_out=q, dropout_p=0.3, in_order=in_order, wanted=wanted, **options)
    others = [expected.score_gradients(q).sum((0, 1)), expected.sink_gradients(q)] if in_order else []
    assert_all_close(got, [expected.out, *expected.gradients(q), *others])


@on_interpreter
def test_dropout_of_packed_sequences(launched):
    """The output is linear in the values, so their gradient has to give the same bilinear form."""
    q, k, v, d_out = (normal((100, 2, 32), np.float32, seed) for seed in range(4))
    out, *_, d_v = with_gradients(q, k, v, d_out=d_out, dropout_p=0.5, cu_seqlens_q=np.int32([0, 37, 37, 100]))
    np.testing.assert_allclose((d_v * v).sum(), (out * d_out).sum(), rtol=1e-4)
    assert abs(out - ops.attention(q, k, v, cu_seqlens_q=np.int32([0, 37, 37, 100]))).mean() > 0.1


@on_interpreter
def test_dropping_everything_gives_zeros(launched):
    q, k, v = inputs(20, 30)
    assert not any(x.astype(np.float32).any() for x in with_gradients(q, k, v, d_out=q, dropout_p=1))


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [(70, 40, {"is_causal": True, "align": "end"}), (1, 1100, {}), (9, 40, {"attn_mask": normal((9, 40))})],
    ids=["rows that see only the sink", "split keys", "added mask"],
)
@on_interpreter
def test_sinks_of_any_size(launched, queries, keys, options):
    sinks = np.float32([0.5, 7, -math.inf, -1e30, 1e30, -100, 100, 3e8])
    (q, k, v), d_lse = inputs(queries, keys, heads=(8, 2)), normal((1, 8, queries), np.float32)
    options = options | {"sinks": sinks, "enable_gqa": True}
    expected = Reference(q, k, v, **options)
    got = with_gradients(q, k, v, d_out=q, d_lse=d_lse, wanted=[SINKS], **options)
    assert_all_close(got, [expected.out, *expected.gradients(q, d_lse), expected.sink_gradients(q, d_lse)])
    np.testing.assert_allclose(ops.attention(q, k, v, return_lse=True, **options)[1], expected.lse, 1e-6, 0.02)


@pytest.mark.parametrize("shape", [(2, 2, 140, 70), (2, 140, 70), (2, 1, 1, 70), (1, 2, 140, 1), (70,)], ids=str)
@on_interpreter
def test_a_mask_gets_the_gradients_of_all_the_scores_that_share_it(launched, shape):
    (q, k, v), mask = inputs(140, 70, 32, (2, 1), batch=2), normal(shape, np.float32)
    mask.flat[::7], mask.flat[3::11], d_lse = -math.inf, -1e4, normal(q.shape[:3], np.float32)
    options = {"attn_mask": mask, "enable_gqa": True, "window": 60}
    *_, got = with_gradients(q, k, v, d_out=q, d_lse=d_lse, wanted=[MASK], **options)
    shared = tuple(axis for axis, extent in enumerate((1,) * (4 - len(shape)) + shape) if extent == 1)
    expected = Reference(q, k, v, **options).score_gradients(q, d_lse).sum(shared).reshape(shape)
    assert_all_close([got.reshape(1, -1)], [expected.reshape(1, -1)])
    assert not got[np.isinf(mask)].any()


def tabled(score, batch, head, query, key, unused, table, heat):
    return score * ct.exp(ct.gather(heat, ())) + ct.gather(table, (head, key - query + 5))


@on_interpreter
def test_the_arrays_of_a_score_function_get_gradients(launched):
    (q, k, v), table, heat = inputs(70, 90, heads=(2, 2)), normal((2, 12)), np.array(-0.3, np.float32)
    distance = np.arange(90) - np.arange(70)[:, None] + 5
    bias = np.where((distance >= 0) & (distance < 12), table.astype(np.float64)[:, distance.clip(0, 11)], 0)
    expected = Reference(q, k, v, score=lambda scores, *_: scores * np.exp(heat) + bias, is_causal=True)
    wanted, options = [FIRST_ARGUMENT + i for i in range(3)], {"score_args": (table, table, heat), "is_causal": True}
    *_, d_unused, d_table, d_heat = with_gradients(q, k, v, d_out=q, score_mod=tabled, wanted=wanted, **options)
    d_scores = expected.score_gradients(q)[0]
    assert not d_unused.astype(np.float32).any()
    assert_close(d_table, np.stack([d_scores[:, distance == i].sum(1) for i in range(12)], 1), slack=2)
    np.testing.assert_allclose(d_heat, (d_scores * expected.products[0]).sum() / 8 * np.exp(heat), rtol=0.03)
    with pytest.raises(NotImplementedError, match="summed in no fixed order"):
        with_gradients(q, k, v, d_out=q, score_mod=tabled, wanted=wanted, in_order=True, **options)


GLOBAL = np.float32([0.5, -2])
CONSTANT = np.float32([3])


def from_global(score, batch, head, query, key):
    return score * ct.gather(GLOBAL, head) * ct.static_eval(float(CONSTANT[0]) / 3)


class Layer:
    def __init__(self, gains):
        self.gains, self.one = gains, 1.0

    def method(self, score, batch, head, query, key):
        return score * ct.gather(self.gains, head) * self.one


def spellings(gains):
    def helper(head):
        return ct.gather(gains, head)

    def keyword(score, batch, head, query, key, given):
        return score * ct.gather(given, head)

    layer = Layer(gains)
    return {
        "closure": lambda score, batch, head, *_: score * ct.gather(gains, head),
        "helper": lambda score, batch, head, *_: score * helper(head),
        "default": lambda score, batch, head, query, key, own=gains: score * ct.gather(own, head),
        "attribute": lambda score, batch, head, *_: score * ct.gather(layer.gains, head),
        "partial": functools.partial(keyword, given=gains),
        "method": layer.method,
        "global": from_global,
    }


@pytest.mark.parametrize("spelling", spellings(None))
def test_a_score_function_reads_the_arrays_that_it_captures(spelling):
    q, k, v = inputs(9, 11, heads=(2, 2))
    expected = Reference(q, k, v, score=lambda scores, batch, head, *_: scores * GLOBAL[head])
    assert_close(ops.attention(q, k, v, score_mod=spellings(GLOBAL)[spelling]), expected.out)
    first, second = (without_captures(spellings(GLOBAL.copy())[spelling]) for _ in range(2))
    assert first[0] is second[0] and len(first[1]) == 1


def test_closures_that_differ_in_a_number_share_no_kernel():
    def times(factor):
        return lambda score, batch, head, *_: score * ct.gather(GLOBAL, head) * factor

    assert len({without_captures(times(factor))[0] for factor in (1, 1.0, True, 0.0, -0.0, 1)}) == 5
