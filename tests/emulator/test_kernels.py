"""Kernels that are right on an H100 run clean under many seeds, and those that failed there fail here."""

import pytest

from .harness import Fault, Kind
from .workloads import attention, attention_backward, gemm

TOLERANCE = 5e-3
SMALL = {"BN": 128, "STAGES": 3}
PING_PONG = {"PINGPONG": 1, "EPILOGUE": 1}


def small_gemm(seed=0, edits=(), **overrides):
    """Ragged in every extent, and three tiles for each block."""
    return gemm(250, 264, 200, seed, edits, **SMALL | overrides)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        PING_PONG,
        {"DTYPE": 1, "A_MN": 1, "B_MN": 1, "STORE_ROWS": 64},
        {"DTYPE": 2, "SPECIALIZE": 0, "SETMAXNREG": 0, "CLUSTER_M": 1, "EPILOGUE": 0, "WATCHDOG": 1},
    ],
    ids=["cooperative", "ping-pong", "transposed", "fp8"],
)
def test_gemm(variant):
    assert max(small_gemm(seed, **variant)[0] for seed in range(8)) < TOLERANCE


def test_gemm_statistics():
    _, statistics = small_gemm()
    consumer, producer = statistics.roles
    blocks, tiles, steps = 2, 3, 4
    assert producer.bulk_copies == blocks * tiles * steps * 2
    assert consumer.products == blocks * tiles * steps * 4 * 8
    assert consumer.shared_requests > 0
    assert consumer.bank_conflicts == 0


@pytest.mark.parametrize(
    "macros",
    [{"CAUSAL": 1}, {"HEAD_DIM": 64, "Q_IN_REGS": 1, "SKIP_RESCALE": 1, "CLUSTER": 2, "SCHEDULE": 1}],
    ids=["causal", "multicast"],
)
def test_attention(macros):
    assert max(attention(3, 200, seed, **macros) for seed in range(6)) < TOLERANCE


@pytest.mark.parametrize(
    "macros", [{"CAUSAL": 1}, {"SENDER": 0, "DQ_TMA": 0, "SCHEDULE": 0}], ids=["causal", "atomics"]
)
def test_attention_backward(macros):
    assert max(attention_backward(3, 140, seed, **macros) for seed in range(4)) < TOLERANCE


FAULTS = {
    "no proxy fence": ({Kind.MISSING_FENCE}, {}, ('asm volatile("fence.proxy.async.shared::cta;" ::: "memory");', "")),
    "no wgmma fence": ({Kind.MISSING_FENCE}, {}, ("        wgmma_fence();\n", "")),
    "early release": (
        {Kind.RACE},
        {},
        ("if (!IN_FLIGHT) release(ring.stage);", "if (true) release(ring.stage);"),
        ("wgmma_wait<0>(), release(previous);", "wgmma_wait<0>();"),
    ),
    "no turns": (
        {Kind.RACE, Kind.BARRIER_MISUSE, Kind.DEADLOCK},
        PING_PONG,
        ("if (PINGPONG) mbar_wait(smem + TURN", "if (false) mbar_wait(smem + TURN"),
    ),
    "no wait before exit": ({Kind.EARLY_EXIT}, {}, ("CLUSTER > 1 && i < STAGES", "false")),
    "wrong count": ({Kind.DEADLOCK}, {}, ("4 * SHARERS * CLUSTER);", "4 * SHARERS * CLUSTER + 1);")),
    "accumulator touched": (
        {Kind.REGISTER_IN_FLIGHT},
        {},
        ("previous = ring.stage;", "previous = ring.stage; acc[0][0] *= fp8_scale;"),
    ),
    "rank left in the descriptor": ({Kind.RACE}, {"B_MN": 1}, ("(address & 0x3ffff) / 16", "address / 16")),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_broken_gemm_is_reported_at_its_source(name):
    kinds, variant, *edits = FAULTS[name]
    for seed in range(4):
        with pytest.raises(Fault) as caught:
            small_gemm(seed, edits, **variant)
        kind, message, file, line = caught.value.args
        assert kind in kinds, message
        assert "role" in message
        assert file.endswith("gemm.cu")
        assert line > 0


def test_swapped_strides_in_a_descriptor_give_a_wrong_result():
    edits = [("LBO = MN_MAJOR ? BK * 128 : 0;", "LBO = 1024;"), ("SBO = 1024; ", "SBO = MN_MAJOR ? BK * 128 : 1024;")]
    assert small_gemm(0, edits, B_MN=1)[0] > 0.1
