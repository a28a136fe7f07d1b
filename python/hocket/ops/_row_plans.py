"""How rows are spread over threads, blocks and clusters.

While a row is being reduced, its registers load nothing. Memory stays busy only if an SM holds many elements, of
several rows. So a thread holds as many as it can, in pieces of 16 bytes, and hardly any of them are padding.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import hocket as ct
from hocket.ops import _row_kernels as kernels
from hocket.ops._arrays import is_row_major, largest_cluster, sm_count
from hocket.ops._row_kernels import Tiling

_LANES, _GROUP = 32, 128  # threads
_SM_REGISTERS, _SM_GROUPS = 65536, 16
_RUN_BYTES, _SECTOR_BYTES = 16, 32
_SPARE = 40  # registers that a thread needs beside its elements
_USUAL, _MOST = 64, 128  # registers for a thread's elements
_CHUNK = 8192  # elements of a tile that is not held
_SMALLEST_TILE = 2048  # short rows are taken several at a time
_FEW_PIECES = 4
_SAMPLE = 256  # elements of a long row
_SHORTEST_SKEWED = 640  # the ends of a shorter row cost more than wide accesses save


class Hints(NamedTuple):
    ranks: int | None = None
    groups: int | None = None
    blocks: int | None = None


@functools.cache
def hinted(kernel: ct.kernel, hints: Hints) -> ct.kernel:
    schedule = ct.Schedule(warp_groups=hints.groups, blocks_per_sm=hints.blocks)
    return kernel.replace_hints(num_ctas=hints.ranks, schedule=schedule)


def _round_up(extent: int) -> int:
    return 1 << (extent - 1).bit_length()


def _held_bytes(kernel: ct.kernel, itemsize: int) -> int:
    """For each element of a row. Inputs can wait in their own dtype, and what is computed from them in a wide one."""
    wide = max(itemsize, 4)
    held = {kernels.softmax: wide, kernels.softmax_backward: 2 * itemsize, kernels.norm_backward: 2 * wide}
    return held.get(kernel, itemsize)


def _vectors(kernel: ct.kernel) -> int:
    """How many a kernel may load while it stores."""
    return {kernels.rms_norm: 1, kernels.layer_norm: 2}.get(kernel, 0)


def _in_one_tile(kernel: ct.kernel, itemsize: int, length: int, inner: int) -> Tiling:
    """For rows that are short or lie across memory, and in chunks for those that cannot be held."""
    along = _round_up(length)
    across = min(_round_up(inner), max(_SECTOR_BYTES // itemsize, _SMALLEST_TILE // along))
    inputs = 2 if kernel in (kernels.softmax_backward, kernels.norm_backward) else 1
    is_held = along * across * max(itemsize, 4) * inputs**2 <= 2 * _SM_REGISTERS
    if not is_held:
        along = _CHUNK // across
    down = max(1, _SMALLEST_TILE // (along * across))
    if inner == 1 and length * itemsize % _RUN_BYTES:  # each element is moved by itself, and so is padding
        along = min(along, ct.cdiv(length, _LANES) * _LANES)
    return Tiling((down, along, across), int(is_held), int(length % along != 0))


def _in_pieces(kernel: ct.kernel, x: Any, length: int, threads: int, ranks: int) -> tuple[Tiling, Hints]:
    """So many threads of each rank share a row."""
    run = _RUN_BYTES // x.itemsize
    along, groups = run * threads * ranks, ct.cdiv(threads, _GROUP)
    may_skew = kernel is kernels.softmax and is_row_major(x) and x.nbytes < 2**31
    skew = run if may_skew and length % run else 0
    pieces = ct.cdiv(length + max(skew - 1, 0), along)
    held = pieces * run * _held_bytes(kernel, x.itemsize) // 4
    needed = ct.cdiv(held + _SPARE * max(1, x.itemsize // 4), 8) * 8
    blocks = max(1, min(_SM_GROUPS, _SM_REGISTERS // (_GROUP * needed)) // groups)
    lag = 0
    if _vectors(kernel):
        margin = 16 * _vectors(kernel)  # a longer lag holds more of each
        has_room = _SM_REGISTERS // (blocks * groups * _GROUP) >= needed + margin
        lag = 2 if not has_room else 3 if x.itemsize == 2 else 8 // _vectors(kernel)
    # Ranks then meet once. Rounding costs the variance at most about length / _SAMPLE last bits of a float32.
    sampled = _SAMPLE if kernel is kernels.layer_norm and ranks > 1 and x.itemsize == 2 else 0
    tiling = Tiling((max(1, _GROUP // threads), along, 1), pieces, pieces - length // along, skew, lag, sampled=sampled)
    return tiling, Hints(ranks if ranks > 1 else None, groups, blocks)


def _hurried(kernel: ct.kernel, x: Any, rows: int, tiling: Tiling, hints: Hints) -> tuple[Tiling, Hints]:
    """Blocks that have an SM each can spare the registers for their vectors."""
    if not _vectors(kernel) or tiling.pieces > _FEW_PIECES or rows * (hints.ranks or 1) > sm_count(x):
        return tiling, hints
    return dataclasses.replace(tiling, is_hurried=True), hints._replace(blocks=None)


def plan(kernel: ct.kernel, x: Any, shape: tuple[int, int, int]) -> tuple[Tiling, Hints]:
    rows, length, inner = shape
    runs, rest = divmod(length * x.itemsize, _RUN_BYTES)
    registers, most_ranks = length * _held_bytes(kernel, x.itemsize) // 4, largest_cluster(x)
    is_short = length < _SHORTEST_SKEWED if rest else runs <= _LANES
    if inner > 1 or is_short or registers > most_ranks * 2 * _GROUP * _MOST:
        return _in_one_tile(kernel, x.itemsize, length, inner), Hints()

    threads, filling = max(_LANES, _round_up(ct.cdiv(registers, _USUAL))), 2 * _GROUP * sm_count(x)
    # Where rows are too few to fill the GPU, more threads make each one shorter, until meeting takes them longer.
    while rows * threads < filling and runs > threads * (2 if threads <= 2 * _GROUP else 4):
        threads *= 2
    if threads <= 2 * _GROUP:
        return _hurried(kernel, x, rows, *_in_pieces(kernel, x, length, threads, 1))
    # Smaller ranks let an SM hold more of them. Larger ones wait for fewer others before they load their vectors.
    is_cramped = threads > most_ranks * _GROUP and (
        rows * threads < 2 * filling or most_ranks * _GROUP * _MOST < registers
    )
    in_rank = 2 * _GROUP if _vectors(kernel) or is_cramped else _GROUP
    return _hurried(kernel, x, rows, *_in_pieces(kernel, x, length, in_rank, min(most_ranks, threads // in_rank)))
