"""A kernel's IR as Python objects, in which each value knows its op and each op its place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hocket import _core
from hocket._dtypes import DType, dtype_from_core
from hocket._language.values import Number


@dataclass(eq=False)
class Value:
    """`op` is None for an argument of `region`. `number` is not None for a constant."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    is_pointer: bool
    number: Number | None
    region: Region
    op: Op | None

    def made_by(self, *names: str) -> Op | None:
        return self.op if self.op is not None and self.op.name in names else None


@dataclass(eq=False)
class Op:
    """Ops are numbered in the order of the text. Those inside this one have positions up to `end`."""

    name: str
    operands: list[Value]
    attributes: dict[str, Any]
    region: Region
    position: int
    end: int = 0
    results: list[Value] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def repeats(self) -> bool:
        return self.name in ("for", "while", "blocks")


@dataclass(eq=False)
class Region:
    owner: Op | None
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # the last is the yield

    def outward(self) -> Iterator[Region]:
        """This region, and each one around it."""
        region: Region | None = self
        while region is not None:
            yield region
            region = region.owner.region if region.owner else None

    def all_ops(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for inner in op.regions:
                yield from inner.all_ops()


def mirror(body: _core.Region) -> Region:
    values: dict[_core.Value, Value] = {}
    positions = itertools.count()

    def define(value: _core.Value, region: Region, op: Op | None) -> Value:
        dtype = dtype_from_core(value.dtype)
        values[value] = Value(value.name, dtype, tuple(value.shape), value.is_pointer, value.number, region, op)
        return values[value]

    def copy(source: _core.Region, owner: Op | None) -> Region:
        region = Region(owner)
        region.arguments = [define(argument, region, None) for argument in source.arguments]
        for each in source.ops:
            op = Op(each.name, [values[operand] for operand in each.operands], each.attributes, region, next(positions))
            op.regions = [copy(inner, op) for inner in each.regions]
            op.results = [define(result, region, op) for result in each.results]
            op.end = op.regions[-1].ops[-1].position if op.regions else op.position
            region.ops.append(op)
        return region

    return copy(body, None)
