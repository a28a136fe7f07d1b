"""`hocket export`."""

from __future__ import annotations

import argparse
from pathlib import Path

from hocket import _core
from hocket._tools.script import Launch, Tool, ToolError, add_compiler_arguments, add_script_arguments
from hocket.compilation import CallingConvention, KernelSignature, export_kernel

SUMMARY = "run a script, and write each kernel as a cubin with a C launcher"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a script. For each kernel that it launches, writes NAME.cubin, NAME.h and NAME.c, specialized as that "
        "launch is. The header lists what the launcher requires of its arguments. Further specializations of a kernel "
        "are NAME_2 and so on. It needs no GPU."
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="where the files go (default: the current folder)",
    )
    add_compiler_arguments(parser)
    add_script_arguments(parser)
    parser.set_defaults(run=lambda options: _Export(options).run())


class _Export(Tool):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._folder: Path = options.output.absolute()  # the script may change its own
        self._symbols: list[str] = []

    def examine(self, launch: Launch, earlier_launches: int) -> bool:
        symbol = _core.fresh_symbol(launch.name, self._symbols)
        self._symbols.append(symbol)
        convention = CallingConvention.hocket_v1()
        signature = KernelSignature.from_kernel_args(launch.kernel, launch.arguments, convention, symbol=symbol)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            export_kernel(launch.kernel, [signature], self._folder / f"{symbol}.cubin", gpu_code=self.options.target)
        except OSError as error:
            raise ToolError(f"cannot write the kernel: {error}") from error
        self.say(f"{launch.title}: wrote {self.options.output / symbol}.cubin, .h and .c")
        return True

    def runs(self, launch: Launch, examined: bool) -> bool:
        return not self.options.no_launch
