"""Puts a step's new keys and values into the cache."""

from __future__ import annotations

from typing import Annotated, Any

import hocket as ct

_ELEMENTS = 1024  # of a block, for the keys and again for the values

_ByToken = Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0,))]


@ct.kernel
def _append(
    new: tuple[_ByToken, _ByToken],
    caches: tuple[_ByToken, _ByToken],
    scales: Any,
    slots: _ByToken,
    HEADS: ct.Constant[int],
    SIZE: ct.Constant[int],
) -> None:
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    token, band = ct.bid(0), ct.bid(1)
    slot, page_size = ct.load(slots, token, ()), caches[0].shape[2]
    if 0 <= slot < caches[0].shape[0].astype(ct.int64) * page_size:
        page, row = (slot // page_size).astype(ct.int32), (slot % page_size).astype(ct.int32)
        for i in ct.static_iter(range(2)):
            x = ct.load(new[i], (token, band, 0), (1, HEADS, SIZE)).reshape((1, HEADS, 1, SIZE))
            if scales is not None:
                x = x.astype(ct.float32) / ct.load(scales[i], band, HEADS).reshape((1, HEADS, 1, 1))
            ct.store(caches[i], (page, band, row, 0), x.astype(caches[i].dtype))


def append(new: tuple[Any, Any], caches: tuple[Any, Any], scales: tuple[Any, Any] | None, slots: Any) -> None:
    """The arrays are keys and values.

    Args:
        new: (token, head, size). Tokens past the end of `slots` are padding, and so are those whose slot is negative.
        caches: (page, head, position, size).
        scales: Which the new rows are divided by. Each has one element, or one for each head.
    """
    heads, size = new[0].shape[1], ct.cdiv(max(x.shape[2] for x in new), 64) * 64
    band = min(heads & -heads, max(_ELEMENTS // size, 1))
    each = scales and tuple(x.expand(heads) for x in scales)
    grid = min(len(slots), len(new[0])), ct.cdiv(heads, band)
    ct.launch(None, grid, _append, (new, caches, each, slots, band, size), programmatic_dependent_launch=True)
