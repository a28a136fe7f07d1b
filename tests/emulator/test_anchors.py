"""The emulator gives the right answers on Triton's PTX for Blackwell, and Hocket emits no form that Triton does not."""

import re

import pytest

from .harness import Fault, Kind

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
