"""Fits the rates of the model of time (src/target/rates.cpp) to a GPU, and says how well they foresee other shapes.

`measure` times many plans for each drawn product, and needs a GPU and PyTorch. `fit` needs neither. It keeps every
third shape out of the fit, and reports on those alone.
"""

import argparse
import dataclasses
import functools
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import hocket as ct
from hocket import _core
from hocket.ops._products import launches, planning
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import Tiles
from hocket.ops._products.planning import Plan, Side, Work

TABLE = Path(__file__).parents[1] / "src/target/rates.cpp"
RATE = re.compile(r"^( +\.(\w+) = )([\d.e+]+)", re.MULTILINE)
CONTENDER = 1.5  # a plan that is so many times slower than its shape's best decides nothing
USUAL_ERROR = 0.04  # larger ones count for less than their square
SHARED_ERROR = 0.7  # so much is forgiven of an error that all plans of a shape have, since it changes no choice
INERTIA = 0.05  # keeps a rate where it is, if no sample depends on it

Numbers = NDArray[np.float64]
Record = dict[str, Any]


def record_of(shape: str, work: Work, plan: Plan, sms: int, seconds: float) -> Record:
    own = dataclasses.asdict(plan) | {"tiles": dataclasses.asdict(dataclasses.replace(plan.tiles, evictions=()))}
    return {"shape": shape, "work": dataclasses.asdict(work) | {"gpu": None}, "plan": own, "sms": sms, "time": seconds}


def measure(seed: int, count: int, plans: int, row: str = "products") -> Iterator[Record]:
    import timing
    import torch
    from draws import draw

    def product_of(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> launches.Product:
        return launches.Product(Operand(a), (Operand(b.mT),), (out,), tuple(a.shape[:-2]))

    def run(plan: Plan, *tensors: torch.Tensor) -> None:
        launches.follow(product_of(*tensors), plan)

    rng, sms = random.Random(seed), ct.gpu.sm_count()
    for case in (drawn.case() for drawn in draw(seed, [row], count)):
        sets = timing.input_sets(case.make)
        out = torch.matmul(*sets[0])
        work = product_of(out, *sets[0]).work()
        guesses = {
            x: planning.seconds(work, x, sms) * rng.lognormvariate(0, 0.1) for x in planning.plans_for(work, sms)
        }
        chosen = [planning.completed(work, x, sms) for x in sorted(guesses, key=guesses.__getitem__)[:plans]]
        bursts = {str(i): timing.graph_burst(functools.partial(run, x, out), sets) for i, x in enumerate(chosen)}
        for plan, seconds in zip(chosen, timing.race(bursts, rounds=3).values(), strict=True):
            yield record_of(case.name, work, plan, sms, seconds)


class Sample(NamedTuple):
    shape: str
    plan: Plan
    launches: list[_core.Work]
    sms: int
    seconds: float


def sample_of(record: Record) -> Sample:
    """Catches what the library tells the model of each launch, so that it can be asked again with other rates."""
    told: list[_core.Work] = []

    class Caught(_core.Work):
        def nanoseconds(self, *_: object) -> float:  # type: ignore[override]
            told.append(self)
            return 0

    work, plan = record["work"], record["plan"]
    work = Work(**work | {side: Side(**work[side]) for side in ("left", "right")})
    plan = Plan(**plan | {"tiles": Tiles(**plan["tiles"]), "schedule": ct.Schedule(**plan["schedule"])})
    with mock.patch.object(_core, "Work", Caught):
        planning.seconds(work, plan, record["sms"])
    return Sample(record["shape"], plan, told, record["sms"], record["time"])


def errors(samples: Sequence[Sample], rates: Numbers) -> Numbers:
    """The logarithms of each estimate over its measurement."""
    table = rates.tolist()
    estimates = [sum(_core.Work.nanoseconds(work, None, x.sms, table) for work in x.launches) for x in samples]
    return np.log(np.array(estimates) / [x.seconds * 1e9 for x in samples])


def fitted(samples: Sequence[Sample], start: Numbers) -> Numbers:
    """By damped steps of Gauss and Newton, on the logarithms of the rates."""
    nudge, identity, moves = 1e-4, np.eye(len(start)), np.zeros(len(start))
    shapes = np.unique([x.shape for x in samples], return_inverse=True)[1]

    def misses(moves: Numbers) -> Numbers:
        found = errors(samples, start * np.exp(moves))
        return found - SHARED_ERROR * (np.bincount(shapes, found) / np.bincount(shapes))[shapes]

    for _ in range(30):
        now = misses(moves)
        slopes = np.stack([misses(moves + nudge * x) - now for x in identity]) / nudge
        slopes[0] = 0  # the clock is known, and would trade places with the overlaps
        weighted = slopes * USUAL_ERROR / np.maximum(abs(now), USUAL_ERROR)
        step = np.linalg.solve(weighted @ slopes.T + 2 * INERTIA * identity, weighted @ now + INERTIA * moves)
        moves -= 0.7 * np.clip(step, -0.3, 0.3)
    return np.array([float(f"{x:.3g}") for x in start * np.exp(moves)])


def by_shape(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    return {shape: [x for x in samples if x.shape == shape] for shape in sorted({x.shape for x in samples})}


def report(samples: Sequence[Sample], rates: Numbers) -> None:
    kinds = {
        "All": samples,
        "Paired": [x for x in samples if x.plan.schedule.cluster],
        "Split over a cluster": [x for x in samples if x.plan.schedule.split_k],
    }
    print("| Plans | Count | Mean error | Measured over estimated: 5th percentile, 95th | Least, most |")
    print("| --- | --- | --- | --- | --- |")
    for kind, some in ((kind, some) for kind, some in kinds.items() if some):
        found = errors(some, rates)
        low, high, least, most = np.exp(np.quantile(-found, (0.05, 0.95, 0, 1)))
        print(f"| {kind} | {len(some)} | {abs(found).mean():.1%} | {low:.2f}, {high:.2f} | {least:.2f}, {most:.2f} |")
    regrets = []
    for some in by_shape(samples).values():
        times = np.array([x.seconds for x in some])
        regrets.append(times[np.argmin(errors(some, rates) + np.log(times))] / times.min())
    mean = np.exp(np.log(regrets).mean())
    print(
        f"\nOn {len(regrets)} shapes, its choice takes {mean:.3f} of the best plan's time; at worst {max(regrets):.2f}."
    )


def fit(records: Sequence[Record], writes: bool) -> None:
    shapes = [
        [x for x in some if x.seconds < CONTENDER * min(y.seconds for y in some)]
        for some in by_shape([sample_of(record) for record in records]).values()
    ]
    if len(shapes) < 3:
        raise SystemExit("a fit takes at least three shapes; measure more")
    seen, unseen = ([x for i, some in enumerate(shapes) if (i % 3 == 2) == is_out for x in some] for is_out in (0, 1))
    text = TABLE.read_text()
    before = {name: float(value) for _, name, value in RATE.findall(text)}
    start = np.array(list(before.values()))
    after = dict(zip(before, fitted(seen, start), strict=True))
    print(*(f"{name:22} {before[name]:8g} -> {after[name]:g}" for name in before), sep="\n")
    for title, rates in ("With the rates as they were", before), ("With the fitted rates", after):
        print(f"\n{title}, on the shapes that were kept out:\n")
        report(unseen, np.array(list(rates.values())))
    if writes:
        TABLE.write_text(RATE.sub(lambda found: f"{found[1]}{after[found[2]]:g}", text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("--times", type=Path, default=Path("build/rates.jsonl"), help="has a line for each plan")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes to measure")
    parser.add_argument("--row", choices=("products", "float32"), default="products", help="of bench/unseen.py")
    parser.add_argument("--count", type=int, default=90, help="how many shapes to measure")
    parser.add_argument("--plans", type=int, default=20, help="how many to measure for each")
    parser.add_argument("--write", action="store_true", help="put the fitted rates into src/target/rates.cpp")
    options = parser.parse_args()
    if options.action == "measure":
        options.times.parent.mkdir(parents=True, exist_ok=True)
        with options.times.open("w") as out:
            for record in measure(options.seed, options.count, options.plans, options.row):
                print(json.dumps(record), file=out, flush=True)
    elif options.times.exists():
        fit([json.loads(line) for line in options.times.read_text().splitlines()], options.write)
    else:
        parser.error(f"there is no {options.times}; run `measure` first")


if __name__ == "__main__":
    main()
