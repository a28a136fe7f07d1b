"""Finds the syntax of functions, and the names that they bind."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from inspect import Parameter, Signature
from types import CodeType, FunctionType
from typing import TypeAlias

from hocket._errors import TileSyntaxError
from hocket._frontend.bytecode import find_twin
from hocket._frontend.magics import bodies_of_magics
from hocket._frontend.mangling import mangle_private_names
from hocket._paths import as_text

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda

_OWN_SCOPE = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_SOURCE_HELP = "kernels and the functions that they call must be in a file or a notebook cell"
_IMPORT_TIME = time.time()

_versions = defaultdict[str, dict[str, None]](dict)  # the texts that each file has been seen to have, in order


class Definition:
    """What can be said of a function from its syntax.

    Attributes:
        local_names: Those that it binds.
        used_names: Those that it, or a function inside it, mentions.
        captured_names: Those of its own that a function inside it mentions.
    """

    def __init__(self, node: FunctionNode, file: str) -> None:
        self.node = node
        self.file = file
        self.name = node.name if isinstance(node, ast.FunctionDef) else "<lambda>"
        if isinstance(node, ast.FunctionDef):
            self.body = node.body
        else:
            self.body = [ast.copy_location(ast.Return(node.body), node.body)]
        self.signature = _signature(node.args)
        self.local_names = frozenset([*self.signature.parameters, *bound_names(self.body)])
        self.used_names = used_names(self.body)
        own = list(_own_nodes(self.body))
        self.captured_names = self.local_names.intersection(used_names(n for n in own if isinstance(n, FunctionNode)))
        self.is_generator = any(isinstance(child, ast.Yield) for child in own)


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node, in source order, but none inside another scope."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _OWN_SCOPE):
            pending += list(ast.iter_child_nodes(node))[::-1]


def bound_names(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    names = {}
    for node in _own_nodes(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names[node.id] = True
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = True
    return tuple(names)


def used_names(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    return tuple({child.id: True for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name)})


def default_nodes(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [
        *zip(positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return {argument.arg: default for argument, default in pairs if default is not None}


def _signature(arguments: ast.arguments) -> Signature:
    """The defaults in it are their syntax: the values belong to each closure."""
    defaults = default_nodes(arguments)
    groups = (
        (arguments.posonlyargs, Parameter.POSITIONAL_ONLY),
        (arguments.args, Parameter.POSITIONAL_OR_KEYWORD),
        ([arguments.vararg] if arguments.vararg else [], Parameter.VAR_POSITIONAL),
        (arguments.kwonlyargs, Parameter.KEYWORD_ONLY),
        ([arguments.kwarg] if arguments.kwarg else [], Parameter.VAR_KEYWORD),
    )
    return Signature(
        [
            Parameter(item.arg, kind, default=defaults.get(item.arg, Parameter.empty))
            for group, kind in groups
            for item in group
        ]
    )


@functools.lru_cache(maxsize=4096)
def nested_definition(node: FunctionNode, file: str) -> Definition:
    return Definition(node, file)


def remember_source(function: FunctionType) -> None:
    """Keeps the text that the function's file has now, in case the file is edited or removed before it is needed."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    _remember(file, linecache.getlines(file, function.__globals__))


def _remember(file: str, lines: list[str]) -> None:
    if lines:
        _versions[file]["".join(lines)] = None


def definition_of(function: FunctionType) -> Definition:
    code, loader = function.__code__, function.__globals__.get("__loader__")
    linecache.lazycache(code.co_filename, function.__globals__)
    return _definition_of_code(code, code.co_filename, loader is not None and type(loader) is not SourceFileLoader)


@functools.lru_cache(maxsize=4096)
def _definition_of_code(code: CodeType, file: str, may_be_rewritten: bool) -> Definition:
    """Only a text that compiles to this code is its source.

    But an import hook, such as pytest's, may have changed the code. Then a file is taken on trust if it has not been
    touched since before Hocket was imported.
    """
    name, status = as_text(file), None
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(file)
    for source in _texts_of(file, is_on_disk=status is not None):
        if (twin := find_twin(code, source)) and (node := _node_of(twin, source)):
            return nested_definition(node, name)
    if not _versions[file]:
        raise TileSyntaxError(f"cannot read the source of {code.co_name}, which is in {name}", _SOURCE_HELP)
    is_trusted = may_be_rewritten and status is not None and status.st_ctime < _IMPORT_TIME
    if is_trusted and (node := _node_of(code, "".join(linecache.getlines(file)))):
        return nested_definition(node, name)
    raise TileSyntaxError(
        f"{code.co_name} has changed in {name} since Python imported it", "import it again, or restore the file"
    )


def _texts_of(file: str, is_on_disk: bool) -> Iterator[str]:
    """The likeliest first. Only linecache has a notebook's cell, but it misses an edit that keeps size and time."""
    _remember(file, linecache.getlines(file))
    yield from reversed(list(_versions[file]))
    if is_on_disk:
        _remember(file, lines := linecache.updatecache(file))
        yield "".join(lines)
    else:
        yield from bodies_of_magics()


def _node_of(code: CodeType, source: str) -> FunctionNode | None:
    nodes = _functions(source).get((code.co_name, code.co_firstlineno), [])
    return next((node for node in reversed(nodes) if _holds(node, code)), None)


@functools.lru_cache(maxsize=64)
def _functions(source: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """The functions of a file, by name and first line. One comes after those that enclose it."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    functions = defaultdict[tuple[str, int], list[FunctionNode]](list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            functions[node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])].append(
                node
            )
    mangle_private_names(tree)  # after the functions are filed, since their code has the names as written
    return functions


def _holds(node: FunctionNode, code: CodeType) -> bool:
    """Tells apart the lambdas of one line: the instructions of each lie within its body."""
    if not isinstance(node, ast.Lambda):
        return True
    body = node.body
    first, last = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((line, column), (end_line, end)) for line, end_line, column, end in code.co_positions() if end]
    return all(first <= start and stop <= last for start, stop in spans)
