"""What NVRTC makes of ordinary C++, for old and new targets: their PTX comes from different versions of LLVM."""

import math

import numpy as np
import pytest

from .harness import Fault, Kind, Launch, aligned, program

pytestmark = pytest.mark.parametrize("target", ["sm_80", "sm_120"])

COUNT = 256
UNARY = "exp exp2 expm1 log log2 log1p sqrt cbrt sin cos tan sinh cosh tanh asin atan floor ceil trunc rint"
FUNCTIONS = {
    **{f"{name}(x)": getattr(np, name) for name in UNARY.split()},
    "rsqrt(x)": lambda x: 1 / np.sqrt(x),
    "erf(x)": np.vectorize(math.erf),
    "pow(x, y)": np.power,
    "atan2(x, y)": np.atan2,
    "fmod(x, y)": np.fmod,
    "fmax(x, y)": np.fmax,
    "copysign(y, x)": lambda x, y: np.copysign(y, x),
    "x / y": np.divide,
}


def mapping(type_name, expressions):
    stores = "".join(f"out[{i * COUNT} + t] = {expression};\n" for i, expression in enumerate(expressions))
    return f"""typedef {type_name} T;
    extern "C" __global__ void map(const T* xs, const T* ys, T* out) {{
      int t = blockIdx.x * blockDim.x + threadIdx.x; T x = xs[t], y = ys[t]; {stores} }}"""


def evaluate(type_name, expressions, x, y, target):
    out = aligned(np.zeros((len(expressions), COUNT), x.dtype))
    Launch(blocks=4, threads=COUNT // 4)(program(mapping(type_name, expressions), target), x, y, out)
    return dict(zip(expressions, out, strict=True))


@pytest.mark.parametrize(("type_name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_library_functions(type_name, dtype, target):
    random = np.random.default_rng(0)
    x = random.standard_normal(COUNT) * 10.0 ** random.choice([-20, -2, 0, 0, 0, 1, 7, 25], COUNT)
    x[:6] = 0, -0.0, np.inf, -np.inf, np.nan, 1e-42
    x, y = x.astype(dtype), (3 * random.standard_normal(COUNT)).astype(dtype)
    limits = np.finfo(dtype)
    for expression, got in evaluate(type_name, FUNCTIONS, x, y, target).items():
        with np.errstate(all="ignore"):
            operands = (x, y) if "y" in expression else (x,)
            expected = FUNCTIONS[expression](*(v.astype(np.float64) for v in operands)).astype(dtype)
        np.testing.assert_allclose(got, expected, 4 * limits.eps, 4 * limits.smallest_subnormal, err_msg=expression)


def quotient(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


INTEGER_EXPRESSIONS = {
    "(unsigned long long)x * y + x": lambda x, y: x * y + x,
    "x / y": quotient,
    "x % y": lambda x, y: x - y * quotient(x, y),
    "x / 7 + x % 10": lambda x, y: quotient(x, 7) + x - 10 * quotient(x, 10),
    "x >> (y & 7)": lambda x, y: x >> (y & 7),
    "x >> 3 & 15": lambda x, y: x >> 3 & 15,
    "x < y ? x : ~y": lambda x, y: x if x < y else ~y,
    "(signed char)x + (unsigned short)y": lambda x, y: (x + 128) % 256 - 128 + y % 65536,
    "__popcll(x) + __clzll(y)": lambda x, y: (x % 2**64).bit_count() + 64 - (y % 2**64).bit_length(),
    "__mul64hi(x, 12345)": lambda x, y: ((x + 2**63) % 2**64 - 2**63) * 12345 >> 64,
}


@pytest.mark.parametrize(
    ("type_name", "dtype"),
    [("signed char", np.int8), ("unsigned short", np.uint16), ("int", np.int32), ("unsigned long long", np.uint64)],
)
def test_integer_expressions(type_name, dtype, target):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, y = random.integers(limits.min, limits.max, (2, COUNT), dtype)
    y = y >> random.integers(0, limits.bits, COUNT).astype(dtype) | dtype(1)
    for expression, got in evaluate(type_name, INTEGER_EXPRESSIONS, x, y, target).items():
        expected = [
            INTEGER_EXPRESSIONS[expression](*pair) % 2**limits.bits for pair in zip(x.tolist(), y.tolist(), strict=True)
        ]
        assert [value % 2**limits.bits for value in got.tolist()] == expected, expression


CALLS = r"""
__constant__ int table[3] = {1, -2, 3};
__device__ const char* names[2] = {"even", "odd"};
__device__ __noinline__ int2 swapped(int2 pair, int* counter) { atomicAdd(counter, 1); return {pair.y, pair.x}; }

extern "C" __global__ void calls(int* counter, int limit) {
  __shared__ int in_shared;
  int in_local = 0, t = threadIdx.x;
  if (t == 0) in_shared = 0;
  __syncthreads();
  int2 pair = swapped({t, table[t]}, t == 0 ? counter : &in_shared);
  __syncthreads();
  in_local = in_shared;
  printf("%s %3d|%-3d|%lld %.2f %x%% %*d\n", names[t % 2], pair.x, pair.y, -1ll << 40, t / 4.0, 255, 2, in_local);
#line 40 "/a folder/modèle.py"
  if (t >= limit) __assertfail("t < limit", __FILE__, __LINE__, "calls", 1);
  if (limit > 3) counter[1] = 0;
}
"""


def test_calls_tables_generic_pointers_and_printing(target):
    counter = np.zeros(1, np.int32)
    statistics = Launch(threads=3)(program(CALLS, target), counter, 3)
    assert counter[0] == 1
    assert statistics.output.splitlines() == [
        "even   1|0  |-1099511627776 0.00 ff%  2",
        "odd  -2|1  |-1099511627776 0.25 ff%  2",
        "even   3|2  |-1099511627776 0.50 ff%  2",
    ]


@pytest.mark.parametrize(
    ("limit", "kind", "phrase", "line"),
    [(2, Kind.ASSERTION, "t < limit", 40), (4, Kind.OUT_OF_BOUNDS, "offset 4 of `array 0`", 41)],
)
def test_faults_name_the_line_of_a_line_directive(limit, kind, phrase, line, target):
    with pytest.raises(Fault) as caught:
        Launch(threads=3)(program(CALLS, target), np.zeros(1, np.int32), limit)
    assert caught.value.args[0] == kind
    assert phrase in caught.value.args[1]
    assert caught.value.args[2:] == ("/a folder/modèle.py", line)


def test_a_read_only_array_cannot_be_written(target):
    with pytest.raises(Fault, match="read-only"):
        Launch(threads=3)(program(CALLS, target), np.frombuffer(bytes(4), np.int32), 3)
