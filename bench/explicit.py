"""Times explicit forms of the bf16 matrix product beside the automatic one. Needs a GPU and PyTorch.

One is examples/explicit_matmul.py, and the other is what `.explicit` prints of the automatic kernel.
"""

import argparse
import functools
import math
import runpy
import tempfile
from pathlib import Path

import matmul as automatic
import timing
import torch

import hocket as ct

EXAMPLE = Path(__file__).parents[1] / "examples/explicit_matmul.py"
TILES = 128, 256, 64
SCHEDULES = [
    ct.Schedule(depth=3),
    ct.Schedule(depth=2),
    ct.Schedule(persistent=False),
    ct.Schedule(overlap_products=False),
    ct.Schedule(specialize=False),
]


def run(kernel, a, b, c):
    ct.launch(torch.cuda.current_stream(), automatic.grid_of(c, TILES), kernel, (a, b, c, *TILES))


def compare(shape, layout, schedules, folder):
    sets = timing.input_sets(lambda: automatic.make_inputs(*shape, layout))
    printed = Path(tempfile.mkdtemp(dir=folder), "printed.py")
    printed.write_text(ct.compile(automatic.matmul, (*sets[0], *TILES)).explicit)
    kernels = {
        "automatic": automatic.matmul,
        "by hand": runpy.run_path(str(EXAMPLE))["matmul"],
        ".explicit": runpy.run_path(str(printed))["matmul"],
        **{str(schedule): automatic.matmul.replace_hints(schedule=schedule) for schedule in schedules},
    }
    calls = {name: functools.partial(run, kernel) for name, kernel in kernels.items()}
    for call in calls.values():
        automatic.check(call, *automatic.make_inputs(*shape, layout))
    seconds = timing.race({name: timing.graph_burst(call, sets) for name, call in calls.items()})
    for name, time in seconds.items():
        rate, ratio = 2 * math.prod(shape) / time / 1e12, seconds["automatic"] / time
        print(f"{'x'.join(map(str, shape)):>16} {layout:>6} {name:<32} {rate:8.0f} {ratio:6.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=automatic.triple, default=[(4096, 4096, 4096)], metavar="MxNxK")
    parser.add_argument("--hints", action="store_true", help="time the automatic kernel under some schedules too")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, tiles of {'x'.join(map(str, TILES))}")
    print(f"{'MxNxK':>16} {'B':>6} {'kernel':<32} {'TFLOP/s':>8} {'ratio':>6}")
    with tempfile.TemporaryDirectory() as folder:
        for shape in options.shapes:
            for layout in ("[N,K]", "[K,N]"):
                compare(shape, layout, SCHEDULES if options.hints else [], folder)


if __name__ == "__main__":
    main()
