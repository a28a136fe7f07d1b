"""Times the emulator, with all its checks, on cubic bf16 products by a warp-specialized kernel.

python bench/emulation.py [SIZE ...]
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from emulator.workloads import gemm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[256, 512, 1024, 2048])
    sizes = parser.parse_args().sizes
    gemm(1, 8, 16)  # compiles the kernel
    print("  size  seconds  ns per multiply-add  error")
    for size in sizes:
        start = time.thread_time()
        error, _ = gemm(size, size, size)
        seconds = time.thread_time() - start
        print(f"{size:6} {seconds:8.2f} {seconds * 1e9 / size**3:20.2f}  {error:.1e}")


if __name__ == "__main__":
    main()
