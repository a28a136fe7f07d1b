"""What only the inside of `torch.compile` knows of a function that it is tracing past. Importing this imports it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import specialize_symnode

between_graphs = torch.compiler.disable(
    lambda function, *args: function(*args),
    reason="tile code reads an object, or what the compiled code assigns; pass values in extras or score_args",
)


def _variable(local: str) -> Any:
    return InstructionTranslator.current_tx().output.current_tx.symbolic_locals[local].realize()


def pinned(local: str) -> Any:
    """A local variable of the traced frame, with guards on what it is made of. None if that is not known yet.

    By itself, the compiler tells functions by their code alone, and makes a symbol of a number that has changed.
    """
    output = InstructionTranslator.current_tx().output
    effects, cells = output.side_effects, set()

    def pin(part: Any) -> None:
        if type(part) is variables.UserFunctionVariable and part.source is not None:
            install_guard(part.source.make_guard(GuardBuilder.ID_MATCH))
        if isinstance(part, variables.CellVariable) and part not in cells:
            cells.add(part)
            contents = effects.load_cell(part).realize()
            if isinstance(contents, variables.SymNodeVariable):
                effects.store_cell(part, specialize_symnode(contents))
            variables.VariableTracker.visit(pin, contents)

    variable = _variable(local)
    variables.VariableTracker.visit(pin, variable)
    return variable.as_python_constant() if variable.is_python_constant() else None


def specialized(local: str) -> Any:
    """Nested tuples of constants and symbolic numbers. The graph then serves only the values that those have now."""

    def value_of(variable: Any) -> Any:
        if isinstance(variable, variables.TupleVariable):
            return tuple(value_of(item.realize()) for item in variable.items)
        return specialize_symnode(variable).as_python_constant()

    return value_of(_variable(local))


def has_assigned(words: set[str], objects: Container[int]) -> bool:
    """Whether the traced code has changed a global or attribute of such a name, or a cell or container of such an id.

    The compiler makes those changes only after the graph has run.
    """
    effects = InstructionTranslator.current_tx().output.side_effects
    for identity, variable in effects.id_to_variable.items():
        names = effects.store_attr_mutations.get(variable, {}).keys() - {"cell_contents"}
        if (names & words) if names else (identity in objects and effects.is_modified(variable)):
            return True
    return False


def identified(local: str) -> Any:
    """As `pinned`, but an object of any class will do, if it was there before the traced code. It is told by its id."""
    variable = _variable(local)
    if not isinstance(variable, variables.UserDefinedObjectVariable) or variable.source is None:
        return pinned(local)
    install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return variable.value


def is_current_stream(local: str) -> bool:
    """Whether a local variable is None, a stream of the host, or the graph's own stream or its handle."""
    stream = _variable(local)
    if isinstance(stream, variables.GetAttrVariable) and stream.name == "cuda_stream":
        stream = stream.obj.realize()
    if not isinstance(stream, variables.StreamVariable):
        return stream.is_python_constant() and stream.as_python_constant() is None
    if stream.device.type == "cpu":
        return True
    # A stream from outside may be the current one now and not later, and a guard on its value crashes PyTorch 2.11.
    return stream is InstructionTranslator.current_tx().symbolic_stream_state.cur_stream().realize()
