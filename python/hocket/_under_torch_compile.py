"""What `torch.compile` traces in the place of a launch, its hints and its `cdiv`. Other calls pay nothing for that."""

from __future__ import annotations

from typing import Any

from hocket._language.arithmetic import cdiv
from hocket._runtime.hints import Schedule
from hocket._runtime.kernel import kernel, launch
from hocket.tune._autotune import TunedKernel


def _launch(stream: Any, grid: Any, kernel: Any, args: Any, /, *, programmatic_dependent_launch: bool = False) -> None:
    from hocket.torch._launching import launch_in_graph

    launch_in_graph(stream, [grid], kernel, args, programmatic_dependent_launch)


def _launch_tuned(self: Any, stream: Any, grid: Any, args: Any, *, programmatic_dependent_launch: bool = False) -> None:
    from hocket.torch._launching import launch_in_graph

    grids = [grid(config) for config in self._space.configs] if callable(grid) else [grid]
    launch_in_graph(stream, grids, self, args, programmatic_dependent_launch)


def _replace_hints(self: Any, **hints: Any) -> Any:
    from hocket.torch._launching import replace_hints_in_graph

    return replace_hints_in_graph(self, hints)


def _check_schedule(self: Any) -> None:
    """That is left to `replace_hints_in_graph`."""


def _cdiv(x: Any, y: Any, /) -> Any:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return (x + y - 1) // y if statically_known_true(y > 0) else -(-x // y)


vars(cdiv)["_torchdynamo_inline"] = _cdiv
vars(launch)["_torchdynamo_inline"] = _launch
vars(TunedKernel.launch)["_torchdynamo_inline"] = _launch_tuned
vars(kernel.replace_hints)["_torchdynamo_inline"] = _replace_hints
vars(Schedule.__post_init__)["_torchdynamo_inline"] = _check_schedule
