"""`hocket explain`."""

from __future__ import annotations

import argparse

from hocket._runtime.compiler import compile
from hocket._tools.script import Launch, Tool, add_compiler_arguments, add_script_arguments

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
    add_compiler_arguments(parser)
    add_script_arguments(parser)
    parser.set_defaults(run=lambda options: _Explain(options).run())


class _Explain(Tool):
    def examine(self, launch: Launch, earlier_launches: int) -> bool:
        compiled = compile(launch.kernel, launch.arguments, target=self.options.target)
        self.say(f"== {launch.title}, grid {_grid_text(launch)}")
        self.say(f"{compiled.report}\n")
        for form in self.options.show:
            self.say(f"-- {form}\n{getattr(compiled, form)}")
        return True

    def runs(self, launch: Launch, examined: bool) -> bool:
        return not self.options.no_launch


def _grid_text(launch: Launch) -> str:
    return " x ".join(map(str, launch.grid)) if isinstance(launch.grid, tuple | list) else repr(launch.grid)
