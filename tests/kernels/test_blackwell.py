"""Blackwell's own paths, mostly that of GeForce: TMA, roles and mma.sync within 99 KiB. No such GPU has run them."""

import re

import ml_dtypes
import numpy as np
import pytest

import hocket as ct

from ..ops import sass
from .support import ZERO, Int, Output, aligned, bf16, check_matmul, integers, matmul

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu

pytestmark = pytest.mark.backends("emulator")


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_120a")


def assert_native(kernel, arguments, *instructions):
    compiled = ct.compile(kernel, arguments)
    assert compiled.report.spill_bytes == 0 and "never run on hardware" in str(compiled.report)
    assert ".2d.shared::cta.global" in compiled.ptx and "shared::cluster" not in compiled.ptx
    assert all(instruction in compiled.ptx for instruction in instructions)


@pytest.mark.parametrize(
    ("dtype", "tiles", "form"),
    [
        (bf16, (128, 128, 64), "bf16.bf16"),
        (bf16, (128, 32, 64), "bf16.bf16"),
        (E4M3, (128, 64, 128), "e4m3.e4m3"),
        (np.int8, (128, 128, 64), "s8.s8"),
    ],
    ids=str,
)
def test_tma_feeds_the_warps(launch, dtype, tiles, form):
    a, b = integers((200, 400), dtype), integers((144, 400), dtype).T
    assert_native(matmul, check_matmul(launch, a, b, tiles), form)


@pytest.mark.as_written
@pytest.mark.parametrize(
    ("target", "is_paired"), [("sm_100a", True), ("sm_103a", True), ("sm_110a", True), ("sm_121a", False)]
)
def test_only_geforce_shares_no_loads(launch, monkeypatch, target, is_paired):
    monkeypatch.setenv("HOCKET_TARGET", target)
    paired = matmul.replace_hints(schedule=ct.Schedule(cluster=2))
    ptx = ct.compile(paired, check_matmul(launch, integers((256, 192)), integers((192, 256)), kernel=paired)).ptx
    assert "cp.async.bulk.tensor" in ptx and ("multicast" in ptx) == is_paired


@ct.kernel
def scaled_matmul(a, a_scales, b, b_scales, c, TM: Int, TN: Int, TK: Int):
    i, j, acc = ct.bid(0), ct.bid(1), ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x, x_scales = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO), ct.load(a_scales, (i, k), (TM, TK // 32))
        y, y_scales = ct.load(b, (j, k), (TN, TK), padding_mode=ZERO), ct.load(b_scales, (j, k), (TN, TK // 32))
        acc = ct.mma_scaled(x, x_scales, y.transpose(), y_scales.transpose(), acc)
    ct.store(c, (i, j), acc)


def check_scaled(launch, right, tiles, kernel=scaled_matmul):
    m, n, k = 2 * tiles[0], 2 * tiles[1], 4 * tiles[2]
    a, b, out = aligned(integers((m, k), E4M3)), aligned(integers((n, k), right)), Output((m, n))
    a_scales, b_scales = (2.0 ** np.random.default_rng(i).integers(-1, 3, (x, k // 32)) for i, x in enumerate((m, n)))
    arguments = a, aligned(a_scales.astype(E8M0)), b, aligned(b_scales.astype(E8M0)), out.array, *tiles
    launch((2, 2), kernel, *arguments)
    out.check((a.astype(float) * a_scales.repeat(32, 1)) @ (b.astype(float) * b_scales.repeat(32, 1)).T)
    return arguments


@pytest.mark.parametrize(
    ("right", "tiles"),
    [(E5M2, (128, 128, 128)), (E4M3, (128, 32, 64)), (E4M3, (16, 64, 32)), (ml_dtypes.float6_e3m2fn, (64, 64, 128))],
    ids=str,
)
def test_the_tensor_cores_apply_block_scales(launch, right, tiles):
    arguments = check_scaled(launch, right, tiles)
    assert_native(
        scaled_matmul, arguments, "kind::mxf8f6f4.block_scale", "e4m3." + re.search(r"e\dm\d", right.__name__)[0]
    )
    assert "padding is not zero" not in str(ct.compile(scaled_matmul, arguments).report)


@pytest.mark.as_written
@pytest.mark.parametrize(
    ("right", "tiles", "hints", "role"),
    [
        (E5M2, (128, 256, 128), {}, "multiplier"),
        (E4M3, (128, 128, 256), {"blocks_per_sm": 2}, "producer"),
    ],
    ids=str,
)
def test_scales_are_copied_to_tensor_memory(launch, monkeypatch, right, tiles, hints, role):
    monkeypatch.setenv("HOCKET_TARGET", "sm_100a")
    kernel = scaled_matmul.replace_hints(schedule=ct.Schedule(**hints))
    compiled = ct.compile(kernel, check_scaled(launch, right, tiles, kernel))
    report = compiled.report
    assert "tcgen05.cp" in compiled.ptx and "kind::mxf8f6f4.block_scale" in compiled.ptx, str(report)
    assert report.verdict == "proved" and role in [each.name for each in report.roles], str(report)


def test_scales_of_too_few_rows_for_tensor_memory_are_applied_by_threads(launch, monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_100a")
    compiled = ct.compile(scaled_matmul, check_scaled(launch, E4M3, (128, 32, 64)))
    assert "kind::f16" in compiled.ptx and "decoded to bfloat16" in str(compiled.report)


@pytest.mark.as_written
@pytest.mark.parametrize(("capability", "m", "n"), [(100, 128, 256), (120, 128, 64)])
def test_a_step_is_no_longer_than_one_of_tritons(capability, m, n):
    triton = pytest.importorskip("triton")
    from .triton_product import product_with_roles

    constants = {"TM": m, "TN": n, "TK": 64}
    maps = {name: f"tensordesc<bf16[{x},{y}]>" for name, x, y in (("a", m, 64), ("b", n, 64), ("c", m, n))}
    signature = {**maps, "steps": "i32", **dict.fromkeys(constants, "constexpr")}
    source = triton.compiler.ASTSource(product_with_roles, signature, constants)
    theirs = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32)).asm["cubin"]
    a = integers((256, 256))
    ours = ct.compile(matmul, (a, a.T, a.copy(), *constants.values()), target=f"sm_{capability}a").cubin
    lengths = [sass.step_length(*sass.disassembled(cubin), product="MMA") for cubin in (ours, theirs)]
    assert 0 < lengths[0] <= lengths[1]
