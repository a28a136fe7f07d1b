"""The lines of a kernel's body.

Where the IR hands values to a loop or out of a region, Python assigns variables. Most such assignments vanish, since a
value is named after the variable that it is bound for.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable, Iterator, Sequence

from hocket._explicit import arithmetic
from hocket._explicit.accesses import Arrays
from hocket._explicit.graph import Op, Region, Value
from hocket._explicit.names import wished_names
from hocket._explicit.parameters import Parameters
from hocket._explicit.spelling import spell
from hocket._explicit.syntax import RESERVED, Mention, call, code, mentions, wrapped
from hocket._explicit.variables import Variables, inlined_values, takes_time

_INDENT = "    "


class Writer:
    """Attributes:
    lines: The body.
    functions: The definitions of the combining functions that it calls.
    """

    def __init__(self, body: Region, parameters: Parameters, taken: Iterable[str]) -> None:
        self.lines: list[str] = []
        self.functions: list[str] = []
        self._parameters = parameters
        self._arrays = Arrays(parameters, body)
        self._variables = Variables([*RESERVED, *parameters.names, *taken])
        self._wishes = wished_names(body)
        self._combiners: dict[Op, str] = {}
        self._expressions = self._spell(body)
        self._inlined = inlined_values(self._expressions)
        for op, trees in self._expressions.items():
            if not (op.results and op.result in self._inlined):
                for value in self._reads(trees):
                    self._variables.add_reader(value, op)
        self._block(body.ops, _INDENT)

    # ---- Expressions

    def _spell(self, body: Region) -> dict[Op, list[ast.expr]]:
        """What each op evaluates. An idiom may see through an op, which is left out if nothing else mentions it."""
        spelled: dict[Op, list[ast.expr]] = {}
        mentioned: set[Value] = set()
        for op in reversed(list(body.all_ops())):
            is_pure_read = op.name == "load" and "order" not in op.attributes
            if (takes_time(op) and not is_pure_read) or op.regions or not mentioned.isdisjoint(op.results):
                spelled[op] = self._evaluated_by(op)
                mentioned.update(value for tree in spelled[op] for value in mentions(tree))
        return dict(reversed(spelled.items()))

    def _evaluated_by(self, op: Op) -> list[ast.expr]:
        if op.name in ("yield", "while", "if"):
            return [arithmetic.carried(value) for value in op.operands]
        if op.name in ("reduce", "scan"):
            return [arithmetic.builtin_reduction(op) or arithmetic.custom_reduction(op, self._name_combiner(op))]
        initial = op.operands[3:] if op.name == "for" else []
        return [spell(op, self._arrays), *map(arithmetic.carried, initial)]

    def _name_combiner(self, op: Op) -> str:
        name = self._combiners[op] = self._variables.choose("combine", op, op.position, ())
        self._variables.reserved.add(name)
        return name

    def _inlined_expression(self, value: Value) -> ast.expr | None:
        return self._expressions[value.op][0] if value.op is not None and value in self._inlined else None

    def _reads(self, trees: Iterable[ast.expr]) -> Iterator[Value]:
        for value in (value for tree in trees for value in mentions(tree)):
            inner = self._inlined_expression(value)
            yield from [value] if inner is None else self._reads([inner])

    def _resolved(self, tree: ast.AST) -> ast.expr:
        """A copy with variables and expressions in the place of mentions."""
        if isinstance(tree, Mention):
            if inner := self._inlined_expression(tree.value):
                return self._resolved(inner)
            return code(self._parameters.spellings.get(tree.value) or self._variables.name_of(tree.value))
        resolved = copy.copy(tree)
        for name, part in ast.iter_fields(tree):
            if isinstance(part, list):
                setattr(resolved, name, [self._resolved(each) for each in part])
            elif isinstance(part, ast.AST):
                setattr(resolved, name, self._resolved(part))
        return resolved  # type: ignore[return-value]

    # ---- Statements

    def _block(self, ops: Sequence[Op], indent: str, targets: Sequence[str] = ()) -> None:
        """If the ops end in a yield, that assigns `targets`."""
        start = len(self.lines)
        pending = [op for op in reversed(ops) if op in self._expressions]
        while pending:
            op = pending.pop()
            if op.name == "yield":
                self._assign(targets, self._expressions[op], indent)
            elif op.name == "take_turn" and (turn := _rest_of_turn(pending)) is not None:
                self.lines.append(f"{indent}with ct.turn():")
                self._block(turn, indent + _INDENT)
                del pending[-len(turn) - 1 :]
            else:
                getattr(self, f"_{op.name}_statement", self._simple_statement)(op, indent)
        if len(self.lines) == start:
            self.lines.append(indent + "pass")

    def _region(self, region: Region, indent: str, targets: Sequence[str] = ()) -> None:
        """Afterwards each variable holds what it did before. One that the region has assigned held nothing live."""
        before = dict(self._variables.holders)
        self._block(region.ops, indent + _INDENT, targets)
        self._variables.holders = before

    def _assign(self, targets: Sequence[str], trees: Sequence[ast.expr], indent: str) -> None:
        """All at once, though on separate lines if none reads another's variable."""
        pairs = [(name, self._resolved(tree)) for name, tree in zip(targets, trees, strict=True)]
        pairs = [(name, tree) for name, tree in pairs if ast.unparse(tree) != name]
        assigned: set[str] = set()
        for name, tree in pairs:
            if any(isinstance(each, ast.Name) and each.id in assigned for each in ast.walk(tree)):
                names, values = zip(*pairs, strict=True)
                self.lines.append(f"{indent}{', '.join(names)} = {', '.join(map(ast.unparse, values))}")
                return
            assigned.add(name)
        for name, tree in pairs:
            self.lines += wrapped(f"{name} = ", tree, indent)

    def _targets(self, values: Sequence[Value], op: Op, after: int, others: Sequence[str] = ()) -> list[str]:
        names: list[str] = []
        for value in values:
            is_read = self._variables.is_read(value)
            names.append(self._variables.choose(self._wishes[value], op, after, [*others, *names]) if is_read else "_")
        return names

    def _bind(self, names: Sequence[str], values: Sequence[Value]) -> str:
        return ", ".join(map(self._variables.bind, names, values))

    def _simple_statement(self, op: Op, indent: str) -> None:
        if op in self._combiners:
            self._define_combiner(op)
        if op.results and op.result in self._inlined:
            return
        expression = self._resolved(self._expressions[op][0])
        names = self._targets(op.results, op, op.end)
        self.lines += wrapped(f"{self._bind(names, op.results)} = " if set(names) - {"_"} else "", expression, indent)
        if op.name == "channel":
            self._variables.reserved.update(names)

    def _define_combiner(self, op: Op) -> None:
        region, count = op.regions[0], len(op.operands)
        outside, self.lines, holders = self.lines, [], dict(self._variables.holders)
        names: list[str] = []
        for side in ("left", "right"):
            for _ in range(count):
                names.append(self._variables.choose(side, op, op.position, names))
        header = f"def {self._combiners[op]}({self._bind(names, region.arguments)}):"
        for inner in region.ops[:-1]:
            if inner in self._expressions:
                self._simple_statement(inner, _INDENT)
        results = ", ".join(ast.unparse(self._resolved(tree)) for tree in self._expressions[region.ops[-1]])
        self.functions.append("\n".join([header, *self.lines, f"{_INDENT}return {results}"]))
        self.lines, self._variables.holders = outside, holders

    def _header(self, opening: str, tree: ast.expr, indent: str) -> None:
        self.lines += wrapped(opening, self._resolved(tree), indent)
        self.lines[-1] += ":"

    def _role_statement(self, op: Op, indent: str) -> None:
        self.lines += [""] if self.lines else []
        self._header("with ", self._expressions[op][0], indent)
        self._region(op.regions[0], indent)

    def _blocks_statement(self, op: Op, indent: str) -> None:
        *place, number = op.regions[0].arguments
        names = self._targets([*place, number], op, op.position)
        target, blocks = self._bind(names[:-1], place), self._expressions[op][0]
        if self._variables.is_read(number):
            target, blocks = f"{self._bind(names[-1:], [number])}, ({target})", call("enumerate", blocks)
        self._header(f"for {target} in ", blocks, indent)
        self._region(op.regions[0], indent)

    def _if_statement(self, op: Op, indent: str) -> None:
        names = self._targets(op.results, op, op.end)
        self._header("if ", self._expressions[op][0], indent)
        self._region(op.regions[0], indent, names)
        self.lines.append(indent + "else:")
        self._region(op.regions[1], indent, names)
        if self.lines[-2:] == [indent + "else:", indent + _INDENT + "pass"]:
            del self.lines[-2:]
        self._bind(names, op.results)

    def _carry(self, op: Op, arguments: Sequence[Value]) -> list[str]:
        """The variables of a loop. Each may be the one that has its initial value."""
        names: list[str] = []
        for argument, tree in zip(arguments, self._expressions[op][1:], strict=True):
            initial = tree.value if isinstance(tree, Mention) else None
            names.append(self._variables.choose(self._wishes[argument], op, op.position - 1, names, initial))
        return names

    def _for_statement(self, op: Op, indent: str) -> None:
        counter, *arguments = op.regions[0].arguments
        names = self._carry(op, arguments)
        bounds, *initial = self._expressions[op]
        self._assign(names, initial, indent)
        bounds = self._resolved(bounds)
        self._bind(names, arguments)
        self._header(
            f"for {self._bind(self._targets([counter], op, op.position, names), [counter])} in ", bounds, indent
        )
        self._region(op.regions[0], indent, names)
        self._bind(names, op.results)

    def _while_statement(self, op: Op, indent: str) -> None:
        names = self._carry(op, op.regions[0].arguments)
        more = self._variables.choose("more", op, op.position - 1, names)
        self._assign([more, *names], self._expressions[op], indent)
        self._bind(names, op.regions[0].arguments)
        self._header("while ", code(more), indent)
        self._region(op.regions[0], indent, [more, *names])
        self._bind(names, op.results)


def _rest_of_turn(pending: Sequence[Op]) -> list[Op] | None:
    """The ops up to the pass_turn that ends a turn, if that is in the same region. `pending` is last first."""
    inside: list[Op] = []
    for op in reversed(pending):
        if op.name == "pass_turn":
            return inside
        if any(each.name.endswith("_turn") for region in op.regions for each in region.all_ops()):
            break
        inside.append(op)
    return None
