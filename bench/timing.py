"""Times contenders side by side on one GPU.

The chip is limited by power, so a kernel's speed depends on its data and on what ran before it. Contenders therefore
take turns on the same random inputs, and only their ratios mean much. Rested, the chip idles between short
bursts. Sustained, each contender runs alone until the clock has throttled.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

L2_BYTES = 50 << 20
BURST_SECONDS = 0.002

Inputs = tuple[torch.Tensor, ...]
Burst = Callable[[], float]  # makes a few calls, and gives the seconds for each


def input_sets(make: Callable[[], Inputs], size: int | None = None) -> list[Inputs]:
    """Enough copies that none is still in L2 when its turn comes again. `size` is the bytes that a call reads."""
    first = make()
    size = size or sum(tensor.nbytes for tensor in first)
    return [first] + [make() for _ in range(min(31, 3 * L2_BYTES // size))]


def graph_burst(call: Callable[..., object], sets: Sequence[Inputs]) -> Burst:
    """Captures calls in a CUDA graph, which keeps the host's costs out of the figure."""
    call(*sets[0])
    once = _elapsed(lambda: call(*sets[0]))
    calls = max(len(sets), min(64, int(BURST_SECONDS / once)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(calls):
            call(*sets[i % len(sets)])
    return lambda: _elapsed(graph.replay) / calls


def race(bursts: dict[str, Burst], rounds: int | None = None, sustained: bool = False) -> dict[str, float]:
    """The median seconds for a call. The order rotates, so that nobody always gets the coolest chip."""
    names = list(bursts)
    sample = _sustained if sustained else _rested
    for name in names[-1:] if sustained else names:  # to warm up: a sustained sample has only the chip to warm
        sample(bursts[name])
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds or (2 if sustained else 11)):
        for i in range(len(names)):
            name = names[(i + turn) % len(names)]
            samples[name].append(sample(bursts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def unrested_race(bursts: dict[str, Burst], rounds: int = 5) -> dict[str, float]:
    """The same for calls that memory bounds, which leave the chip cool."""
    samples = [{name: burst() for name, burst in bursts.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in bursts}


def host_seconds(call: Callable[[], object], calls: int = 200, rounds: int = 15) -> float:
    """The median time that the host spends in a call. Rounds are too short to fill the driver's queue."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def queued_seconds(call: Callable[[], object], calls: int = 4) -> float:
    """A rough time for a call, for sifting many. The GPU is kept busy while the host queues them."""
    call()
    torch.cuda._sleep(1_000_000)
    return _elapsed(lambda: [call() for _ in range(calls)]) / calls


def relative_error(out: torch.Tensor, reference: torch.Tensor) -> float:
    return float((out.float() - reference).norm() / reference.norm())


def _elapsed(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _rested(burst: Burst) -> float:
    start = time.perf_counter()
    seconds = burst()
    time.sleep(3 * (time.perf_counter() - start))
    return seconds


def _sustained(burst: Burst) -> float:
    end, times = time.perf_counter() + 0.24, []
    while time.perf_counter() < end:
        times.append(burst())
    return statistics.mean(times[len(times) // 2 :])
