"""Times hocket.ops' matrix products beside PyTorch's, after checking their results. Needs an H100 and PyTorch."""

import argparse
import functools
import random
import statistics

import timing
import torch
import torch.nn.functional as F

from hocket import ops

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
TOLERANCE = 1e-2
SWEEP = [(8192, 8192, 256 << i) for i in range(7)]
SQUARES = [(n, n, n) for n in (1024, 2048, 4096)]
MODELS = [(4096, 14336, 4096), (4096, 4096, 14336), (3000, 5000, 4104), (16, 8192, 8192), (128, 14336, 4096)]
EXPERTS = [(8, 16384, 14336, 4096), (64, 32768, 1536, 4096), (128, 4096, 1536, 2048)]


def randn(*shape, dtype=BF16):
    return torch.randn(shape, device="cuda", dtype=BF16).to(dtype)


def compare(name, make, ours, theirs, make_theirs=None, tolerance=TOLERANCE):
    """Gives our speed over theirs. If they take other inputs, `make_theirs` makes those from the same seed."""
    bursts, results = {}, []
    for side, call, maker in ("ours", ours, make), ("theirs", theirs, make_theirs or make):
        torch.manual_seed(0)
        sets = timing.input_sets(maker)
        results.append(call(*sets[0]).float())
        bursts[side] = timing.graph_burst(call, sets), sets
    if not (error := timing.relative_error(*results)) < tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}")
    seconds = timing.race({side: burst for side, (burst, _) in bursts.items()})
    ratio = seconds["theirs"] / seconds["ours"]
    print(f"{name:>36} {1e6 * seconds['ours']:9.1f} {1e6 * seconds['theirs']:9.1f} {ratio:6.3f}", flush=True)
    return ratio


def operands(m, n, k, dtype=BF16):
    return randn(m, k, dtype=dtype), randn(n, k, dtype=dtype).T


def gemm(shapes=(*SWEEP, *SQUARES, *MODELS)):
    for shape in shapes:
        yield compare(f"bf16 {shape}", functools.partial(operands, *shape), ops.matmul, torch.matmul)


def random_shapes(seed=7):
    """Extents are multiples of 8, spread evenly over the logarithm."""
    rng = random.Random(seed)
    return gemm([tuple(8 * round(2 ** rng.uniform(low, 11)) for low in (0, 5, 5)) for _ in range(30)])


def scaled(name, shape, scale_shapes, **options):
    def make():
        return *operands(*shape, E4M3), *(torch.rand(each[::-1], device="cuda").t() for each in scale_shapes)

    calls = (functools.partial(op, out_dtype=BF16, **options) for op in (ops.scaled_mm, torch._scaled_mm))
    return compare(f"{name} {shape}", make, *calls)


def fp8():
    for shape in (*SWEEP, SQUARES[-1]):
        yield scaled("fp8", shape, [(), ()], use_fast_accum=True)


def blockwise():
    for m, n, k in (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192):
        yield scaled("blockwise", (m, n, k), [(m, k // 128), (k // 128, n // 128)])


def fused():
    for m, n, k in (8192, 4096, 1024), (4096, 14336, 4096):
        yield compare(
            f"bias and gelu {m, n, k}",
            lambda m=m, n=n, k=k: (randn(m, k), randn(n, k), randn(n)),
            functools.partial(ops.linear, activation="gelu_tanh"),
            lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True),
        )
        yield compare(
            f"swiglu {m, n, k}",
            lambda m=m, n=n, k=k: (randn(m, k), randn(n, k), randn(n, k)),
            ops.swiglu,
            lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
        )


def grouped():
    for g, m, n, k in EXPERTS:
        rng = random.Random(0)
        ends = [*sorted(16 * rng.randrange(m // 16) for _ in range(g - 1)), m]
        offs = torch.tensor(ends, device="cuda", dtype=torch.int32)
        calls = [functools.partial(op, offs=offs) for op in (ops.grouped_mm, torch._grouped_mm)]
        yield compare(f"2Dx3D {g, m, n, k}", lambda g=g, m=m, n=n, k=k: (randn(m, k), randn(g, n, k).mT), *calls)
        yield compare(f"2Dx2D {g, m, n, k}", lambda m=m, n=n, k=k: (randn(m, n).T, randn(m, k)), *calls)


def microscaled():
    """Beside cuBLAS on the bfloat16 numbers that were quantized."""

    def weights():
        a, b = operands(16, 8192, 8192)
        values, scales = ops.quantize(b.T, "mxfp4")
        return a, values.T, scales.T

    def both():
        (a, scale_a), (b, scale_b) = (ops.quantize(randn(8192, 8192), "mxfp8") for _ in range(2))
        return a, b.T, scale_a, scale_b.T

    plain = functools.partial(functools.partial, operands, n=8192, k=8192)
    yield compare(
        "MXFP4 weights, 16 rows", weights, lambda a, b, s: ops.scaled_mm(a, b, None, s), torch.mm, plain(16), 0.15
    )
    yield compare(
        "MXFP8, 8192 rows", both, functools.partial(ops.scaled_mm, out_dtype=BF16), torch.mm, plain(8192), 0.05
    )


FAMILIES = {family.__name__: family for family in (gemm, random_shapes, fp8, blockwise, fused, grouped, microscaled)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; the default is all")
    names = parser.parse_args().families or FAMILIES
    if unknown := set(names) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(unknown)}")
    print(f"{torch.cuda.get_device_name():36} {'Hocket us':>9} {'torch us':>9} {'speed':>6}")
    for name in names:
        ratios = list(FAMILIES[name]())
        print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}\n")


if __name__ == "__main__":
    main()
