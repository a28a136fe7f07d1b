"""A slice of the campaign that `python -m tests.checker` runs in full."""

import re

import pytest

from hocket import _core

from .campaign import emulate, examine, jobs, original

SMALL = ["matmul", "matmul_sm_80", "peeled", "relay"]
PRODUCTS = ["ops_matmul", "ops_block_scales", "ops_row_groups", "ops_ping_pong", "ops_cluster"]


def assert_agreement(job):
    finding = examine(job)
    assert finding.disagreement() is None, f"{finding}\n{finding.message}"
    assert finding.emulator != "fault" or finding.verdict == "refuted", finding.message


@pytest.mark.parametrize("name", ["matmul", "matmul_sm_80", "gathered", "ping_pong_cluster", "ops_cluster"])
def test_an_unchanged_subject_runs_clean(name):
    assert emulate(name, original(name)[2]) == ("clean", "")


@pytest.mark.parametrize("number", range(16))
def test_checker_emulator_and_interleaving_agree(number):
    assert_agreement(jobs(SMALL, seed=0)[number])


@pytest.mark.parametrize("name", PRODUCTS)
def test_checker_and_emulator_agree_on_the_library(name):
    for job in jobs([name], seed=0)[:3]:
        assert_agreement(job)


@pytest.mark.parametrize("name", ["matmul", "loaded_bounds_sm_80", "wide_matmul"])
def test_every_change_to_a_ring_is_refuted(name):
    changes = ("await_barrier", "flip lap", "arrive", "arrivals", "advance", "loop", "tma_load", "init_barriers")
    chosen = [mutant for mutant in original(name)[1] if any(change in mutant.change for change in changes)]
    verdicts = {(mutant.change, mutant.line): _core.check(_core.parse(mutant.text)).name for mutant in chosen}
    assert len(verdicts) > 25
    assert {key for key, verdict in verdicts.items() if verdict != "refuted"} == set()


@pytest.mark.parametrize(
    ("change", "what"), [("force branch", "a signal"), ("raise blocks of multicast", "a copy")], ids=["signal", "copy"]
)
def test_reaching_outside_the_cluster_is_refuted(change, what):
    _, mutants, machine = original("cluster")
    lines = ["", *machine.splitlines()]
    chosen = [m for m in mutants if m.change == change and (what == "a copy" or "arrive_at" in lines[m.line + 1])]
    assert chosen
    for mutant in chosen:
        verdict = _core.check(_core.parse(mutant.text))
        assert verdict.name == "refuted"
        assert re.match(rf"{what} in role .* goes to a block outside the cluster", verdict.message)
