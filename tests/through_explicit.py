"""Routes kernels through their `.explicit` form, to test that it says what the automatic schedule does."""

import contextlib
import itertools
import linecache
import os
import re
from unittest import mock

import hocket as ct
from hocket import _core
from hocket._explicit import module_source
from hocket._frontend.signature import parameters_of

_numbers = itertools.count()
_trace = ct.kernel._trace

# What makes a schedule, in the text of temporal IR.
_TIMING = re.compile(
    r"^ +(?:%[^=]*= )?((?:channel|role|blocks) \{.*?\}|put|get|consumed|copy|\w+_async|wait|\w+_turn)", re.MULTILINE
)


def kernel_in(source):
    """The one kernel that the source of a module defines."""
    file = f"<explicit {next(_numbers)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    module = {}
    exec(compile(source, file, "exec"), module)
    (kernel,) = (value for value in module.values() if isinstance(value, ct.kernel))
    return kernel


def _constant_or(annotation):
    return annotation.constant or annotation


def _trace_written_out(kernel, arguments, target):
    if kernel._pyfunc.__code__.co_filename.startswith("<explicit"):
        return _trace(kernel, arguments, target)
    options = _core.CompileOptions(_core.HOST, target or os.environ.get("HOCKET_TARGET"))
    scheduled = _core.scheduled(_trace(kernel, arguments, target), options)
    source = module_source(kernel._pyfunc, arguments, scheduled, options.target)
    written_out = kernel_in(source)
    ours, theirs = ([_constant_or(each.annotation) for each in parameters_of(k._pyfunc)] for k in (written_out, kernel))
    try:
        traced = _trace(written_out, arguments, target)
        again = _core.scheduled(traced, options)
    except ct.TileError as error:
        raise ct.TileInternalError(f"the explicit form is refused: {error}\n{source}") from None
    if ours != theirs or _TIMING.findall(str(again)) != _TIMING.findall(str(scheduled)):
        raise ct.TileInternalError(f"the explicit form has other parameters, or another schedule:\n{source}")
    return traced


def _compile_as_written(*args, _compile=ct.compile, **keywords):
    with mock.patch.object(ct.kernel, "_trace", _trace):
        return _compile(*args, **keywords)


@contextlib.contextmanager
def through_explicit():
    """Launches run the explicit form. `ct.compile` still reports on the kernel itself."""
    with mock.patch.object(ct.kernel, "_trace", _trace_written_out), mock.patch("hocket.compile", _compile_as_written):
        yield
