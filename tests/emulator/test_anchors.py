"""The emulator gives the right answers on Triton's PTX for Blackwell, and Hocket emits no form that Triton does not."""

import re

import numpy as np
import pytest

import hocket as ct
from hocket._runtime.kernel import dispatcher_of
from hocket._tools.trials import TRIALS

from ..checker.support import generate_code
from .harness import Fault, Kind, aligned, forms_in

pytest.importorskip("triton", minversion="3.6")

from . import anchors


@pytest.fixture(autouse=True)
def _cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", anchors.ANCHORS)
def test_an_anchor_gives_its_answer(name):
    holds, run, release = anchors.ANCHORS[name]
    if release not in (None, anchors.RELEASE):
        pytest.skip(f"it takes Triton {release}")
    forms = run()
    assert any(re.search(holds, form) for form in forms), forms


def test_the_fences_are_missed():
    with pytest.raises(Fault, match=r"tcgen05\.fence") as caught:
        anchors.chained(mend=str)
    assert caught.value.args[0] == Kind.MISSING_FENCE


def test_only_custom_lets_a_copy_follow_a_product():
    with pytest.raises(Fault, match=r"`tcgen05\.cp` .* races with") as caught:
        anchors.copied_scales(strict=True)
    assert caught.value.args[0] == Kind.RACE


OF_BLACKWELL = "mma|operand|transposed|tensor|commit|pair"

# What only the anchors of Triton 3.9 hold.
LATER = {
    "tcgen05.commit.cta_group::1.mbarrier::arrive::one.multicast::cluster.b64",
    "cp.async.bulk.tensor.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes",
    "tcgen05.mma.cta_group::1.kind::i8",
    "tcgen05.mma.cta_group::2.kind::i8",
    "tcgen05.mma.cta_group::2.kind::tf32",
    "tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale.block32",
    "tcgen05.mma.cta_group::2.kind::mxf4.block_scale.block32",
    "tcgen05.mma.cta_group::2.kind::mxf4nvf4.block_scale.block16",
    "tcgen05.cp.cta_group::2.warpx4.32x128b",
    "MN-major, 16 deep: swizzle = 0, base offset = 0",
    "kind 2 with 0 scales: type of A = 1",
    "kind 2 with 0 scales: type of B = 1",
    "kind 2 with 0 scales: type of the result = 2",
    "kind 2 with 0 scales: signs and saturation = 0",
}

# Triton has no 6-bit floats, nor mixtures in mma.sync. CUTLASS's own products hold these, outside these tests.
OF_CUTLASS = {
    *(
        f"mma.sync aligned block32 block_scale col {types} f32 kind::mxf8f6f4 m16n8k32 row ue8m0 {{0,0}} {{0,0}}"
        for types in ("e2m3 e3m2", "e2m1 e3m2", "e2m1 e4m3")
    ),
    *(f"kind 4 with 1 scales: type of {side} = {code}" for side in "AB" for code in (3, 4)),
}


def held_by(releases):
    return {form for _, run, release in anchors.ANCHORS.values() if release in releases for form in run()}


@pytest.mark.skipif(anchors.RELEASE != "3.9", reason="it takes Triton 3.9")
def test_later_anchors_hold_what_is_expected_of_them():
    assert LATER - held_by(["3.9"]) == set()


@pytest.mark.skipif(anchors.RELEASE != "3.6", reason="it takes Triton 3.6")
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_the_self_test_passes_and_has_only_forms_that_an_anchor_holds(target):
    emitted, seen = set(), set()
    for name, make in TRIALS.items():
        trial = make(2)
        arguments = *map(aligned, trial.arrays), *trial.constants
        # The other instructions have run on an H100.
        forms = {x for x in generate_code(trial.kernel, arguments, target).forms if re.search(OF_BLACKWELL, x)}
        if forms <= seen:
            continue
        seen |= forms
        _, fields = dispatcher_of(trial.kernel).emulate(trial.kernel, trial.grid, arguments, target, 2, 0)
        np.testing.assert_array_equal(arguments[len(trial.arrays) - 1], trial.expected, name)
        emitted |= fields | forms_in(ct.compile(trial.kernel, arguments, target=target).ptx)
    if target == "sm_100a":
        assert {f"{width}-byte operands in tensor memory" for width in (1, 2, 4)} <= seen
    assert len(emitted) >= 4 and emitted - held_by([None, "3.6"]) - LATER - OF_CUTLASS == set()
