"""Tiles for a layer's products. Each takes the width that the planner of plain products expects to be fastest."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import hocket as ct
from hocket.ops._arrays import LINE, is_on_gpu, sm_count
from hocket.ops._products import planning
from hocket.ops._products.places import Tiles
from hocket.ops._products.planning import Side, Work

_WIDEST = 256  # columns of sums


def rows_of_tiles(itemsize: int, pairs: int, experts: int) -> int:
    return 32 if itemsize == 8 else 64 if itemsize == 4 or pairs <= 32 * experts else 128


def _work(like: Any, batches: int, rows: int, columns: int, depth: int, rights: int = 1) -> Work:
    size, gpu = like.itemsize, like.get_device() if is_on_gpu(like) else None
    sides = Side(rows, size), Side(columns, size)
    return Work(*sides, depth, size, size, batches, rights, is_grouped=True, gpu=gpu)


@functools.lru_cache(maxsize=1024)
def _best(work: Work, rows: int, sms: int, spread: int = 0) -> Tiles:
    """Steps and widths are whole lines."""
    line = LINE // work.itemsize
    is_roomy = work.itemsize == 2 and ct.tune.limits(work.gpu).is_asynchronous
    widths = range(max((_WIDEST if is_roomy else rows) // work.rights, line), 0, -line)
    plans = (planning.Plan(Tiles(rows, width, line)) for width in widths)
    tiles = min(plans, key=lambda plan: planning.seconds(work, plan, sms)).tiles
    return dataclasses.replace(tiles, parts=max(spread * tiles.columns // line, 1))


def for_rows(weights: tuple[Any, ...], pairs: int, rows: int, spread: int) -> Tiles:
    """With tiles of so many rows. Each of the weights is (expert, half, column, depth).

    Args:
        spread: How many columns of an array the ending loads for each of its own. Each part of them is as wide as a
            step is deep, and so comes through the ring of the left operand.
    """
    experts, halves, columns, depth = weights[0].shape
    busy = max(min(experts, pairs), 1)
    work = _work(weights[0], busy, ct.cdiv(pairs, busy * rows) * rows, columns, depth, halves * len(weights))
    return _best(work, rows, sm_count(weights[0]), spread)


def for_weights(out: Any, pairs: int, is_left_gathered: bool) -> tuple[Tiles, bool]:
    """A gathered operand costs the producer most, so its side is the shorter.

    Also says whether blocks should run in pairs, which share the loads of the other operand.
    """
    experts, gathered, other = out.shape if is_left_gathered else out.swapaxes(1, 2).shape
    work = _work(out, experts, gathered, other, ct.cdiv(pairs, experts))
    tiles = _best(work, 2 * LINE // out.itemsize, sm_count(out))
    is_even = ct.cdiv(gathered, tiles.rows) % 2 == 0
    is_paired = is_even and out.itemsize == 2 and other > tiles.columns and ct.tune.limits(work.gpu).has_clusters
    return tiles if is_left_gathered else Tiles(tiles.columns, tiles.rows, tiles.depth), is_paired
