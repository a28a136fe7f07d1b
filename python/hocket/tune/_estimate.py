"""The compiler's model of time, for choosing among configurations without running any."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hocket import _core
from hocket._dtypes import DType
from hocket._runtime.hints import Schedule

_CHOSEN = Schedule()


class Transfer(NamedTuple):
    """A tile that a block loads or stores.

    Attributes:
        row_bytes: How many of its bytes lie side by side in memory.
        alignment: Rows start on multiples of so many bytes. Below 16, TMA cannot move it.
        live: The share of it that lies within its array, in the mean over all blocks.
        is_shared: With `Schedule(cluster=2)`, both blocks of a pair load it.
    """

    rows: float
    row_bytes: float
    alignment: int = 128
    live: float = 1
    is_shared: bool = False


class Limits(NamedTuple):
    """What decides which tiles suit a target.

    Attributes:
        shared_bytes: The most that a block can have.
        product_rows: Of one instruction of its best tensor cores.
        is_asynchronous: Those read their operands from shared memory while threads go on. Otherwise operands pass
            through registers.
        applies_scales: They take the scales of `ct.mma_scaled`. Otherwise its operands are decoded.
        has_clusters: Whether `num_ctas` can be followed.
        has_wide_sums: Tensor cores take float32 operands with an accumulator of float64.
    """

    shared_bytes: int
    product_rows: int
    is_asynchronous: bool
    applies_scales: bool
    has_clusters: bool
    has_wide_sums: bool


def limits(gpu: int | None = None) -> Limits:
    """Those of a GPU's target, by its ordinal. HOCKET_TARGET overrides it, and the default is "sm_90a"."""
    return Limits(*_core.target_limits(gpu))


def estimate(
    *,
    blocks: int,
    steps: float = 1,
    products: Iterable[tuple[DType, int, int, int]] = (),
    loads: Sequence[Transfer] = (),
    instructions: float = 0,
    transcendentals: float = 0,
    decoded: float = 0,
    promoted: float = 0,
    scaled: float = 0,
    stores: Sequence[Transfer] = (),
    footprint: float = 0,
    rewritten: float = 0,
    waits: int = 0,
    longest: float | None = None,
    latest: float | None = None,
    schedule: Schedule | None = None,
    sms: int | None = None,
    gpu: int | None = None,
) -> float:
    """About how many seconds a launch takes, whose blocks each run one loop and then store their results.

    Args:
        steps: Of that loop, in the mean.
        products: Those of one step, each as `(dtype, m, n, k)`. The model knows what splitting float32 takes.
        loads: Those of one step.
        instructions: The plain arithmetic of one step, counted for each element.
        transcendentals: Likewise its exponentials, logarithms, roots and reciprocals.
        decoded: How many elements of its operands it decodes from a narrower format.
        promoted: How many elements of its products it adds to their sums by plain arithmetic.
        scaled: Likewise, where it first multiplies them by the scales of their blocks.
        stores: Those of one block.
        footprint: The bytes that all blocks together read from device memory.
        rewritten: The bytes that they write to it as they go, besides `stores`.
        waits: How often in a step a warp group waits for a product, to compute the operand of another from it.
        longest: The steps of the longest block, if blocks differ.
        latest: Those of the longest among the blocks that start late, if that is fewer.
        schedule: The kernel's hints.
        sms: How many the launch may use. The default is what the target usually has.
        gpu: The ordinal of the GPU whose target is meant. HOCKET_TARGET overrides it, and the default is "sm_90a".
    """
    schedule = schedule or _CHOSEN
    shapes = [(dtype._core, m, n, k) for dtype, m, n, k in products]
    work = _core.Work(
        shapes, loads, instructions, transcendentals, steps, decoded, promoted, scaled, stores, blocks, footprint
    )
    rows = max((m for _, m, _, _ in shapes), default=0)
    work.warp_groups = schedule.warp_groups or (2 if rows % 128 == 0 else 3 if rows % 192 == 0 else 1)
    work.blocks_per_sm = schedule.blocks_per_sm or 1
    work.is_paired = schedule.cluster == 2
    work.ranks = schedule.split_k or 1
    work.rewritten, work.waits, work.is_in_order = rewritten, waits, schedule.persistent is False
    if longest is not None and steps > 0:
        work.longest, work.latest = longest / steps, (longest if latest is None else latest) / steps
    return work.nanoseconds(gpu, sms) / 1e9
