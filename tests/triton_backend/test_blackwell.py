"""Triton's kernels get Blackwell's own units."""

import pytest
import torch
import triton
import triton.language as tl

import hocket.triton


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, depth):
    rows, within, blocks = tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :], tl.arange(0, 4)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for step in range(depth // 128):
        elements, scales = rows * depth + step * 128 + within, rows * (depth // 32) + step * 4 + blocks
        x, y = tl.load(a + elements), tl.load(b + elements)
        total = tl.dot_scaled(x, tl.load(a_scales + scales), "e4m3", y.T, tl.load(b_scales + scales), "e4m3", total)
    tl.store(out + rows * 128 + within, total)


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(("target", "unit"), [("sm_100a", "tcgen05"), ("sm_120a", "mma.sync")])
def test_tensor_cores_apply_the_scales(device, monkeypatch, target, unit):
    monkeypatch.setenv("HOCKET_TARGET", target)
    torch.manual_seed(0)
    a, b = torch.randint(-2, 3, (2, 128, 256)).to(torch.float8_e4m3fn)
    exponents, out = torch.randint(-1, 2, (2, 128, 8)), torch.empty(128, 128)
    a_scales, b_scales = (exponents + 127).to(torch.uint8)
    scaled_product[(1,)](a, a_scales, b, b_scales, out, 256)

    x, y = torch.stack([a.float(), b.float()]) * (2.0**exponents).repeat_interleave(32, 2)
    assert torch.equal(out, x @ y.T)
    report = hocket.triton.report(scaled_product)[-1]
    assert report.target == target and report.verdict == "proved" and report.roles, str(report)
    assert f"uses {unit}" in str(report) and "uses TMA" in str(report) and "decoded" not in str(report), str(report)
