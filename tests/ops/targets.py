"""Holds the library to a target that no GPU here has: python -m tests.ops.targets sm_120a sm_100a

Each call of test_costs.py is planned for the target at full size. Its kernels must be proved, spill nothing,
multiply on the target's own units, and need only forms that the self-test tries.
With --emulate, the library's tests then run on the emulator for that target.
"""

import argparse
import fnmatch
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hocket as ct
from hocket._tools.trials import TRIALS

from ..checker.support import generate_code
from ..emulator.harness import aligned
from .test_costs import CALLS, launches_of

# By the generation: the instruction that a product should use, and one that it should not.
NARROW_SYNC = r"mma\.sync\S*\.[fs]32"  # only it sums in float64
UNITS = {"sm_10": ("tcgen05.mma", NARROW_SYNC), "sm_12": ("mma.sync", None)}
UNITS["sm_11"] = UNITS["sm_10"]
BLOCK_SCALED = "mxfp8", "mxfp6", "nvfp4", "mxfp8_groups", "mxfp4_depth_groups"
# There, six products of bfloat16 take longer than one of fmas, and float64 is slower still.
NOT_ON_TENSOR_CORES = {"sm_12": ("float32", "float32_pairs")}


@functools.cache
def tried_forms(target):
    trials = (make(2) for make in TRIALS.values())
    codes = (generate_code(x.kernel, (*map(aligned, x.arrays), *x.constants), target) for x in trials)
    return {form for code in codes for form in code.forms}


def faults_of(call, compiled, generation):
    report, (unit, slower) = compiled.report, UNITS[generation]
    if report.verdict != "proved":
        yield f"its verdict is {report.verdict}"
    if report.spill_bytes:
        yield f"it spills {report.spill_bytes} bytes"
    yield from report.notes
    if "product uses" in str(report) and call not in NOT_ON_TENSOR_CORES.get(generation, ()):
        is_second_attempt = call == "float32_pairs" and ".f64.f64.f64.f64" in compiled.ptx
        if not (unit in compiled.ptx or is_second_attempt) or (slower and re.search(slower, compiled.ptx)):
            yield f"a product misses {unit}"
        if not report.roles:
            yield "it has no roles"
        if call in BLOCK_SCALED and ct.tune.limits().applies_scales and "block_scale" not in compiled.ptx:
            yield "its scales are not applied by tensor cores"


def check(target, call, verbose=False):
    """A line for each kernel of the call, and whether all are as they should be."""
    os.environ["HOCKET_TARGET"] = target
    lines, holds = [], True
    for name, (_, kernel, args) in launches_of(call).items():
        try:
            compiled = ct.compile(kernel, args)
            faults = list(faults_of(call, compiled, target[:-2]))
            untried = set(generate_code(kernel, args, target).forms) - tried_forms(target)
            faults += [f"the self-test lacks {form}" for form in sorted(untried)]
        except ct.TileError as error:
            compiled, faults = None, [str(error).splitlines()[0]]
        lines.append(f"{target} {name}: {'; '.join(faults) or 'ok'}")
        if compiled and verbose:
            lines.append(str(compiled.report))
        holds &= not faults
    return lines, holds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.ops.targets", description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="TARGET", help="one of Blackwell's, such as sm_100a")
    parser.add_argument("--calls", nargs="+", default=["*"], metavar="PATTERN", help="default: all")
    parser.add_argument("--emulate", action="store_true", help="also run tests/ops on the emulator")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    parser.add_argument("--verbose", action="store_true", help="print each kernel's report")
    options = parser.parse_args()
    calls = [call for call in CALLS if any(fnmatch.fnmatch(call, pattern) for pattern in options.calls)]
    failed = 0
    for target in options.targets:
        with ProcessPoolExecutor(options.jobs) as workers:  # of its own, since plans are remembered
            for lines, holds in workers.map(check, [target] * len(calls), calls, [options.verbose] * len(calls)):
                print(*lines, sep="\n", flush=True)
                failed += not holds
        if options.emulate:
            tests = [str(Path(__file__).parent), "--backend=emulator", f"--target={target}", "-k", "emulator"]
            failed += subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], check=False).returncode != 0
    print(f"{failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
