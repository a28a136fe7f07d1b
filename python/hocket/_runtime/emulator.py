"""`ct.emulate`, a launch on the emulator that says what the kernel did, and `ct.emulated_stream`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

from hocket import _core
from hocket._runtime.kernel import Grid, dispatcher_of, kernel


@dataclass(frozen=True)
class Counters:
    """What some warps did. A request is one instruction of one warp.

    Attributes:
        instructions: A wait counts once, however long it lasts.
        shared_requests: To shared memory.
        bank_conflicts: Passes through the banks beyond those that the requests' widths need.
        global_requests: To global memory.
        global_sectors: Distinct 32-byte sectors, summed over requests.
        bulk_copies: TMA loads, stores and reductions.
        products: wgmma and mma.sync instructions, for each warp.
    """

    instructions: int = 0
    shared_requests: int = 0
    bank_conflicts: int = 0
    global_requests: int = 0
    global_sectors: int = 0
    bulk_copies: int = 0
    products: int = 0


@dataclass(frozen=True)
class Statistics:
    """The counters of a launch: in all, and by the name of each role."""

    total: Counters
    roles: dict[str, Counters]


def emulate(
    grid: Grid,
    kernel: kernel,
    args: Sequence[object],
    *,
    target: str | None = None,
    sms: int | None = None,
    seed: int | None = None,
) -> Statistics:
    """Compiles the kernel, and runs its PTX on host arrays in the emulator.

    A deadlock or a race raises TileProtocolError, and a stray access TileValueError.

    Args:
        grid: As for `ct.launch`.
        kernel: What `ct.kernel` made.
        args: As for `ct.launch`.
        target: The code path. The default is HOCKET_TARGET, or else "sm_90a".
        sms: How many blocks are resident at once. The default is HOCKET_EMULATED_SMS.
        seed: Chooses the order in which warps and copies take turns. The default is HOCKET_EMULATOR_SEED.
    """
    if sms is not None and sms < 1:
        raise ValueError(f"sms must be at least 1, not {sms}")
    parts: defaultdict[str | None, list[_core.PtxCounters]] = defaultdict(list)
    for role, counted in dispatcher_of(kernel).emulate(kernel, grid, args, target, sms, seed)[0]:
        parts[role].append(counted)
    total = _sum(parts[None])
    return Statistics(total, {role: _sum(counted) for role, counted in parts.items() if role is not None})


@contextlib.contextmanager
def emulated_stream() -> Iterator[None]:
    """Within this block, this thread's launches on host arrays run on the emulator, as those of one stream.

    Dependent launches are taken to overlap as far as they may. One that touches memory before its wait, where a kernel
    that may still be running writes it or it writes what that reads, raises TileProtocolError.
    """
    was_open = _core.set_emulated_stream(True)
    try:
        yield
    finally:
        _core.set_emulated_stream(was_open)


def _sum(parts: list[_core.PtxCounters]) -> Counters:
    return Counters(*(sum(getattr(part, field.name) for part in parts) for field in fields(Counters)))
