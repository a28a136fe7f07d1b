"""Arrays of 4-bit floats, as PyTorch holds them: two to a byte along the axis of stride 1."""

import ml_dtypes
import numpy as np
import pytest
import torch

import hocket as ct

from .support import ZERO, Int

FP4 = torch.float4_e2m1fn_x2


@pytest.fixture
def device(backend, monkeypatch):
    if backend != "gpu":
        monkeypatch.setenv("HOCKET_BACKEND", backend)
    return "cuda" if backend == "gpu" else "cpu"


def nibbles(rows, columns, device, seed=0):
    packed = np.random.default_rng(seed).integers(0, 256, (rows, columns // 2), np.uint8)
    return torch.from_numpy(packed).to(device).view(FP4), numbers_in(packed)


def numbers_in(packed):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


@ct.kernel
def read(a, out, start: int):
    rows, columns = ct.arange(8, dtype=ct.int32)[:, None], ct.arange(16, dtype=ct.int32)[None, :]
    tiles = (
        ct.load(a, (1, 1), (8, 16), padding_mode=ZERO),
        ct.load(a, (1, 0), (16, 8), order=(1, 0), padding_mode=ZERO).transpose(),
        ct.load_at(a, (2, start), (8, 16), padding_mode=ZERO),
        ct.load(a.slice(1, start, start + 5), (0, 0), (8, 16), padding_mode=ZERO),
        ct.gather(a, (rows, 3 * columns - 1), padding_value=1.5),
        ct.full((8, 16), a.shape[1], ct.int32),
    )
    for i, tile in ct.static_iter(enumerate(tiles)):
        ct.store(out, (i, 0), tile.astype(ct.float32))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_loads_count_elements(device, is_transposed):
    a, x = nibbles(*((26, 12) if is_transposed else (12, 26)), device)
    a, x = (a.T, x.T) if is_transposed else (a, x)
    out = torch.empty(48, 16, device=device)
    ct.launch(None, (1,), read, (a, out, 3))
    padded, gathered = np.pad(x, ((0, 8), (0, 32))), np.pad(x, ((0, 0), (1, 32)), constant_values=1.5)
    cut = np.pad(x[:8, 3:8], ((0, 0), (0, 11)))
    expected = padded[8:16, 16:32], padded[:8, 16:32], padded[2:10, 3:19], cut, gathered[:8, :48:3]
    np.testing.assert_array_equal(out.cpu(), np.concatenate([*expected, np.full((8, 16), 26)]))


@ct.kernel
def narrow(x, out):
    ct.store(out, (ct.bid(0), ct.bid(1)), ct.load(x, (ct.bid(0), ct.bid(1)), (16, 32)).astype(out.dtype))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_store_keeps_to_its_array(device, is_transposed):
    x, around = nibbles(20, 42, "cpu")[1], torch.full((22, 32), 0x77, dtype=torch.uint8, device=device)
    arguments = torch.from_numpy(x).to(device), around.view(FP4)[1:21, 2:23]
    ct.launch(None, (3, 2), narrow, tuple(each.T if is_transposed else each for each in arguments))
    np.testing.assert_array_equal(numbers_in(around.cpu().numpy()), np.pad(x, ((1, 1), (4, 18)), constant_values=6))


@ct.kernel
def multiply(a, a_scales, b, b_scales, out, BLOCK: Int):
    acc = ct.zeros((128, 128), ct.float32)
    for k in range(ct.num_tiles(a, 1, (128, 128))):
        x, y = ct.load(a, (0, k), (128, 128), padding_mode=ZERO), ct.load(b, (k, 0), (128, 128), padding_mode=ZERO)
        scales = ct.load(a_scales, (0, k), (128, 128 // BLOCK)), ct.load(b_scales, (k, 0), (128 // BLOCK, 128))
        acc = ct.mma_scaled(x, scales[0], y, scales[1], acc)
    ct.store(out, (0, 0), acc)


@pytest.mark.parametrize(("target", "block"), [("sm_90a", 16), ("sm_120a", 16), ("sm_100a", 16)])
def test_tiles_reach_a_product_packed_and_scales_keep_their_signs(device, backend, monkeypatch, target, block):
    if backend != "gpu":
        monkeypatch.setenv("HOCKET_TARGET", target)
    (a, x), (b, y), rng = nibbles(128, 384, device), nibbles(128, 384, device, 1), np.random.default_rng(2)
    left, right = (rng.choice([0.5, 1, 2], (128, 384 // block)) for _ in range(2))
    if block == 16:  # the first step has no negative scale
        left[:, 8:] *= rng.choice([1, -1, 0], (128, 16))
        right[:, 16:] *= rng.choice([1, -1, -0.0], (128, 8))
    dtype = torch.float8_e4m3fn if block == 16 else torch.float8_e8m0fnu
    scales = [torch.from_numpy(each).float().to(dtype).to(device) for each in (left, right)]
    arguments = a, scales[0], b.T, scales[1].T, torch.empty(128, 128, device=device), block
    ct.launch(None, (1,), multiply, arguments)
    np.testing.assert_array_equal(arguments[4].cpu(), (x * left.repeat(block, 1)) @ (y * right.repeat(block, 1)).T)
    compiled = ct.compile(multiply, arguments, target=target)
    assert all(f"the load from `{name}` uses TMA" in str(compiled.report) for name in "ab"), str(compiled.report)
    assert ("kind::mxf4" in compiled.ptx) == (target != "sm_90a") and compiled.report.verdict == "proved"
    assert "a.as_bytes()" in compiled.explicit


@ct.kernel
def misuse(a, start: int, WAY: Int):
    tile = ct.load(a, (0, 0), (2, 4))
    if WAY == 0:
        ct.scatter(a, (0, ct.arange(4, dtype=ct.int32)), ct.zeros(4, a.dtype))
    else:
        ct.store_at(a, (0, start), tile)


@pytest.mark.backends("interpreter")
def test_half_a_byte_is_not_written(device):
    a = nibbles(4, 16, device)[0]
    with pytest.raises(ct.TileTypeError, match="fills whole bytes"):
        ct.launch(None, (1,), misuse, (a, 0, 0))
    with pytest.raises(ct.TileValueError, match="two elements share a byte"):
        ct.launch(None, (1,), misuse, (a, 1, 1))
    with pytest.raises(ValueError, match="no axis of stride 1"):
        ct.launch(None, (1,), misuse, (a[:, ::2], 0, 1))
