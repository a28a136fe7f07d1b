"""Each kind of mistake gives its class of error, its cause and the user's line."""

import linecache

import numpy as np
import pytest

import hocket as ct

OUTSIDE = """
@dataclasses.dataclass
class Mutable:
    x: int

@contextlib.contextmanager
def twice():
    yield
    yield

@ct.function(tile=False)
def host_only():
    pass

LIST = [1, 2]

def of(dtype, *shape):
    return ct.ones(shape if shape else 4, dtype)
"""

# In a body of several lines, the one at fault is marked, unless it is the last.
SYNTAX = [
    ("x = [1]", "cannot use a list"),
    ("x = {1: 2}", "cannot use a dict"),
    ("assert n", "cannot use `assert`.*ct.assert_"),
    ("import os", "cannot use `import`"),
    ("try:  # here\n    pass\nfinally:\n    pass", "cannot use `try`"),
    ("total = 0\nx = totl", "`totl` is not defined.*did you mean `total`"),
    ("x = x + 1", "`x` is read before it is assigned"),
    ("for i in range(n):\n    return", "cannot return from inside a `for`"),
    ("for i in range(n):  # here\n    pass\nelse:\n    pass", "cannot have an `else`"),
    ("for i in ct.static_iter((1,)):\n    break", "static_iter cannot `break`"),
    ("x = ct.static_iter((1,))", "static_iter cannot be used here"),
    ("x = tuple(i for i in range(3))", "must run over ct.static_iter"),
    ("@ct.function  # here\ndef f():\n    pass", "cannot have a decorator"),
    ("A.shape = 1", "cannot assign to an attribute"),
    ("ct.reduce(of(ct.int32), 0, lambda a, b: a if a > b else b, 0)", "cannot branch.*ct.where"),
    ("ct.reduce(of(ct.int32), 0, lambda a, b: a + ct.load(V, b, ()), 0)", "only do arithmetic"),
]

TYPE = [
    ("ct.lod(A)", "hocket has no attribute `lod`.*did you mean `load`"),
    ("ct.program_id(0)", r"for Triton's `program_id`, write ct.bid\(axis\)"),
    ("of(ct.int32).to(ct.float32)", r"for Triton's `to`, write x.astype"),
    ("ct.load(V, mask=True)", "for Triton's `mask=`, write padding_mode=.*ct.gather"),
    ("ct.store(V, 0, 1, mask=True)", "for Triton's `mask=`, write .*ct.scatter"),
    ("ct.load(A, (0, 0))", r"load\(\): missing a required argument: 'shape'"),
    ("of()", r"of\(\): missing a required argument: 'dtype'"),
    ("sorted((1, 2))", "cannot call the function sorted.*static_eval"),
    ("host_only()", "declared with tile=False"),
    ("Mutable(1)", "not frozen"),
    ("LIST[0]", "type list cannot be subscripted"),
    ("A[0, 0]", "cannot be subscripted.*ct.load"),
    ("V[0] = 1", "cannot assign to an item.*ct.store"),
    ("A + 1", r"\+ does not take an array of float32 with rank 2 and the constant 1"),
    ("of(ct.int32)[0]", "can only add axes"),
    ("(1, 2)[n]", "must be a constant integer, not an int32 scalar"),
    ("(1, 2)[2]", "index 2 is out of range"),
    ("float(n)", "takes constants.*ct.float32"),
    ("n is n", "`is` cannot compare tiles"),
    ("if of(ct.bool_): pass", r"must be a scalar, not a bool_ tile of shape \(4,\)"),
    ("for x in (1, 2): pass", "runs over a range.*static_iter"),
    ("for i in range(n, 0, -1): pass", "step of range.. must be positive"),
    ("for i in range(0.5): pass", "must be an integer scalar, not the constant 0.5"),
    ("return n", "a kernel cannot return an int32 scalar"),
    ("with A: pass", "`with` takes a role, a turn or a call of a contextlib"),
    ("with twice():  # here\n    pass", "must yield once"),
    ("if n:\n    x = 1\nx + 1", "`x` is assigned on only some of the paths"),
    ("for i in range(n):\n    pass\ni + 1", "`i` is assigned only in the loop"),
    ("x = 1\nif n:\n    x = 0.5\nx + 1", "`x` is the constant 0.5 on one path through line .*, but the constant 1 on"),
    ("x = A if n else V", "rank 2 on one path .* rank 1 on another"),
    ("x = 0\nfor i in range(n):  # here\n    x += of(ct.int32)", "`x` is the constant 0 before the loop"),
    ("x = 0\nwhile True:\n    if n:\n        break\n    x = 0.5\nx + 1", "`x` is the constant 0 before the loop"),
    ("def f():\n    if n:\n        return 1\nf()", r"the result of f\(\) is"),
    ("of(ct.int32) + of(ct.uint32)", "int32 and uint32 have no common dtype"),
    ("of(ct.float16) + of(ct.bfloat16)", "float16 and bfloat16 have no common dtype"),
    ("of(ct.tfloat32) * 2", "tfloat32 has no arithmetic"),
    ("of(ct.bool_) + of(ct.bool_)", "no arithmetic on two bools"),
    ("of(ct.int8) & of(ct.int32)", "must have one dtype"),
    ("of(ct.float32) | 1", "take integers and bools"),
    ("of(ct.float32) << 1", "a shift takes integers"),
    ("divmod(of(ct.float32), 2)", "divmod takes integers"),
    ("2**n", "exponent of an integer must be a constant"),
    ("ct.floor(n)", "floor takes floats"),
    ("of(ct.int32, 4) + of(ct.int32, 2, 8)", r"shapes \(4,\) and \(2, 8\) do not broadcast"),
    ("ct.exp(of(ct.float16), rounding_mode=ct.RoundingMode.APPROX)", "APPROX is for float32, not float16"),
    ("ct.add(n * 0.5, 1, rounding_mode=ct.RoundingMode.APPROX)", "add does not take RoundingMode.APPROX"),
    ("ct.add(n, 1, flush_to_zero=True)", "flush_to_zero is for float32"),
    ("of(ct.float32).astype(ct.float8_e8m0fnu)", "needs a rounding mode"),
    ("n.astype(ct.float32, rounding_mode=ct.RoundingMode.RZ)", "conversions of floats"),
    ("of(ct.float32).astype(ct.int8, rounding_mode=ct.RoundingMode.APPROX)", "int8 does not take RoundingMode.APPROX"),
    ("ct.round(n)", "round takes floats"),
    ("ct.truncdiv(of(ct.float32), 2)", "truncdiv takes integers"),
    ("ct.sort(n)", "only a tile with an axis can be sorted"),
    ("ct.topk(of(ct.int32), n)", "k must be a constant integer"),
    ("ct.topk(of(ct.int32), 5)", "k must be from 1 to 4, the extent of axis 0, not 5"),
    ("ct.take_along_axis(of(ct.int32), of(ct.float32))", "indices must be integers of rank 1"),
    ("ct.rand(0.5, n)", "the seed must be an integer"),
    ("ct.randn(n, of(ct.float32))", "an offset must be an integer"),
    ("ct.philox((n, n), (n, n))", "a counter of 4 words and a key of 2"),
    ("of(ct.int32)[::2]", "slices with no step"),
    ("of(ct.int32)[n:]", "slice must be a constant integer"),
    ("of(ct.int32)[3:1]", "slice 3:1 of axis 0, which has extent 4, is empty"),
    ("ct.bitcast(n, ct.float16)", r"cannot bitcast int32 \(32 bits\) to float16"),
    ("ct.int32(of(ct.int8))", "converts a scalar"),
    ("ct.zeros((n, 4), ct.int32)", "must be a constant integer.*ct.Constant"),
    ("ct.zeros((0, 4), ct.int32)", "extents of a tile must be positive"),
    ("ct.zeros(4, 'int32')", "dtype must be a dtype"),
    ("ct.astile(((1, 2), (3,)), dtype=ct.int32)", "must all have length 2"),
    ("of(ct.int32).reshape((3, -1))", r"cannot reshape \(4,\)"),
    ("of(ct.int32, 2, 2).permute((0, 0))", "axis 0 is repeated"),
    ("of(ct.int32).transpose()", "rank 2"),
    ("ct.sum(of(ct.int32), 1)", "axis 1 is out of range for rank 1"),
    ("ct.cat((of(ct.int32), of(ct.int8)), 0)", "one dtype that differ only along axis 0"),
    ("of(ct.int32).extract(2, 2)", "index 2 is out of range along axis 0, which has 2 parts"),
    ("of(ct.int32).extract(0, 5)", "has no parts of shape"),
    ("ct.unpack_from_bytes(of(ct.uint8), ct.int64)", "4 bytes are not a whole number of int64"),
    ("ct.reduce(of(ct.int32), 0, lambda a, b: a * 0.5, 0)", "does not convert implicitly to int32"),
    ("ct.reduce(of(ct.int32), 0, max, n)", "identity must hold one constant"),
    ("of(ct.float32, 2, 4) @ of(ct.float32, 2, 4)", "the inner extents are 4 and 2"),
    ("x = of(ct.float32, 4, 4)\nct.mma(x, x, of(ct.float32, 1, 4))", r"acc has shape \(1, 4\)"),
    ("x = of(ct.bfloat16, 4, 4)\nct.mma(x, x, x)", "accumulates in float32, but acc is bfloat16"),
    ("x = of(ct.float32, 4, 4)\nct.mma(x, x.astype(ct.float16), x)", "must have one dtype"),
    ("x = of(ct.float16, 4, 4)\nct.mma(x, x, x, use_fast_acc=True)", "is for 8-bit floats"),
    ("x = of(ct.float32, 4, 4)\nct.mma_scaled(x, x, x, x, x)", "does not take float32 with float32 scales"),
    ("ct.bid(3)", "0, 1 or 2"),
    ("ct.load(n, 0, 4)", "must be an array, not an int32 scalar"),
    ("ct.load(A, 0, (4, 4))", "the index has length 1, but the array has rank 2"),
    ("ct.load(A, (0, 0), 4)", r"the tile has shape \(4,\), but the array has rank 2"),
    ("ct.load(V, of(ct.int32, 1), 4)", "must be an integer scalar.*item"),
    ("ct.load(V, 0, 4, order='K')", "order must be"),
    ("ct.load(V, 0, 4, padding_mode='zero')", "must be a ct.PaddingMode"),
    ("ct.load(V, 0, 4, padding_mode=ct.PaddingMode.NAN)", "is for floats"),
    ("ct.load(V, 0, 4, memory_order=ct.MemoryOrder.ACQUIRE)", "needs a memory scope"),
    ("ct.store(V, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE)", "memory order of a store"),
    ("ct.store(V, 0, of(ct.int64))", r"does not convert implicitly to int32.*astype\(ct.int32\)"),
    ("ct.gather(V, 0.5)", "indices must be integers"),
    ("ct.gather(V, n, mask=n)", "the mask must be of bools"),
    ("ct.scatter(V, n, of(ct.int32))", r"cannot broadcast the stored value of shape \(4,\) to \(\)"),
    ("ct.load_advanced_indexing(A, (of(ct.int32), of(ct.int32)))", "exactly one index"),
    ("ct.atomic_xor(A, (0, 0), 1.0)", "no atomic xor on float32"),
    ("ct.atomic_or(V, 0, of(ct.int8))", "must have the array's dtype"),
    ("x = n > 0 or (1, 2)", "`or` takes scalars, not a tuple"),
    ("ct.fma(n, n, 1)", "fma takes floats"),
    ("ct.float32('one')", "cannot read a number"),
    ("for i in ct.static_iter(4): pass", "takes an iterable"),
    ("V.slice(0, 3, 2)", "0 <= start <= stop"),
    ("ct.assume_divisible_by(6, 4)", "6 is not divisible by 4"),
    ("ct.printf('%f', n)", "the conversion %f cannot print an int32 scalar"),
    ("ct.printf('%d %d', n)", "more conversions"),
    ("ct.assert_(n)", "must be of bools"),
    ("ct.static_assert(n > 0)", "must be a constant"),
]

VALUE = [
    ("of(ct.int8) + 128", "the constant 128 is out of the range of int8"),
    ("of(ct.uint64) < -1", "the constant -1 is out of the range of uint64"),
    ("n + 2**64", "does not fit in 64 bits"),
    ("ct.where(n > 0, ct.zeros(4, ct.float8_e4m3fn), -math.inf)", "float8_e4m3fn has no infinity"),
    ("ct.float8_e8m0fnu(-0.2)", "has no negative numbers"),
    ("ct.store_at(V, ct.int64(2**32), 1)", "an index is 4294967296"),
    ("1 // 0", "division or modulo by zero"),
    ("a, b = 1, 2, 3", "cannot unpack a tuple of length 3 into 2"),
    ("ct.load(V, 0, 4, latency=11)", "from 1 to 10"),
]

STATIC_EVAL = [
    ("ct.static_eval({}['key'])", "raised KeyError"),
    ("ct.static_eval(ct.bid(0))", "cannot be called in an expression that is evaluated at compile time"),
    ("ct.static_eval(ct.int32(1))", "cannot be called in an expression that is evaluated at compile time"),
    ("ct.static_eval(n.reshape(1))", "cannot be called in an expression that is evaluated at compile time"),
    ("for i in ct.static_iter(range(n)): pass", "not known until the kernel runs"),
]

STATIC_ASSERTION = [
    ("ct.static_assert(A.ndim == 3)", "static assertion failed: A.ndim == 3"),
    ("ct.static_assert(False, f'rank {A.ndim}')", "static assertion failed: rank 2"),
    ("ct.ensure_constant((1, n))", "is not a constant"),
]

CASES = {
    ct.TileSyntaxError: SYNTAX,
    ct.TileTypeError: TYPE,
    ct.TileValueError: VALUE,
    ct.TileStaticEvalError: STATIC_EVAL,
    ct.TileStaticAssertionError: STATIC_ASSERTION,
}


@pytest.mark.parametrize(("error", "body", "message"), [(error, *case) for error in CASES for case in CASES[error]])
def test_error(ir_of, error, body, message):
    with pytest.raises(error, match="(?s)" + message) as caught:
        ir_of(body, OUTSIDE)
    lines = body.splitlines()
    at_fault = next((line for line in lines if line.endswith("# here")), lines[-1])
    outermost = caught.value.locations[-1]
    assert linecache.getline(outermost.file, outermost.line).strip() == at_fault.strip()


def test_a_message_shows_the_line_the_calls_and_the_help(module_of):
    source = """
def widen(x):
\t名前 = 1; return x + ct.uint32(名前)

@ct.kernel
def kernel(n):
    total = 2 * widen(n)
"""
    with pytest.raises(ct.TileTypeError) as caught:
        ct.launch(None, (1,), module_of(source)["kernel"], (1,))
    assert str(caught.value).replace(caught.value.location.file, "FILE").splitlines() == [
        "FILE:6:21: int32 and uint32 have no common dtype",
        "    6 |         名前 = 1; return x + ct.uint32(名前)",
        "      |                          ^",
        "FILE:10:17: called from here",
        "   10 |     total = 2 * widen(n)",
        "      |                 ^",
        "help: convert one of them with astype",
    ]


def test_a_function_without_source():
    with pytest.raises(ct.TileSyntaxError, match="cannot read the source"):
        ct.launch(None, (1,), ct.kernel(eval("lambda: None")), ())


def test_a_value_cannot_outlive_its_kernel():
    kept = []

    @ct.kernel
    def kernel(out):
        index = ct.bid(0)
        ct.store(out, ct.static_eval(kept.append(index) or kept[0]), 1)

    ct.launch(None, (1,), kernel, (np.zeros(1, np.int32),))
    with pytest.raises(ct.TileTypeError, match="from an earlier compilation"):
        ct.launch(None, (1,), kernel, (np.zeros(1, np.int64),))
