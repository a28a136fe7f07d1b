"""The expression of each op that is not control flow."""

from __future__ import annotations

import ast
from collections.abc import Callable

from hocket._explicit import arithmetic
from hocket._explicit.accesses import Access, Arrays
from hocket._explicit.graph import Op
from hocket._explicit.syntax import call, member
from hocket._language.roles import WARPS_PER_GROUP


def _method(op: Op) -> ast.expr:
    return call(member(op.operands[0], op.name), *op.operands[1:])


def _function(op: Op) -> ast.expr:
    """The attributes are its keywords."""
    return call(f"ct.{op.name}", *op.operands, **op.attributes)


def _blocks(op: Op) -> ast.expr:
    """Only the compiler may leave out a ragged grid's idle blocks, which do nothing if they run."""
    order = {name: value for name, value in op.attributes.items() if name != "layer_axis"}
    return call("ct.blocks", order=call("ct.BlockOrder", **order) if order else None)


def _role(op: Op) -> ast.expr:
    keywords = dict(op.attributes)
    name, warps = keywords.pop("name"), keywords.pop("warps")
    size = {"warps": warps} if warps % WARPS_PER_GROUP else {"warp_groups": warps // WARPS_PER_GROUP}
    return call("ct.role", name, **size, **keywords)


def _range(op: Op) -> ast.expr:
    start, stop, step = op.operands[:3]
    bounds = (start, stop, step) if step.number != 1 else (start, stop) if start.number != 0 else (stop,)
    return call("ct.range" if op.attributes else "range", *bounds, **op.attributes)


_SPELLINGS: dict[str, Callable[[Op], ast.expr]] = {
    **arithmetic.SPELLINGS,
    **dict.fromkeys(("load", "load_async", "store", "atomic"), lambda op: Access(op).spelling()),
    **dict.fromkeys(("put", "get", "skip", "consumed", "wait"), _method),
    **dict.fromkeys(("channel", "copy", "take_turn", "pass_turn"), _function),
    **dict.fromkeys(("bid", "num_blocks"), lambda op: call(f"ct.{op.name}", op.attributes["axis"])),
    "role": _role,
    "blocks": _blocks,
    "for": _range,
    "print": lambda op: call("ct.printf", op.attributes["format"], *op.operands),
    "assert": lambda op: call("ct.assert_", op.operands[0], op.attributes["message"]),
    "await_previous_grid": lambda op: call("ct.grid_dependency_control_wait"),
    "launch_next_grid": lambda op: call("ct.grid_dependency_control_launch_dependents"),
}


def spell(op: Op, arrays: Arrays) -> ast.expr:
    if op.name == "view":
        return arrays.view(op)
    if op.name == "to_pointer":
        return arrays.item(op)
    if op.results and (word := arrays.word_of(op.result)):
        return arrays.part_of_item(op, word)
    return _SPELLINGS.get(op.name, arithmetic.elementwise)(op)
