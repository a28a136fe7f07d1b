"""`experts`, and its backward pass.

The first product gathers its rows from the tokens, and its ending applies the activation and the pair's weight. So the
second product's rows only have to be added up, and the backward pass needs none of them: the weight's gradient is that
of the activation times the activation, which is as wide as an expert and not as the model.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import hocket as ct
from hocket.ops._arrays import ArrayT, dtype_name, empty, launch, require, strides_of
from hocket.ops._experts import plans, products, sums
from hocket.ops._experts.endings import Activated, Differentiated, Shares, Stored
from hocket.ops._experts.formulas import NAMES, function_of
from hocket.ops._experts.products import Rows
from hocket.ops._experts.sorting import Order, sort
from hocket.ops._products.launches import spans_from, tiles_from
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import Tiles
from hocket.ops._replay import replayed

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"] | Callable[..., Any]

_MOST_EXPERTS = 4096


def require_named(activation: Any) -> None:
    if activation not in NAMES:
        raise ValueError(f"experts: activation must be a function of tiles or one of {NAMES}, not {activation!r}")


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The arguments, with one axis of tokens."""

    x: Any
    chosen: Any
    weights: Any
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any
    activation: Callable[..., Any]
    interleaved: bool

    @property
    def width(self) -> int:
        return int(self.down.shape[2])

    def inputs(self, x: Any, axis: int = -1) -> tuple[Any, ...]:
        """The parts of an array that the activation takes by themselves."""
        if self.interleaved or x.shape[axis] == self.width:
            return (x,)
        after = (slice(None),) * (-1 - axis)
        return x[(..., slice(self.width), *after)], x[(..., slice(self.width, None), *after)]

    def stacked_up(self) -> tuple[Any, ...]:
        """One product takes both halves, unless they are transposed and so would lie apart in shared memory."""
        halves = self.inputs(self.up, -2)
        if is_transposed(self.up):
            return tuple(half[:, None] for half in halves)
        return (self.up.reshape(len(self.up), len(halves), *halves[0].shape[1:]),)

    def shares(self, order: Order) -> Shares:
        return Shares(self.weights.reshape(-1), order.pairs)


def _checked(
    x: Any,
    chosen: Any,
    weights: Any,
    up: Any,
    down: Any,
    up_bias: Any,
    down_bias: Any,
    activation: Any,
    interleaved: Any,
) -> _Layer:
    require("experts", "x", x)
    require("experts", "chosen", chosen, ("int32", "int64"))
    require("experts", "weights", weights)
    for name, weight in ("up", up), ("down", down):
        require("experts", name, weight, (dtype_name(x.dtype),))
    if x.ndim == 0 or chosen.ndim != x.ndim or chosen.shape[:-1] != x.shape[:-1] or weights.shape != chosen.shape:
        raise ValueError(
            f"experts: x must be (..., D), and chosen and weights both (..., k), not {tuple(x.shape)}, "
            f"{tuple(chosen.shape)} and {tuple(weights.shape)}"
        )
    count, depth, width = down.shape if down.ndim == 3 else (0, -1, 0)
    if depth != x.shape[-1] or tuple(up.shape) not in ((count, 2 * width, depth), (count, width, depth)):
        raise ValueError(
            f"experts: with D = {x.shape[-1]}, down must be (E, D, N), and up (E, 2 * N, D) or with no gate (E, N, D), "
            f"not {tuple(down.shape)} and {tuple(up.shape)}; pass weights that are stored transposed as .mT"
        )
    if 0 in down.shape or count > _MOST_EXPERTS:
        raise ValueError(
            f"experts: down must have 1 to {_MOST_EXPERTS} experts and no empty axis, not {tuple(down.shape)}"
        )
    if interleaved and up.shape[1] == width:
        raise ValueError(f"experts: up has the shape {tuple(up.shape)}, and so no gate that could be interleaved")
    for name, bias, weight in ("up_bias", up_bias, up), ("down_bias", down_bias, down):
        if bias is not None:
            require("experts", name, bias)
            if bias.shape != weight.shape[:2]:
                raise ValueError(f"experts: {name} must be {tuple(weight.shape[:2])}, not {tuple(bias.shape)}")
    if not callable(activation):
        require_named(activation)
        formula = f"{activation} gate" if up.shape[1] == width else f"mul {activation} gate up"
        activation = function_of(formula, x.itemsize == 2)
    x, chosen, weights = (each.reshape(math.prod(x.shape[:-1]), each.shape[-1]) for each in (x, chosen, weights))
    return _Layer(x, chosen, weights, up, down, up_bias, down_bias, activation, bool(interleaved))


class _Tiling:
    """The sorted rows, cut into tiles of one expert each."""

    def __init__(self, order: Order, itemsize: int) -> None:
        self.pairs, self.ends = order.rows.shape[0], order.ends
        self.rows = plans.rows_of_tiles(itemsize, self.pairs, len(order.ends))

    def tiles(self, weights: tuple[Any, ...], spread: int = 0) -> Tiles:
        return plans.for_rows(weights, self.pairs, self.rows, spread)

    def multiply(self, x: Rows, weights: tuple[Any, ...], ending: Any, activation: Any = None, spread: int = 0) -> None:
        tiles, (_, halves, columns, _) = self.tiles(weights, spread), weights[0].shape
        if self.pairs > 0:
            across = ct.cdiv(columns, tiles.columns)
            grid, listed = tiles_from(self.ends, self.pairs, across, tiles, Operand(weights[0]))
            arguments = x, weights, listed, ending, tiles, halves
            launch(self.ends, grid, products.rows_kernel(activation), arguments, early=True)


def _weight_gradient(left: Rows, right: Rows, spans: Any, weight: Any) -> Any:
    """Laid out as the weight is, so that autograd takes it as it is."""
    if is_transposed(weight):
        return _weight_gradient(right, left, spans, weight.swapaxes(1, 2)).swapaxes(1, 2)
    out = empty(weight)
    tiles, is_paired = plans.for_weights(out, left.count, left.tokens is not None)
    grid = ct.cdiv(out.shape[2], tiles.columns), ct.cdiv(out.shape[1], tiles.rows), out.shape[0]
    kernel = products.paired_expert_weights if is_paired else products.expert_weights
    launch(out, grid, kernel, (left, right, spans, out, tiles), early=True)
    return out


def is_transposed(weight: Any) -> bool:
    return bool(strides_of(weight)[1] < strides_of(weight)[2])


def _forward(layer: _Layer, shape: Sequence[int], keeps: bool) -> list[Any]:
    x, order = layer.x, sort(layer.chosen, layer.up.shape[0])
    rows, tiling, shares = order.rows.shape[0], _Tiling(order, x.itemsize), layer.shares(order)
    inputs = empty(x, (rows, layer.up.shape[1])) if keeps else None
    activated, results = empty(x, (rows, layer.width)), empty(x, (rows, x.shape[1]))
    biases = () if layer.up_bias is None else layer.inputs(layer.up_bias[:, None])
    ending = Activated(activated, layer.inputs(inputs) if keeps else (), biases, shares, layer.interleaved)
    tiling.multiply(Rows(x, order.tokens), layer.stacked_up(), ending, layer.activation)
    biased = () if layer.down_bias is None else (layer.down_bias[:, None], shares)
    tiling.multiply(Rows(activated), (layer.down[:, None],), Stored(results, *biased))
    return [sums.combine(results, order, x.shape).reshape(shape), inputs, activated]


@replayed
def experts(
    x: ArrayT,
    chosen: Any,
    weights: Any,
    up: Any,
    down: Any,
    up_bias: Any = None,
    down_bias: Any = None,
    *,
    activation: Activation = "silu",
    interleaved: bool = False,
) -> ArrayT:
    """For each token, the weighted sum of what its experts make of it. The host never reads `chosen`.

    Expert e gives `activation(*halves of (x @ up[e].T + up_bias[e])) @ down[e].T + down_bias[e]`.

    Args:
        x: (..., D).
        chosen: (..., k) integers. One that is not from 0 to E - 1 adds nothing, whatever its weight.
        weights: (..., k).
        up: (E, 2 * N, D), with the gate's rows first. With no gate, (E, N, D).
        down: (E, D, N).
        activation: "silu", "gelu", "gelu_tanh" or "relu", of the gate, times the other half. Or an elementwise
            function of tiles, which takes both halves, or the one input if there is no gate.
        interleaved: The gate has the even rows of `up`.
    """
    layer = _checked(x, chosen, weights, up, down, up_bias, down_bias, activation, interleaved)
    out: ArrayT = _forward(layer, x.shape, keeps=False)[0]
    return out


@replayed
def with_kept(*arguments: Any) -> tuple[Any, ...]:
    """Of the arguments of `experts`: its result, and the inputs and results of the activation, in sorted rows."""
    out, *kept = _forward(_checked(*arguments), arguments[0].shape, keeps=True)
    return out, *(x.reshape(*arguments[1].shape, x.shape[1]) for x in kept)


@replayed
def gradients(d_out: Any, inputs: Any, activated: Any, wanted: tuple[str, ...], *arguments: Any) -> tuple[Any, ...]:
    """Those of the arguments with the wanted names."""
    layer = _checked(*arguments)
    order = sort(layer.chosen, layer.up.shape[0])
    inputs, activated = (x.reshape(order.rows.shape[0], x.shape[-1]) for x in (inputs, activated))
    d_out, shares, found = d_out.reshape(layer.x.shape), layer.shares(order), {}
    gathered = Rows(d_out, order.tokens)
    spans = spans_from(order.ends, gathered.count) if "up" in wanted or "down" in wanted else None
    if "down" in wanted:
        found["down"] = _weight_gradient(gathered, Rows(activated), spans, layer.down)
    if "down_bias" in wanted:
        found["down_bias"] = sums.bias_gradient(gathered, shares, order, layer.down_bias)
    if len(found) == len(wanted):
        return tuple(found[name] for name in wanted)

    tiling, down = _Tiling(order, d_out.itemsize), (layer.down.swapaxes(1, 2)[:, None],)
    spread = 2 if layer.interleaved else 1
    columns = tiling.tiles(down, spread).columns
    across, is_ragged = ct.cdiv(layer.width, columns), layer.width % columns != 0
    d_inputs = empty(inputs)
    terms = empty(inputs, (across, inputs.shape[0]), "float64" if inputs.itemsize == 8 else "float32")
    ending = Differentiated(layer.inputs(inputs), layer.inputs(d_inputs), shares, terms, layer.interleaved, is_ragged)
    tiling.multiply(gathered, down, ending, layer.activation, spread)
    if "weights" in wanted:
        found["weights"] = sums.share_gradient(terms, order, arguments[2], d_out, layer.down_bias, layer.chosen)
    if "up" in wanted:
        found["up"] = _weight_gradient(Rows(d_inputs), Rows(layer.x, order.tokens), spans, layer.up)
    if "up_bias" in wanted:
        found["up_bias"] = sums.bias_gradient(Rows(d_inputs), None, order, layer.up_bias)
    if "x" in wanted:
        d_rows = empty(inputs, (inputs.shape[0], d_out.shape[1]))
        tiling.multiply(Rows(d_inputs), (layer.up.swapaxes(1, 2)[:, None],), Stored(d_rows))
        found["x"] = sums.combine(d_rows, order, d_out.shape).reshape(arguments[0].shape)
    return tuple(found[name] for name in wanted)
