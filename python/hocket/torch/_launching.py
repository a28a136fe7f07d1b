"""A launch in a graph of `torch.compile`. It goes through three stages.

1. The compiler traces `launch_in_graph`, which spells the arguments in what a graph can hold. Any other object goes by
   a name.
2. It runs `_launch_spelled` on fake tensors. That traces the kernel, to learn which of them it writes, and calls the op
   `launch` with those as mutable. So functionalization sees the writes, as it does those of a Triton kernel.
3. The op makes an ordinary launch, which specializes, compiles and tunes as always. So it needs no guards on sizes.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from hocket import _frontend
from hocket._errors import TileError, TileTypeError
from hocket._frontend.signature import (
    Argument,
    ArrayArgument,
    ConstantArgument,
    DataclassArgument,
    TupleArgument,
)
from hocket._runtime.arguments import field_names, is_array
from hocket._runtime.hints import Schedule
from hocket._runtime.kernel import dispatcher_of, kernel, launch
from hocket._runtime.stand_ins import StandIns, assembled, mapped, parts_of
from hocket.torch._aliases import Piece, moved_together, stay_together
from hocket.torch._library import constant, define_mutating
from hocket.torch._ops import dynamo
from hocket.tune._autotune import TunedKernel

_UNKNOWN_SIZE = 64  # stands for one that depends on a tensor's values
_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_Operands = Sequence[Iterator[Any]]  # of the op, for each kind of slot

_objects: dict[str, Any] = {}
_names: dict[int, str] = {}
_sites: dict[str, _Site] = {}


# ---- What the compiler traces


@constant
def _name() -> str | None:
    """For the `value` of its caller, unless that is an array, or is not known until the graph runs."""
    value = dynamo.identified("value")
    if value is None or (is_array(value) and not isinstance(value, type)):
        return None
    name = _names.setdefault(id(value), f"object_{len(_names)}")
    _objects[name] = value
    return name


@constant
def _fields_of(name: str) -> tuple[str, ...]:
    return field_names(_objects[name]) or ()


def _name_of(value: object, nameless: list[object]) -> str | None:
    name: str | None = _name()
    if name is None:
        nameless.append(value)
    return name


def _spelled(value: Any, nameless: list[object]) -> Any:
    """A tuple, a list or a dataclass becomes its kind followed by its parts."""
    if value is None or (isinstance(value, (torch.Tensor, int, float, str)) and not isinstance(value, enum.Enum)):
        return value
    if isinstance(value, (tuple, list)):
        kind = _name_of(tuple if isinstance(value, torch.Size) else type(value), nameless)
        return kind, *[_spelled(item, nameless) for item in value]
    kind = _name_of(type(value), nameless)
    if kind is not None and (names := _fields_of(kind)):
        return kind, *[_spelled(getattr(value, name), nameless) for name in names]
    return "object", _name_of(value, nameless)


@constant
def _is_current() -> bool:
    """For the `stream` of its caller."""
    return dynamo.is_current_stream("stream")


def launch_in_graph(stream: object, grids: list[Any], target: Any, args: Any, is_dependent: bool) -> None:
    """`grids` has one for each configuration of a tuned kernel, or one for all."""
    nameless: list[object] = []
    spelled = _spelled((target, grids, args), nameless)
    if nameless or not _is_current():
        _outside_graphs(stream, grids, target, args, is_dependent)
    else:
        _launch_spelled(spelled, bool(is_dependent))


def replace_hints_in_graph(target: kernel, hints: dict[str, Any]) -> Any:
    nameless: list[object] = []
    spelled = _spelled((target, list(hints.items())), nameless)  # noqa: F841, since _add_hinted reads it
    return _hinted_outside_graphs(target, hints) if nameless else getattr(_HintedKernels, _add_hinted())


def _hinted(target: kernel, hints: dict[str, Any]) -> kernel:
    """A schedule that traced code has made is made again, since that checks it."""
    checked: dict[str, Any] = {
        name: dataclasses.replace(hint) if isinstance(hint, Schedule) else hint for name, hint in hints.items()
    }
    return target.replace_hints(**checked)


_hinted_outside_graphs = torch.compiler.disable(
    _hinted, reason="a graph takes hints that are numbers or schedules; make a ByTarget before the compiled code"
)


class _HintedKernels:
    """Holds them as attributes. The compiler reads those one at a time, and would read a dict only once."""


@constant
def _add_hinted() -> str:
    """For the `spelled` of its caller."""
    target, hints = _read(dynamo.specialized("spelled"))
    name = f"kernel_{len(vars(_HintedKernels))}"
    setattr(_HintedKernels, name, _hinted(target, dict(hints)))
    return name


# ---- What it runs on fake tensors


def _launch(stream: object, grids: list[Any], target: kernel | TunedKernel, args: Any, is_dependent: bool) -> None:
    if isinstance(target, TunedKernel):
        grid = grids[0] if len(grids) == 1 else lambda config: grids[target._space.number_of(config)]
        target.launch(stream, grid, args, programmatic_dependent_launch=is_dependent)
    else:
        launch(stream, grids[0], target, args, programmatic_dependent_launch=is_dependent)


_outside_graphs = torch.compiler.disable(
    _launch, reason="a graph takes launches on the current stream, as None, with no arrays but tensors"
)


def _read(spelled: Any) -> Any:
    if not isinstance(spelled, tuple):
        return spelled
    kind, *parts = spelled
    return _objects[parts[0]] if kind == "object" else assembled(_objects[kind], [_read(part) for part in parts])


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(leaves.append, value)
    return leaves


def _example(number: Any) -> Any:
    """Of a symbolic number, without a guard on it."""
    if (plain := _PLAIN.get(type(number))) is None:
        return number
    return plain(_UNKNOWN_SIZE if number.node.hint is None else number.node.hint)


def _fixed(number: Any) -> Any:
    """A symbolic number as a plain one. The graph then serves that value alone."""
    try:
        return plain(number) if (plain := _PLAIN.get(type(number))) else number
    except GuardOnDataDependentSymNode:
        raise TileTypeError(
            "a bool, a constant or a static extent depends on a tensor's values, which the graph does not know",
            "pass it as an ordinary integer or in a tensor, or launch outside the compiled code",
        ) from None


def _fix_constants(described: Argument, value: Any) -> None:
    """What the kernel writes may depend on them."""
    match described:
        case ConstantArgument():
            mapped(_fixed, value)
        case ArrayArgument(extents=extents):
            mapped(_fixed, [size for size, known in zip(value.shape, extents, strict=True) if known.constant])
        case TupleArgument(items) | DataclassArgument(_, items):
            for pair in zip(items, parts_of(value) or (), strict=True):
                _fix_constants(*pair)


def _variants(target: Any, args: Any) -> Iterator[tuple[kernel, Sequence[object]]]:
    return target._variants(args) if isinstance(target, TunedKernel) else iter([(target, args)])


def _written(target: kernel | TunedKernel, args: Any) -> set[int]:
    """The places, among the tensors of the arguments, of those that a launch may write."""
    stand_ins = StandIns(_example)

    def example(x: Any) -> object:
        return stand_ins.of(x) if isinstance(x, torch.Tensor) else _example(x)

    written, errors, variants = set(), [], list(_variants(target, args))
    for each, arguments in variants:
        try:
            dispatcher, examples = dispatcher_of(each), mapped(example, arguments)
            described, _ = dispatcher.describe(each, examples)
            _fix_constants(TupleArgument(described), arguments)
            accesses = dispatcher.accesses_of(each, None, examples, _frontend.trace(each._pyfunc, described))
        except TileError as error:  # a search passes over such a configuration
            errors.append(error)
        else:
            written |= {place for place, (_, writes) in enumerate(accesses) if writes}
    if len(errors) == len(variants):
        raise errors[0]
    return written


def _tensors(args: Any) -> list[Any]:
    return [x for x in _leaves(args) if isinstance(x, torch.Tensor)]


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Slot(enum.Enum):
    """Where an argument is found among those of the op."""

    WRITTEN, READ, INTEGER, FLOAT = range(4)


def _launch_spelled(spelled: Any, is_dependent: bool) -> None:
    target, grids, args = _read(spelled)
    if not any(map(is_fake, _tensors(args))) and not torch.compiler.is_compiling():
        return _launch(None, grids, target, args, is_dependent)  # a back end runs the graph as it stands
    tensors, written = _tensors(args), _written(target, args)
    with torch.no_grad():
        pieces = _pieces(tensors, written)
        passed = (pieces.get(place, tensor) for place, tensor in enumerate(tensors))
        args = mapped(lambda x: next(passed) if isinstance(x, torch.Tensor) else x, args)
        _call_op(target, grids, args, is_dependent, {_storage(_tensors(args)[place]) for place in written})
        for place in sorted(written & pieces.keys()):
            tensors[place].copy_(pieces[place].tensor())
    return None


def _pieces(tensors: list[Any], written: set[int]) -> dict[int, Piece]:
    """By place, what the op gets instead of the tensors that it cannot take as they are."""
    pieces: dict[int, Piece] = {}
    for storage in dict.fromkeys(_storage(tensors[place]) for place in sorted(written)):
        sharing = {place: tensor for place, tensor in enumerate(tensors) if _storage(tensor) == storage}
        if not stay_together(views := list(sharing.values())):
            pieces.update(zip(sharing, moved_together(views), strict=True))
    return pieces


def _call_op(target: kernel | TunedKernel, grids: Any, args: Any, is_dependent: bool, written: set[int]) -> None:
    """`written` has storages: if a written tensor is replaced by a copy, so must be the others that show its memory."""
    operands: dict[_Slot, list[Any]] = {slot: [] for slot in _Slot}

    def taken_out(x: Any) -> object:
        if isinstance(x, torch.Tensor):
            slot = _Slot.WRITTEN if _storage(x) in written else _Slot.READ
        elif isinstance(x, torch.SymInt | torch.SymFloat):
            slot = _Slot.INTEGER if isinstance(x, torch.SymInt) else _Slot.FLOAT
        else:
            return _fixed(x)
        operands[slot].append(x)
        return slot

    grids, args = mapped(taken_out, (grids, args))
    name = f"{target!r} {hashlib.blake2b(repr((grids, args)).encode(), digest_size=8).hexdigest()} {len(_sites)}"
    _sites[name] = _Site(target, grids, args, is_dependent)
    _op(name, *operands.values())


torch.compiler.allow_in_graph(torch.fx.node.has_side_effect(_launch_spelled))


# ---- What the graph runs


def _filler(template: Any) -> Callable[[_Operands], Any]:
    """A function that puts operands in the slots. The template is walked once, and not at each launch."""
    if type(template) is _Slot:
        place = template.value
        return lambda operands: next(operands[place])
    if not any(type(x) is _Slot for x in _leaves(template)):
        return lambda _: template
    cls, fillers = type(template), [_filler(part) for part in parts_of(template) or ()]
    if cls is Piece:
        return lambda operands: Piece(*[fill(operands) for fill in fillers]).tensor()
    return lambda operands: assembled(cls, [fill(operands) for fill in fillers])


class _Site:
    """A launch in a graph. Its grids and its arguments have a slot for each part that varies."""

    def __init__(self, target: kernel | TunedKernel, grids: Any, args: Any, is_dependent: bool) -> None:
        self._target, self._is_dependent = target, is_dependent
        self._grids, self._args = _filler(grids), _filler(args)
        self._tensor_slots = [x for x in _leaves(args) if x is _Slot.WRITTEN or x is _Slot.READ]
        self._checked: set[bytes] = set()  # programs

    def run(self, operands: _Operands) -> None:
        grids, args = self._grids(operands), self._args(operands)
        self._check_writes(args)
        _launch(None, grids, self._target, args, self._is_dependent)

    def _check_writes(self, args: Any) -> None:
        """A kernel follows its globals, which the graph has no guards on."""
        each, arguments = next(_variants(self._target, args))
        try:
            program = dispatcher_of(each).program_of(each, None, arguments)
        except TileError:  # which is for the launch to report
            return
        if program in self._checked:
            return
        if any(self._tensor_slots[place] is _Slot.READ for place in _written(self._target, args)):
            raise RuntimeError(
                f"{self._target!r} now writes a tensor that it only read when the graph was compiled, since a global "
                "has changed; pass that as a ct.Constant, or call torch.compiler.reset()"
            )
        self._checked.add(program)


def _run(name: str, *operands: list[Any]) -> None:
    if name not in _sites:
        raise LookupError(
            f"the graph launches {name.rpartition('>')[0]}> of another process; for a program that is saved, wrap the "
            "launch by hocket.torch.custom_op"
        )
    _sites[name].run([iter(each) for each in operands])


_op = define_mutating(
    "launch(str name, Tensor(a!)[] written, Tensor[] read, SymInt[] integers, Scalar[] floats) -> ()", _run
)
