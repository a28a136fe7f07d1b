"""Runs two matrix products at once on two parts of a GPU, checks both, and times them. Needs a GPU and PyTorch."""

import argparse
import math
import statistics
import time

import torch
from matmul import check, hocket, make_inputs, triple

import hocket as ct

TILES = 128, 256, 64
CALLS = 8
ROUNDS = 11


def burst(jobs):
    """Starts CALLS products on each stream together. Gives the seconds for a product on each."""
    start, ends = torch.cuda.Event(enable_timing=True), [torch.cuda.Event(enable_timing=True) for _ in jobs]
    torch.cuda._sleep(2_000_000)  # the host runs ahead meanwhile
    start.record()
    for (stream, inputs), end in zip(jobs, ends, strict=True):
        with torch.cuda.stream(stream):
            start.wait()
            for _ in range(CALLS):
                hocket(*inputs, TILES)
            end.record()
    torch.cuda.synchronize()
    seconds = [start.elapsed_time(end) / 1e3 / CALLS for end in ends]
    time.sleep(3 * CALLS * max(seconds))
    return seconds


def report(title, jobs, shape):
    for _, (_, _, c) in jobs:
        c.fill_(math.nan)
    each = [statistics.median(times) for times in zip(*(burst(jobs) for _ in range(ROUNDS)), strict=True)]
    for _, inputs in jobs:
        check(lambda *_: None, *inputs)
    parts = ", ".join(
        f"{1e6 * time:.0f} us on {ct.gpu.sm_count(job[0])} SMs" for job, time in zip(jobs, each, strict=True)
    )
    print(f"{title:28} {len(jobs) * 2 * math.prod(shape) / max(each) / 1e12:4.0f} TFLOP/s   {parts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", type=triple, default=(4096, 4096, 4096), metavar="MxNxK")
    parser.add_argument("--sms", type=int, default=64, help="of the first part; the second has the rest")
    options = parser.parse_args()
    torch.manual_seed(0)
    inputs = [make_inputs(*options.shape, "[N,K]") for _ in range(2)]
    parts = [torch.cuda.ExternalStream(handle) for handle in ct.gpu.partition(options.sms)]
    first, second = zip(parts, inputs, strict=True)
    whole = [(torch.cuda.Stream(), each) for each in inputs]
    print(f"{torch.cuda.get_device_name()}, {'x'.join(map(str, options.shape))} in bf16; every result is checked")
    report("alone on the whole GPU", whole[:1], options.shape)
    report("alone on the first part", [first], options.shape)
    report("alone on the second part", [second], options.shape)
    report("at once on the two parts", [first, second], options.shape)
    report("at once on ordinary streams", whole, options.shape)


if __name__ == "__main__":
    main()
