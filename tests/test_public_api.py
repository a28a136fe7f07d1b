"""What Hocket promises (docs/compatibility.md) is what public_api.txt lists, and C++ and the manual agree with it.

A line of that file may gain a parameter with a default, and must otherwise stay. After adding to the API, record it:

    python -m tests.test_public_api
"""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import hocket as ct
from hocket._errors import Location
from hocket._runtime import compiler, emulator, hints

ROOT = Path(__file__).parents[1]
RECORD = Path(__file__).with_name("public_api.txt")
MODULES = ["hocket", *(f"hocket.{name}" for name in ("compilation", "gpu", "ops", "torch", "triton", "tune", "vllm"))]

# Users are given these. Their members are promised, but not their names.
RESULTS = {
    "compile(...)": compiler.CompiledKernel,
    "compile(...).report": compiler.Report,
    "compile(...).report.roles[i]": compiler.Role,
    "compile(...).report.channels[i]": compiler.Channel,
    "emulate(...)": emulator.Statistics,
    "emulate(...).total": emulator.Counters,
    "TileError.location": Location,
}
# Only Hocket makes these, so their constructors are not promised.
MADE_BY_HOCKET = {
    *RESULTS.values(),
    *(ct.Array, ct.Channel, ct.DType, ct.Future, ct.RawArrayMemory, ct.Tile, ct.TiledView),
    *(ct.compilation.CallingConvention, ct.compilation.ExportedKernel),
    *(ct.tune.Measurement, ct.tune.TunedKernel, ct.tune.TuningResult),
}


class Shown(str):
    __repr__ = str.__str__


def parameters(function, bound=False):
    """Names, kinds and defaults."""
    bare = [
        each.replace(
            annotation=each.empty, default=Shown(each.default) if isinstance(each.default, enum.Enum) else each.default
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare[bound:]))


def is_ours(cls):
    return cls.__module__.startswith("hocket")


def members(name, cls):
    """Those that it inherits from a public class are listed there."""
    own = [base for base in cls.__mro__ if base is cls or (is_ours(base) and base.__name__ not in ct.__all__)]
    documented = re.search(r"Attributes:\n(.*)", inspect.cleandoc(cls.__dict__.get("__doc__") or ""), re.S)
    names = {each for base in own for each in [*vars(base), *vars(base).get("__annotations__", ())]}
    names |= set(re.findall(r"^    (\w+):", documented[1], re.M) if documented else ())
    for member in sorted(each for each in names if not each.startswith("_")):
        value = inspect.getattr_static(cls, member, None)
        is_method = inspect.isfunction(value) or isinstance(value, staticmethod)
        yield f"{name}.{member}{parameters(getattr(cls, member), inspect.isfunction(value)) if is_method else ''}"


def lines_of(name, value):
    if typing.get_origin(value) is not None or not (inspect.isclass(value) or inspect.isfunction(value)):
        yield name
    elif inspect.isfunction(value):
        yield name + parameters(value)
    elif issubclass(value, enum.Enum):
        yield f"{name}: {', '.join(value.__members__)}"
    elif issubclass(value, BaseException):
        yield f"{name}: {value.__base__.__name__}"
        yield from members(name, value)
    else:
        yield name if value in MADE_BY_HOCKET else name + parameters(value)
        yield from members(name, value)


@functools.cache
def surface():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += lines_of(f"{module.__name__}.{name}", getattr(module, name))
    lines += (f"hocket.kernel(..., {hint}=)" for hint in hints.Hints.__annotations__)
    for name, cls in RESULTS.items():
        lines += members(f"hocket.{name}", cls)
    return lines


def test_the_api_is_the_recorded_one():
    recorded = RECORD.read_text().splitlines()
    assert [line for line in recorded if line not in surface()] == [], "these were promised"
    assert [line for line in surface() if line not in recorded] == [], "these are new: hide them, or record them"


def test_every_other_module_is_private():
    def public(package):
        for found in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{package.__name__}."):
            if "._" not in found.name:
                yield found.name
                yield from public(importlib.import_module(found.name))

    assert ["hocket", *public(ct)] == MODULES


def cpp_body(kind, name):
    headers = "".join(path.read_text() for path in (ROOT / "include/hocket").iterdir())
    return re.sub(r"//.*", "", re.search(rf"{kind} {name}\b[^;{{]*{{(.*?)(?<!{{)}};", headers, re.S)[1])


@pytest.mark.parametrize("cls", [ct.Schedule, ct.BlockOrder, emulator.Counters], ids=lambda cls: cls.__name__)
def test_cpp_and_the_manual_have_the_same_fields(cls):
    names = [field.name for field in dataclasses.fields(cls)]
    if cls is not ct.Schedule:  # which both languages make from one table
        assert re.findall(r"(\w+)(?:{}| = 0);", cpp_body("struct", cls.__name__)) == names
    page = (ROOT / "docs" / ("emulator.md" if cls is emulator.Counters else "temporal.md")).read_text()
    first_cells = "".join(re.findall(r"^\|[^|]*", page, re.M))
    assert [name for name in names if f"`{name}`" not in first_cells] == []


@pytest.mark.parametrize("cls", [ct.RoundingMode, ct.PaddingMode, ct.MemoryOrder, ct.MemoryScope, ct.Eviction])
def test_cpp_has_the_same_enumerators(cls):
    in_cpp = re.findall(r"\w+", cpp_body("enum class", cls.__name__).upper())
    assert in_cpp == [name.replace("_", "") for name in cls.__members__]


def test_cpp_has_the_dtypes_in_the_compilers_order():
    dtypes = sorted((x for x in vars(ct).values() if isinstance(x, ct.DType)), key=lambda dtype: dtype._core.value)
    assert re.findall(r"\w+", cpp_body("enum class", "DType")) == [dtype.name for dtype in dtypes]


def test_the_manual_lists_every_environment_variable():
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.cpp"))
    listed = re.findall(r"^\| `(HOCKET_\w+)` \|", (ROOT / "docs/runtime.md").read_text(), re.M)
    assert {"HOCKET_BACKEND"} < set(re.findall(r'"(HOCKET_\w+)"[,)]', sources)) <= set(listed)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
