"""A slice of the campaign that `python -m tests.checker` runs in full."""

import pytest

from hocket import _core

from .campaign import examine, jobs, original

SMALL = ["matmul", "matmul_sm_80", "peeled", "relay"]


@pytest.mark.parametrize("number", range(16))
def test_checker_emulator_and_interleaving_agree(number):
    finding = examine(jobs(SMALL, seed=0)[number])
    assert finding.disagreement() is None, f"{finding}\n{finding.message}"
    assert finding.emulator != "fault" or finding.verdict == "refuted", finding.message


@pytest.mark.parametrize("name", ["matmul", "loaded_bounds_sm_80", "wide_matmul"])
def test_every_change_to_a_ring_is_refuted(name):
    changes = ("await_barrier", "flip lap", "arrive", "arrivals", "advance", "loop", "bulk_load", "init_barriers")
    chosen = [mutant for mutant in original(name)[1] if any(change in mutant.change for change in changes)]
    verdicts = {(mutant.change, mutant.line): _core.check(_core.parse(mutant.text)).name for mutant in chosen}
    assert len(verdicts) > 25
    assert {key for key, verdict in verdicts.items() if verdict != "refuted"} == set()
