"""`hocket check`."""

from __future__ import annotations

import argparse
import collections
import textwrap
from collections.abc import Hashable

from hocket import _core
from hocket._errors import TileProtocolError
from hocket._runtime.kernel import dispatcher_of
from hocket._tools.script import Launch, Tool, add_compiler_arguments, add_script_arguments

SUMMARY = "run a script, and prove that none of its kernels can deadlock or race"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs a script. For each kernel that it launches, prints the checker's verdict: proved, refuted with a run "
        "that fails, or unknown with the reason. A refuted kernel is not run, and the script goes on. It needs no GPU."
    )
    add_compiler_arguments(parser)
    add_script_arguments(parser)
    parser.epilog = (
        "The exit status is 0 only if every kernel is proved. It is the script's own if that is not 0. Otherwise it is "
        "1 if a kernel is not proved, if none was looked at or for bad input, and 2 for bad usage."
    )
    parser.set_defaults(run=lambda options: _Check(options).run())


class _Check(Tool):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._verdicts: dict[Hashable, str] = {}

    def run(self) -> int:
        status = super().run()
        counts = collections.Counter(self._verdicts.values())
        self.say(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("proved", "refuted", "unknown")))
        return status or int(counts["proved"] < counts.total())

    def examine(self, launch: Launch, earlier_launches: int) -> bool:
        arguments, device = dispatcher_of(launch.kernel).describe(launch.kernel, launch.arguments, launch.stream)
        options = _core.CompileOptions(device, self.options.target)
        try:
            generated = _core.generate(launch.kernel._trace(arguments, options.target), options)
            verdict, reasons = generated.verdict, generated.warnings
        except TileProtocolError as error:
            verdict, reasons = "refuted", [str(error)]
        self._verdicts[launch.specialization] = verdict
        self.say(f"{launch.title} for {options.target}: {verdict}")
        for reason in reasons:
            self.say(textwrap.indent(reason, "  "))
        return True

    def runs(self, launch: Launch, examined: bool) -> bool:
        return not self.options.no_launch and self._verdicts.get(launch.specialization) != "refuted"
