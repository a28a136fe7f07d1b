"""Seeded random kernels, on which every backend must agree with the interpreter exactly.

    python -m tests.random_programs --help

Exactness comes from the data. Every float is a whole number, and the generator knows a bound on each value, so it can
keep every sum and product within the digits of its dtype: then neither the order of a sum nor a fused multiply-add can
change a bit. Blocks write apart, or through atomics that commute.
"""

from .control import store_unused
from .draft import Draft
from .products import ProductLoop, surroundings

SHARE_WITH_PRODUCT_LOOPS = 0.5
HINTS = ("occupancy=2", "num_worker_warps=4", "num_worker_warps=8", "num_ctas=2")

SCHEDULES = ("ping_pong=True", "cluster=2", "ping_pong=True, cluster=2")


def generate(seed):
    draft = Draft(seed)
    draft.program.hints = draft.maybe(0.15, draft.choose(HINTS))
    if draft.chance(SHARE_WITH_PRODUCT_LOOPS):
        if seed % 3 == 0:
            draft.program.hints = f"schedule=ct.Schedule({SCHEDULES[seed // 3 % len(SCHEDULES)]})"
        draft.statements(draft.choose((0, 0, 0, 1)))
        with surroundings(draft) as (row, rows):
            known = len(draft.values)
            ProductLoop(draft, row, rows).write()
            draft.statements(draft.between(0, 2))
            store_unused(draft, known)
    else:
        draft.statements(draft.between(3, 7))
    store_unused(draft)
    return draft.program
