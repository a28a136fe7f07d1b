"""Expressions, as Python's own syntax trees with one more kind of leaf: the mention of a value of the IR.

Python then takes care of parentheses and of quoting the user's text.
"""

from __future__ import annotations

import ast
import keyword
import math
from collections.abc import Iterator

import numpy as np

from hocket._dtypes import DType, bool_, float32, float64, int32
from hocket._explicit.graph import Value
from hocket._language.values import Number

LINE_LENGTH = 120

# What the printed module itself needs.
RESERVED = frozenset({"ct", "range", "enumerate", "len", "Annotated", "_"})


class Mention(ast.expr):
    """Stands for a value's variable, or for its whole expression if it has none."""

    _fields = ()
    value: Value


def mentions(tree: ast.AST) -> Iterator[Value]:
    return (each.value for each in ast.walk(tree) if isinstance(each, Mention))


def identifier(text: str, otherwise: str) -> str:
    if not text.isidentifier():
        return otherwise
    return text + "_" if keyword.iskeyword(text) or text in RESERVED else text


def code(text: str) -> ast.expr:
    """An expression from our own text, never from the user's."""
    return ast.parse(text, mode="eval").body


def node(x: object) -> ast.expr:
    match x:
        case ast.expr():
            return x
        case Value(number=None):
            if ready := x.made_by("ready"):  # a tile stands for its future
                return node(ready.operands[0])
            mention = Mention()
            mention.value = x
            return mention
        case Value(number=number) if number is not None:
            return typed_constant(number, x.dtype)
        case DType():
            return code(f"ct.{x.name}")
        case tuple() | list():
            return ast.Tuple([node(item) for item in x], ast.Load())
        case int() | float() if math.copysign(1, x) < 0:
            return ast.UnaryOp(ast.USub(), ast.Constant(-x))
    assert isinstance(x, int | float | str | None)
    return ast.Constant(x)


def number_in(number: Number, dtype: DType) -> Number | str:
    """The shortest spelling that converts to the same element. One that is not finite is a string."""
    if not isinstance(number, float):
        return number
    if not math.isfinite(number):
        return "-" * (math.copysign(1, number) < 0) + str(abs(number))
    return number if dtype == float64 else float(str(np.float32(number)))


def typed_constant(number: Number, dtype: DType) -> ast.expr:
    short = number_in(number, dtype)
    is_default = dtype in (int32, float32, bool_) and not isinstance(short, str)
    return node(short) if is_default else call(node(dtype), short)


def loosely(value: Value) -> ast.expr:
    """For a place where a constant gets its dtype from elsewhere."""
    short = None if value.number is None else number_in(value.number, value.dtype)
    return node(value if isinstance(short, str | None) else short)


def call(function: str | ast.expr, *args: object, **keywords: object) -> ast.Call:
    """Keywords that are None are left out."""
    return ast.Call(
        code(function) if isinstance(function, str) else function,
        [node(arg) for arg in args],
        [ast.keyword(name, node(value)) for name, value in keywords.items() if value is not None],
    )


def member(owner: object, name: str) -> ast.expr:
    return ast.Attribute(node(owner), name, ast.Load())


def item(owner: object, index: object) -> ast.expr:
    return ast.Subscript(node(owner), node(index), ast.Load())


def binary(x: object, operator: ast.operator, y: object) -> ast.expr:
    return ast.BinOp(node(x), operator, node(y))


def enumerator(enumeration: str, name: str | None) -> ast.expr | None:
    return None if name is None else code(f"ct.{enumeration}.{name.upper()}")


def flag(attributes: dict[str, object], name: str, value: bool = True) -> bool | None:
    """The keyword for an attribute that is a flag."""
    return value if name in attributes else None


def wrapped(prefix: str, expression: ast.expr, indent: str) -> list[str]:
    """`prefix` and the expression. A call that is too long for a line gets one for its arguments, or one for each."""
    line = indent + prefix + ast.unparse(expression)
    if len(line) <= LINE_LENGTH or not isinstance(expression, ast.Call):
        return [line]
    arguments = [ast.unparse(each) for each in (*expression.args, *expression.keywords)]
    opening = ast.unparse(ast.Call(expression.func, [], []))[:-1]
    return bracketed(prefix + opening, arguments, ")", indent)


def bracketed(opening: str, items: list[str], closing: str, indent: str) -> list[str]:
    if len(whole := indent + opening + ", ".join(items) + closing) <= LINE_LENGTH:
        return [whole]
    together = f"{indent}    {', '.join(items)}"
    inner = [together] if len(together) <= LINE_LENGTH else [f"{indent}    {each}," for each in items]
    return [indent + opening, *inner, indent + closing]
