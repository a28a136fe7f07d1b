import re
from pathlib import Path

import pytest

from .comparison import DIVISIONS, RETILINGS, compare
from .generator import generate
from .program import Program, Statement


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("seed", range(24))
def test_a_backend_agrees_with_the_interpreter(backend, seed, request):
    target = request.config.getoption("target") or ("sm_80" if seed % 3 == 2 else "sm_90a")
    source = generate(seed).source()
    failure = compare(source, backend, target).failure
    assert failure is None, f"{source}\n{failure}"


@pytest.mark.parametrize("retiling", RETILINGS)
def test_a_retiling_keeps_the_meaning_wherever_it_is_legal(retiling):
    seeds = range(60 if retiling == "shorten" else 30)  # few loops carry only running sums
    outcomes = {seed: compare(generate(seed).source(), "interpreter", "sm_90a", False, [retiling]) for seed in seeds}
    assert {seed: outcome.failure for seed, outcome in outcomes.items() if outcome.failure} == {}
    assert sum(outcome.is_retiled for outcome in outcomes.values()) > 10


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("seed", range(3))
def test_a_backend_runs_what_is_retiled(backend, seed):
    outcome = compare(generate(seed).source(), backend, "sm_90a", False, RETILINGS)
    assert outcome.failure is None and outcome.is_retiled


@pytest.mark.backends("emulator", "gpu")
@pytest.mark.parametrize("division", DIVISIONS)
def test_a_backend_runs_what_is_divided(backend, division):
    sources = (generate(seed).source() for seed in range(200))
    divided = (source for source in sources if compare(source, "checker", "sm_90a", division=division).is_divided)
    for _ in range(3):
        source = next(divided)
        failure = compare(source, backend, "sm_90a", division=division).failure
        assert failure is None, f"{source}\n{failure}"


def test_programs_are_valid_and_use_every_op():
    table = (Path(__file__).parents[2] / "src/ir/ops.def").read_text()
    missing = set(re.findall(r'^OP\(\w+, "(\w+)", (?!kMachine)', table, re.MULTILINE))
    missing -= {"libdevice", "inline_ptx", "to_address"}  # which only Triton kernels have
    missing -= {"cluster_rank", "reduce_scatter", "all_to_all"}  # only a division makes these
    for seed in range(1000):
        outcome = compare(generate(seed).source(), "interpreter", None)
        assert outcome.failure is None, seed
        missing -= outcome.ops
        if not missing:
            break
    assert not missing


def test_shrinking_keeps_what_the_failure_needs():
    inner = [Statement("k += 1", needed=True), Statement("noise()"), Statement("fail(x)")]
    body = [Statement("x = hard()", "x = easy()"), Statement("if p:", body=[Statement("while q:", body=inner)])]
    shrunk = Program((1, 1, 1), body=body).shrunk(lambda program: re.search(r"(?s)x = .*fail", program.source()))
    assert shrunk.source().endswith("    x = easy()\n    while q:\n        k += 1\n        fail(x)\n")


TWO_LOOPS = """
import hocket as ct

GRID = (1, 1, 1)
ARGUMENTS = [Array(name, "float32", (128, 128), (128, 1), 0, -2, 2) for name in "abc"] + [2]

@ct.kernel
def kernel(a, b, c, n):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(n):
        total = ct.mma(ct.load(a, (ct.bid(0), k), (64, 64)), ct.load(b, (k, ct.bid(1)), (64, 64)), total)
    for k in range((ct.bid(1) + 3) % 3):
        total = ct.mma(ct.load(b, (1, k), (64, 64)), ct.load(a, (k, 1), (64, 64)), total)
    ct.store(c, (0, 0), total)
"""


def test_the_proof_tells_a_roles_own_loops_from_those_that_it_shares():
    """After each loop, the consumer alone has another with the same bounds, for values that do not split."""
    assert compare(TWO_LOOPS, "checker", "sm_90a", False, ["cut", "pad"]).failure is None


A_CARRIED_TEST = """
import hocket as ct

GRID = (1, 1, 1)
ARGUMENTS = [Array(name, "float16", (128, 128), (128, 1), 0, -2, 2) for name in "abc"] + [2]

@ct.kernel
def kernel(a, b, c, n):
    state = ct.bid(0)
    for k in range(n):
        state = (state * state + 3) % 8
        ct.store(c, (64, k), ct.full((1, 4), state, ct.float16))
    total = ct.zeros((64, 64), ct.float32)
    for k in range(state):
        total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    ct.store(c, (0, 0), total.astype(ct.float16))
"""


def test_the_proof_follows_a_scalar_that_two_roles_carry_through_loops_of_their_own():
    assert compare(A_CARRIED_TEST, "checker", "sm_90a").failure is None
