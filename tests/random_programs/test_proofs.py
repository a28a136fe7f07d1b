"""Programs whose schedules are sound for a reason that is easy to miss."""

import pytest

from .comparison import compare
from .generator import generate

HEAD = """
import hocket as ct

GRID = (2, 1, 1)
ARGUMENTS = [Array(name, dtype, (128, 128), (128, 1), 0, -2, 2) for name, dtype in zip("abc", {})] + [2]
ZERO = ct.PaddingMode.ZERO
"""

# After each loop, the consumer alone has another with the same bounds, for values that do not split.
A_ROLES_OWN_LOOPS = """
@ct.kernel
def kernel(a, b, c, n):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(n):
        total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    for k in range(ct.bid(1) % 3):
        total = ct.mma(ct.load(b, (1, k), (64, 64)), ct.load(a, (k, 1), (64, 64)), total)
    ct.store(c, (0, 0), total)
"""

A_SCALAR_THAT_TWO_ROLES_CARRY = """
@ct.kernel
def kernel(a, b, c, n):
    state = ct.bid(0)
    for k in range(n):
        state = (state * state + 3) % 8
        ct.store(c, (64 + ct.bid(0), k), ct.full((1, 4), state, ct.float32))
    total = ct.zeros((64, 64), ct.float32)
    for k in range(state):
        total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    ct.store(c, (0, ct.bid(0)), total)
"""

A_LOOP_THAT_THE_RELAY_LACKS = """
@ct.kernel
def kernel(a, b, c, n):
    total = ct.zeros((64, 64), ct.float32)
    for k in range((n + 3) % 4):
        left = ct.load(a, (0, k), (64, 32), padding_mode=ZERO).astype(ct.bfloat16)
        total = ct.mma(left, ct.load(b, (k, 0), (32, 64), padding_mode=ZERO), total)
    for k in range((ct.bid(1) + 1) % 4):
        left = ct.load(b, (1, k), (64, 32), padding_mode=ZERO)
        total = ct.mma(left, ct.load(b, (k, 1), (32, 64), padding_mode=ZERO), total)
    ct.store(c, (ct.bid(0), 0), total)
"""

AN_EXCHANGE_UNDER_A_MASK = """
@ct.kernel(num_ctas=2)
def kernel(a, b, c, n):
    total = ct.zeros((64, 48), ct.float32)
    for k in range(n):
        left = ct.load(a, (0, k), (64, 64), padding_mode=ZERO).astype(ct.float16)
        scores = ct.mma(left, ct.load(b, (k, 0), (64, 32), padding_mode=ZERO), ct.zeros((64, 32), ct.float32))
        top = ct.max(scores, 1, keepdims=True)
        total *= ct.where(top > 12, -1.0, 1.0)
        weights = ct.maximum(scores - top + 12, 0).astype(ct.float16)
        total = ct.mma(weights, ct.load(b, (k, 1), (32, 48), padding_mode=ZERO), total)
    ct.store(c, (ct.bid(0), 0), total)
"""

SUMS_THAT_TWO_CONSUMERS_ADD = """
@ct.kernel(schedule=ct.Schedule(ping_pong=True))
def kernel(a, b, c, n):
    for row in range(ct.bid(0), 2, ct.num_blocks(0)):
        total = ct.zeros((64, 128), ct.float32)
        for k in range(n):
            total = ct.mma(ct.load(a, (row, k), (64, 32)), ct.load(b, (k, 0), (32, 128)), total)
        c.slice(1, 2, 128).tiled_view((64, 128)).atomic_store_add((row, 0), total)
"""

A_BRANCH_ON_A_CARRIED_SUM = """
@ct.kernel
def kernel(a, b, c, n):
    tile = ct.where(ct.arange(4, dtype=ct.int32) < ct.bid(0), 1, n)
    for k in range(n):
        tile = (tile + k) % 13
    if ct.sum(tile) % 4 > 1:
        for k in range(n):
            ct.store(c, (k, 0), ct.load(a, (k, 0), (64, 64)).transpose() + ct.sum(ct.load(b, (k, 0), (64, 64))))
"""

A_RELEASE_AFTER_A_LOADED_BOUND = """
@ct.kernel(schedule=ct.Schedule(blocks_per_sm=1))
def kernel(a, b, c, n):
    total = ct.zeros((128, 128), ct.float32)
    for k in range(abs(ct.load(b, (0, 0), ())), n):
        total = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(a, (k, 0), (64, 128)), total)
    ct.store(c, (0, ct.bid(0)), total, memory_order=ct.MemoryOrder.RELEASE, memory_scope=ct.MemoryScope.DEVICE)
"""

A_HANDED_BOUND_OF_SKIPPED_STEPS = """
@ct.kernel
def kernel(a, b, c, n):
    ct.atomic_xchg(c, (127, ct.bid(0)), 1.0)
    total = ct.zeros((64, 64), ct.float32)
    for k in range((ct.load(b, (0, ct.bid(0)), ()) + 2) % 4):
        if n != 1:
            total = ct.mma(ct.load(a, (0, k), (64, 32)), ct.load(a, (k, 0), (32, 64)), total)
    ct.store(c, (0, ct.bid(0)), total)
"""

EARLY_WAITS_UP_TO_A_REMAINDER = """
@ct.kernel
def kernel(a, b, c, n):
    for row in range(ct.bid(0), 5, ct.num_blocks(0)):
        first = second = ct.zeros((128, 128), ct.float32)
        for k in range((n + 2) % 3):
            left = ct.load(a, (row, k), (128, 64), padding_mode=ZERO)
            first = ct.mma(left, ct.load(b, (0, k), (128, 64)).transpose(), first)
            second = ct.mma(left, ct.load(a, (0, k), (128, 64)).transpose(), second)
        ct.store(c, (row, 0), first + second)
"""

EVERY = "cut", "pad", "swap"
PROGRAMS = {
    "a role's own loops": (A_ROLES_OWN_LOOPS, ("float32",) * 3, ("cut", "pad")),
    "a scalar that two roles carry": (A_SCALAR_THAT_TWO_ROLES_CARRY, ("float16", "float16", "float32"), ()),
    "a loop that the relay lacks": (A_LOOP_THAT_THE_RELAY_LACKS, ("int8", "bfloat16", "float32"), EVERY),
    "an exchange under a mask": (AN_EXCHANGE_UNDER_A_MASK, ("int8", "float16", "float32"), EVERY),
    "a branch on a carried sum": (A_BRANCH_ON_A_CARRIED_SUM, ("int32",) * 3, ()),
    "a handed bound of skipped steps": (A_HANDED_BOUND_OF_SKIPPED_STEPS, ("float16", "int32", "float32"), ()),
    "early waits up to a remainder": (EARLY_WAITS_UP_TO_A_REMAINDER, ("float8_e4m3fn",) * 2 + ("float32",), ()),
    "sums that two consumers add": (SUMS_THAT_TWO_CONSUMERS_ADD, ("float16", "float16", "float32"), ()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_schedule_is_proved(name):
    body, dtypes, retilings = PROGRAMS[name]
    assert compare(HEAD.format(dtypes) + body, "checker", "sm_90a", False, retilings).failure is None


def test_a_role_that_sends_a_loops_bound_keeps_in_step_with_those_that_get_it():
    source = generate(810837).source()
    assert "continue" in source and "in range(((n15 + 1) % 2), n13)" in source, "the seed gives another program"
    assert compare(source, "checker", "sm_90a").failure is None


def test_a_multiplier_hands_on_its_loads_by_its_commits():
    source = HEAD.format(("float16", "int32", "float32")) + A_RELEASE_AFTER_A_LOADED_BOUND
    assert compare(source, "checker", "sm_100a").failure is None


@pytest.mark.parametrize(("seed", "stores"), [(701394, 2), (810409, 3)])
def test_a_store_is_deferred_past_one_that_fills_the_staging_ring(seed, stores):
    source = generate(seed).source()
    assert source.count("ct.store") == stores and "atomic_store_add" in source, "the seed gives another program"
    assert compare(source, "checker", "sm_90a").failure is None
