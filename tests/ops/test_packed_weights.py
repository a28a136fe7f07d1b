"""Weights of 4 bits, stored as their formats say, against float64."""

import numpy as np
import pytest

import hocket as ct
from hocket import ops

from .product_reference import assert_close, bf16, e4m3, e8m0, normal, scaled, uniform, unpacked, wide

pytestmark = pytest.mark.usefixtures("launched")
quick = pytest.mark.backends("interpreter", "gpu")
N, K = 72, 384


def words(codes, order=range(8)):
    """Along the last axis. Field i of a word holds element `order[i]` of eight."""
    fields = codes.reshape(*codes.shape[:-1], -1, 8)[..., list(order)].astype(np.uint32) & 15
    return (fields << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def stored(format, rows=N, depth=K, group=128, dtype=bf16, seed=0):
    """The arguments of `pack_weight`, and the numbers that they stand for."""
    rng = np.random.default_rng(seed)
    if format.endswith("fp4"):
        values, block = rng.integers(0, 256, (rows, depth // 2), np.uint8), 32 if format == "mxfp4" else 16
        sizes = 2 ** rng.uniform(-3, 3, (rows, depth // block))
        if format == "mxfp4":
            scales = (sizes * 2.0 ** rng.integers(-4, 4, (rows, 1))).astype(e8m0)
            return (values, scales), scaled(unpacked(values, "e2m1"), scales, (1, block))
        scales = (sizes * rng.choice([1, 1, -1, 0, 2**-7, 50], sizes.shape)).astype(e4m3)
        return (values, [scales, np.array(0.25, np.float32)]), scaled(unpacked(values, "e2m1"), scales, (1, block)) / 4
    codes, zeros = rng.integers(0, 16, (depth, rows)), rng.integers(0, 16, (depth // group, rows))
    scales = uniform(depth // group, rows, seed=seed).astype(dtype)
    order = (0, 2, 4, 6, 1, 3, 5, 7) if format == "awq" else range(8)
    values = words(codes, order) if format == "awq" else words(codes.T).T.copy()
    given = None if format == "gptq_v2" and seed % 2 else words(zeros - (format == "gptq"), order)
    numbers = (codes - (8 if given is None else zeros.repeat(group, 0))) * wide(scales).repeat(group, 0)
    return (values, scales, given), wide(numbers.astype(dtype)).T


def packed(format, **options):
    arguments, numbers = stored(format, **options)
    return ops.pack_weight(*arguments, format=format), numbers


@quick
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("gptq", {}),
        ("gptq_v2", {"group": 32}),
        ("gptq_v2", {"group": K, "seed": 1}),
        ("gptq_v2", {"group": 16, "seed": 1}),
        ("awq", {"group": 96, "dtype": np.float16}),
        ("mxfp4", {}),
        ("nvfp4", {"dtype": np.float16}),
    ],
    ids=str,
)
def test_a_packed_weight_is_the_stored_one(format, options):
    (weight, numbers), dtype = packed(format, **options), options.get("dtype", bf16)
    assert weight.shape == (N, K)
    np.testing.assert_array_equal(wide(ops.unpack_weight(weight, dtype)), numbers)
    x, bias = normal(2, 3, K, dtype=dtype) / 16, normal(N, dtype=dtype)
    assert_close(ops.linear(x.astype(dtype), weight, bias), wide(x.astype(dtype)) @ numbers.T + wide(bias), dtype)


@pytest.mark.parametrize(("format", "tokens"), [("awq", 3), ("mxfp4", 40)])
def test_a_weight_is_decoded_as_it_streams_by(launched, format, tokens):
    (weight, numbers), x = packed(format, depth=1056, group=32), normal(tokens, 1056)
    launched.clear()
    assert_close(ops.linear(x, weight), wide(x) @ numbers.T)
    assert [kernel.__name__ for kernel, _ in launched] == ["product"]


@pytest.mark.parametrize(
    ("format", "options", "tokens", "sms", "kernels"),
    [
        ("gptq", {}, 1, 132, ["thin_product"]),
        ("gptq_v2", {"seed": 1, "group": 64}, 3, 3, ["thin_product"]),
        ("nvfp4", {}, 13, 3, ["thin_product"]),
        ("gptq_v2", {"seed": 1}, 1, 2, ["rms_norm", "product"]),
    ],
    ids=str,
)
def test_a_served_weight_takes_a_norm_and_a_residual(launched, monkeypatch, format, options, tokens, sms, kernels):
    monkeypatch.setattr("hocket.ops._products.thin.sm_count", lambda _: sms)
    (weight, numbers), x, gain = packed(format, depth=1152, **options), normal(tokens, 1152), normal(1152)
    norm, residual = (gain, 1e-5) if tokens <= 4 else None, normal(tokens, N)
    normed = wide(x) * wide(gain) / np.sqrt((wide(x) ** 2).mean(1, keepdims=True) + 1e-5) if norm else wide(x)
    launched.clear()
    out = ops.linear(x, weight, rms_norm=norm, residual=residual, settled=True)
    expected = normed @ numbers.T + wide(residual)
    assert np.linalg.norm(wide(out) - expected) < 2**-7 * np.linalg.norm(expected)
    assert [kernel.__name__ for kernel, _ in launched] == kernels


@quick
@pytest.mark.parametrize("is_joined", [False, True])
def test_queries_keys_and_values(is_joined):
    weights, numbers = zip(*(packed("awq", rows=rows) for rows in ([128] if is_joined else [64, 32, 32])), strict=True)
    x, (cos, sin), biases = normal(3, K), normal(2, 32), tuple(normal(rows) for rows in (64, 32, 32))

    def run(weight):
        keys, values = np.zeros((2, 1, 1, 4, 32), bf16)
        queries = ops.qkv(x, weight, biases, cos=cos, sin=sin, keys=keys, values=values, settled=True)
        return np.concatenate([wide(each).ravel() for each in (queries, keys, values)])

    ours, expected = run(weights[0] if is_joined else weights), run(np.concatenate(numbers).astype(bf16))
    assert np.linalg.norm(ours - expected) < 2**-7 * np.linalg.norm(expected)


@quick
@pytest.mark.parametrize(("format", "seed"), [("awq", 0), ("gptq_v2", 1), ("mxfp4", 0)])
def test_a_joined_weight_is_cut_at_any_row(format, seed):
    (weight, numbers), x = packed(format, rows=16, depth=128, seed=seed), normal(3, 128)
    keys, values = np.zeros((2, 1, 1, 3, 4), bf16)
    queries = ops.qkv(x, weight, cos=np.ones(4, bf16), sin=np.zeros(4, bf16), keys=keys, values=values)
    assert_close(np.concatenate([each.reshape(3, -1) for each in (queries, keys, values)], 1), wide(x) @ numbers.T)


@pytest.mark.backends("emulator")
def test_weights_are_fetched_past_a_norm_of_its_own(launched):
    (first, before), (weight, numbers) = (
        packed("gptq_v2", rows=128, depth=128, seed=1),
        packed("mxfp4", rows=96, depth=128),
    )
    x, gain, (keys, values) = normal(9, 128), normal(128), np.zeros((2, 1, 1, 9, 32), bf16)
    rotation = {"cos": np.ones(32, bf16), "sin": np.zeros(32, bf16)}
    launched.clear()
    with ct.emulated_stream():
        hidden = ops.linear(x, first, settled=True)
        queries = ops.qkv(hidden, weight, **rotation, keys=keys, values=values, rms_norm=(gain, 0), settled=True)
    hidden = wide(x) @ before.T
    expected = hidden / np.sqrt((hidden**2).mean(1, keepdims=True)) * wide(gain) @ numbers[:32].T
    assert np.linalg.norm(wide(queries[:, 0]) - expected) < 2**-7 * np.linalg.norm(expected)
    assert [kernel.__name__ for kernel, _ in launched] == ["thin_product", "rms_norm", "thin_product"]
    norm = ct.compile(*launched[1], target="sm_90a").ptx
    assert norm.index("griddepcontrol.launch_dependents") < norm.index("griddepcontrol.wait")


@quick
def test_a_served_gate_of_two_formats():
    (gate, gates), (up, ups), x = packed("gptq_v2", seed=1), packed("mxfp4"), (normal(2, K) / 64).astype(bf16)
    inner, out = wide(x) @ gates.T, ops.swiglu(x, gate, up, settled=True)
    assert_close(out, inner * (np.tanh(inner / 2) + 1) / 2 * (wide(x) @ ups.T), slack=2**-9)


@quick
@pytest.mark.parametrize("tokens", [5, 1100])
def test_a_gate(tokens):
    (gate, gates), (up, ups) = (packed("nvfp4", depth=64, seed=seed) for seed in (1, 2))
    x = (normal(tokens, 64) / 64).astype(bf16)
    inner = wide(x) @ gates.T
    assert_close(ops.swiglu(x, gate, up), inner * (np.tanh(inner / 2) + 1) / 2 * (wide(x) @ ups.T), slack=2**-9)


@pytest.mark.backends("interpreter")
def test_both_weights_of_a_gate_are_decoded_in_parts(launched):
    gate, up = (packed("gptq", depth=256, seed=seed)[0] for seed in (1, 2))
    ops.swiglu(normal(5, 256), gate, up)
    assert ct.compile(*launched[-1], target="sm_90a").ptx.count("wgmma.commit_group") >= 8


@quick
@pytest.mark.parametrize(("sms", "depth"), [(2, 128), (132, 2048)], ids=["in runs", "in pairs"])
@pytest.mark.parametrize("format", ["gptq", "nvfp4"])
def test_experts(format, sms, depth, monkeypatch):
    monkeypatch.setattr("hocket.ops._products.launches.sm_count", lambda _: sms)
    arguments, numbers = zip(*(stored(format, depth=depth, seed=seed) for seed in range(3)), strict=True)
    values, scales, *zeros = zip(*arguments, strict=True)
    scales = [np.stack(each) for each in zip(*scales, strict=True)] if format == "nvfp4" else np.stack(scales)
    weight = ops.pack_weight(np.stack(values), scales, *map(np.stack, zeros), format=format)
    x = normal(30, depth)
    expected = np.concatenate([wide(x[:19]) @ numbers[0].T, wide(x[19:25]) @ numbers[2].T, np.zeros((5, N))])
    for ends in [19, 19, 25], [19, -4, 25]:
        assert_close(ops.grouped_mm(x, weight, np.array(ends, np.int32)), expected)
    assert_close(ops.grouped_mm(x, weight, np.array([0, 99, 7], np.int32)), wide(x) @ numbers[1].T)


@quick
def test_scales_of_any_size_and_those_that_are_not_numbers():
    values = np.full((4, 32), 0x72, np.uint8)  # 1 and 6
    scales = np.array([[0, 3], [250, 140], [127, 255], [127, 127]], np.uint8).view(e8m0)
    numbers = scaled(unpacked(values, "e2m1"), scales, (1, 32))
    numbers[2] = np.nan
    weight = ops.pack_weight(values, scales, format="mxfp4")
    np.testing.assert_array_equal(wide(ops.unpack_weight(weight, bf16)), numbers)


@quick
@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_integers_with_no_zeros_take_scales_of_any_size(dtype):
    sizes = [2.0**-126, 0, 1, -(2.0**-100), 2.0**110] if dtype == bf16 else [2.0**-14, 0, 1, -(2.0**-10), 2.0**10]
    scales = (np.array([[1.4921875], [-0.0078125], [0]]) * sizes).astype(bf16)
    codes = np.arange(96 * 5).reshape(96, 5) % 16
    weight = ops.pack_weight(words(codes.T).T.copy(), scales, format="gptq")
    numbers = ((codes - 8) * wide(scales).repeat(32, 0)).astype(dtype).T
    np.testing.assert_array_equal(wide(ops.unpack_weight(weight, dtype)), wide(numbers))
    picked = ops.linear(np.eye(8, 96, 27, dtype), weight)
    np.testing.assert_array_equal(wide(picked), wide(numbers).T[27:35])


VALUES, SCALES, ZEROS = stored("gptq")[0]


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.pack_weight(VALUES, SCALES, format="int4"), ValueError, "format must be one of"),
        (lambda: ops.pack_weight(VALUES, SCALES, ZEROS, format="awq"), ValueError, r"scales must .* \(3, 576\)"),
        (lambda: ops.pack_weight(VALUES, SCALES, ZEROS[:1], format="gptq"), ValueError, r"zeros must .* \(3, 9\)"),
        (lambda: ops.pack_weight(VALUES[:2], SCALES[:1], format="gptq"), ValueError, "K must be a multiple of 32"),
        (lambda: ops.pack_weight(VALUES, SCALES, format="mxfp4"), TypeError, "values must be uint8"),
        (lambda: ops.linear(normal(1, K, dtype=np.float32), packed("gptq")[0]), TypeError, "float16 or bfloat16"),
        (lambda: ops.linear(normal(1, 32), packed("gptq")[0]), ValueError, r"\(72, 384\)"),
        (lambda: ops.linear(normal(1, K), ops.PackedWeight(VALUES.T, SCALES)), ValueError, "do not belong together"),
        (lambda: ops.swiglu(normal(1, K), packed("gptq")[0], normal(N, K)), TypeError, "must both be packed"),
    ],
)
def test_what_is_refused_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
