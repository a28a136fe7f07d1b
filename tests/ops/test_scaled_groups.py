"""`scaled_grouped_mm` with scales of 8 bits, laid out as PyTorch takes them, against float64."""

import itertools

import numpy as np
import pytest

import hocket as ct
from hocket import ops

from .product_reference import assert_close, swizzled, uniform, wide
from .test_scaled_mm import MICRO, K, operand

pytestmark = pytest.mark.usefixtures("launched")
quick = pytest.mark.backends("interpreter", "gpu")
M, N = 200, 136


def check_row_groups(kind, is_swizzled=True, left=None):
    ends, (a, a_scales, _, x) = np.array([130, 130, 190], np.int32), operand(left or kind, M, 0)
    b, b_scales, _, y = (np.stack(each) for each in zip(*(operand(kind, N, seed) for seed in (1, 2, 3)), strict=True))
    spans = list(itertools.pairwise([0, *ends]))
    if is_swizzled:
        b_scales = np.stack([swizzled(each) for each in b_scales])
        if a_scales is not None:
            pieces = [swizzled(a_scales[start:stop]) for start, stop in spans]
            a_scales = np.concatenate(pieces).reshape(-1, -(-a_scales.shape[1] // 4) * 4)
    else:
        b_scales = b_scales.mT
    wholes = uniform(2, 3) if kind == "nvfp4" else np.ones((2, 3))
    if kind == "nvfp4":
        a_scales, b_scales = [a_scales, wholes[0]], [b_scales, wholes[1]]
    out = ops.scaled_grouped_mm(a, b.mT, a_scales, b_scales, ends, out_dtype=np.float32)
    parts = [x[start:stop] @ y[g].T * wide(wholes).prod(0)[g] for g, (start, stop) in enumerate(spans)]
    assert_close(out, np.concatenate([*parts, np.zeros((M - 190, N))]), np.float32)


def check_depth_groups(kind, is_swizzled=True):
    block = MICRO[kind][2]
    ends = np.array([5 * block, 5 * block, K - block], np.int32)
    (a, b), scales, _, (x, y) = zip(operand(kind, M, 1), operand(kind, N, 2), strict=True)
    spans = list(itertools.pairwise([0, *ends]))
    if is_swizzled:
        pieces = ([swizzled(each[:, start // block : stop // block]) for start, stop in spans] for each in scales)
        scales = [np.concatenate(each).reshape(256, -1) for each in pieces]
    else:
        scales = scales[0], scales[1].T
    wholes = uniform(2, 3) if kind == "nvfp4" else np.ones((2, 3))
    scales = list(zip(scales, wholes, strict=True)) if kind == "nvfp4" else scales
    out = ops.scaled_grouped_mm(a, b.T, *scales, ends + 3, out_dtype=np.float32)
    parts = [x[:, start:stop] @ y[:, start:stop].T for start, stop in spans]
    assert_close(out, np.stack(parts) * wide(wholes).prod(0)[:, None, None], np.float32)


@quick
@pytest.mark.parametrize("check", [check_row_groups, check_depth_groups])
@pytest.mark.parametrize(("kind", "is_swizzled"), [("mxfp8", True), ("mxfp4", False), ("nvfp4", True)])
def test_formats(check, kind, is_swizzled):
    check(kind, is_swizzled)


@quick
def test_only_the_weights_are_quantized():
    check_row_groups("mxfp4", left="bf16")


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(("check", "kind"), [(check_row_groups, "mxfp8"), (check_depth_groups, "nvfp4")])
def test_tensor_cores_apply_the_scales_where_they_can(launched, monkeypatch, request, check, kind):
    monkeypatch.setenv("HOCKET_TARGET", request.config.getoption("target") or "sm_120a")
    check(kind)
    assert ("copy" in [kernel.__name__ for kernel, _ in launched]) != ct.tune.limits().applies_scales


A, SCALES = operand("mxfp8", 128, 0)[:2]
ENDS = np.array([64, 128], np.int32)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((A, A.T, SCALES, SCALES[:5].T), ValueError, r"scale_b must have the shape \(10, 128\), or if swizzled"),
        ((A, A.T, SCALES, uniform(128)), TypeError, "scale_b must be float8_e8m0fnu"),
        ((A, A.T[:32], SCALES, SCALES.T), ValueError, "cannot multiply"),
        ((A, A.T, [SCALES, uniform(3)], SCALES.T), ValueError, "one for each group"),
    ],
)
def test_what_is_refused_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        ops.scaled_grouped_mm(*arguments, ENDS)
