"""Routes kernels through their `.explicit` form, to test that it says what the automatic schedule does."""

import contextlib
import itertools
import linecache
import os
from unittest import mock

import hocket as ct
from hocket import _core
from hocket._frontend.signature import parameters_of
from hocket._runtime.compiler import explicit_source

_numbers = itertools.count()
_trace = ct.kernel._trace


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
    source = explicit_source(kernel, arguments, _trace(kernel, arguments, target), options)
    written_out = kernel_in(source)
    ours, theirs = ([_constant_or(each.annotation) for each in parameters_of(k._pyfunc)] for k in (written_out, kernel))
    assert ours == theirs, source
    try:
        return _trace(written_out, arguments, target)
    except ct.TileError as error:
        raise ct.TileInternalError(f"the explicit form is refused: {error}\n{source}") from None


def _compile_as_written(*args, _compile=ct.compile, **keywords):
    with mock.patch.object(ct.kernel, "_trace", _trace):
        return _compile(*args, **keywords)


@contextlib.contextmanager
def through_explicit():
    """Launches run the explicit form. `ct.compile` still reports on the kernel itself."""
    with mock.patch.object(ct.kernel, "_trace", _trace_written_out), mock.patch("hocket.compile", _compile_as_written):
        yield
