"""`hocket explain`."""

from __future__ import annotations

import argparse
from pathlib import Path

from hocket._runtime.compiler import compile
from hocket._tools.script import Launch, Tool, add_script_arguments

SUMMARY = "run a script, and print what the compiler made of each kernel"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a script. For each kernel that it launches, prints the roles, channels, shared memory, registers, the "
        "checker's verdict, and each optimization that was not taken. It needs no GPU."
    )
    parser.add_argument(
        "--show",
        action="append",
        default=[],
        choices=("cuda", "ptx", "explicit"),
        help="print this form of each kernel too; repeat it for several",
    )
    parser.add_argument("--target", help="the GPU to compile for, such as sm_80 (default: as for ct.compile)")
    parser.add_argument(
        "--no-launch",
        action="store_true",
        help="compile kernels but do not run them, so that their outputs stay unwritten",
    )
    add_script_arguments(parser)
    parser.set_defaults(run=lambda options: _Explain(options).run())


class _Explain(Tool):
    def examine(self, launch: Launch, earlier_launches: int) -> bool:
        compiled = compile(launch.kernel, launch.arguments, target=self.options.target)
        code = launch.kernel._pyfunc.__code__
        self.say(f"== {launch.name} ({Path(code.co_filename).name}:{code.co_firstlineno}), grid {_grid_text(launch)}")
        self.say(f"{compiled.report}\n")
        for form in self.options.show:
            self.say(f"-- {form}\n{getattr(compiled, form)}")
        return True

    def runs(self, examined: bool) -> bool:
        return not self.options.no_launch


def _grid_text(launch: Launch) -> str:
    return " x ".join(map(str, launch.grid)) if isinstance(launch.grid, tuple | list) else repr(launch.grid)
