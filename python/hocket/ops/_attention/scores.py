"""From the product of queries and keys to each score: scaling, capping, the user's function, masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import hocket as ct
from hocket.ops._attention.dropout import Dropout
from hocket.ops._attention.exponents import LOG2_E, LOWEST, Binary, Exponents, Natural, exp2
from hocket.ops._attention.masks import Mask
from hocket.ops._scalars import received

ScoreFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Scales:
    """What 8-bit arrays are to be multiplied by. Each is None, a number, or an array with one for each head of keys."""

    query: Any = None
    key: Any = None
    value: Any = None

    def products(self, x: Any, head: Any) -> Any:
        return _times(_times(x, self.query, head), self.key, head)

    def values(self, x: ct.Tile, head: Any) -> Any:
        return _times(x, self.value, head)


def _times(x: Any, scale: Any, head: Any) -> Any:
    if scale is None:
        return x
    return x * (ct.load(scale, head, ()) if ct.static_eval(isinstance(scale, ct.Array)) else scale)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The caller's options.

    Attributes:
        ends_scaled: The last thing done to a score, but for hiding it, is to multiply it by a positive number: the
            scale or the cap. That can wait until it is exponentiated.
        is_changed: The caller's function or mask of numbers changes the scores.
        is_precise: The results have more bits than the hardware's approximate tanh.
        at_end: The last query is level with the last key, and not the first with the first.
        extras: For the user's function.
        group: How many query heads read one head of keys.
        sinks: For each head of queries, the score of one more key, which all see and which has no value.
    """

    scale: float
    ends_scaled: ct.Constant[bool]
    is_changed: ct.Constant[bool]
    is_precise: ct.Constant[bool]
    softcap: float | None
    causal: ct.Constant[bool]
    window: int | None
    at_end: ct.Constant[bool]
    mask: Mask | None
    extras: tuple[Any, ...]
    group: ct.Constant[int]
    sinks: Any = None
    dropout: Dropout | None = None
    scales: Scales = Scales()

    def for_head(self, key_head: Any) -> Scoring:
        """With the scales of the queries and keys in `scale`. Where that ends a score, it must not become 0."""
        scale = self.scales.products(self.scale, key_head)
        return dataclasses.replace(self, scale=max(scale, 1e-30) if self.is_plain else scale)

    @property
    def is_plain(self) -> bool:
        """Whether scores are only scaled."""
        return self.ends_scaled and self.softcap is None

    @property
    def factor(self) -> Any:
        """Turns what `Scores.of` gives into a power of two."""
        if not self.ends_scaled:
            return LOG2_E
        return (self.scale if self.softcap is None else self.softcap) * LOG2_E

    @property
    def exponents(self) -> Exponents:
        return Natural() if self.is_changed else Binary(self.factor)

    def scaled(self, products: ct.Tile) -> ct.Tile:
        """What `Scores.of` starts from."""
        if self.is_plain:
            return products
        return products * (self.scale if self.softcap is None else self.scale / self.softcap)

    def slope(self, scores: ct.Tile, scaled: ct.Tile) -> ct.Tile:
        """How fast scores change with products, but for the factor `scale`, which could take float16 out of range."""
        slope = ct.derivative(scores, scaled)
        return slope if self.softcap is None or self.ends_scaled else slope * (1 / self.softcap)

    def sink(self, heads: Any) -> Any:
        """As `Scores.of` would give it."""
        return ct.gather(self.sinks, heads).astype(ct.float32) * (LOG2_E / self.factor)

    def with_sinks(self, heads: Any, base: ct.Tile, total: ct.Tile) -> tuple[ct.Tile, ct.Tile, Any]:
        """The base and the total of finished rows once they have met their sinks, and what their weights shrink by."""
        if self.sinks is None:
            return base, total, 1.0
        sink, exponents = self.sink(heads), self.exponents
        moved = ct.maximum(ct.maximum(base, exponents.base_for(sink)), LOWEST)
        shrink = exponents.ratio(base - moved)
        return moved, total * shrink + exp2(exponents.bits(sink, moved)), shrink

    def level(self, queries: Any, keys: Any) -> Any:
        """The key that is level with query 0, given how many there are of each."""
        return keys - queries if self.at_end else 0

    def keys_seen(self, first: Any, last: Any, keys: Any) -> tuple[Any, Any]:
        """The span of keys that the queries level with keys `first` to `last` can see."""
        start, stop = 0, keys
        if self.window is not None:
            start, stop = max(first - self.window + 1, 0), min(stop, last + self.window)
        return start, min(stop, last + 1) if self.causal else stop

    def queries_seeing(self, first: Any, last: Any, queries: Any) -> tuple[Any, Any]:
        """The span of queries that can see the keys level with queries `first` to `last`."""
        start, stop = 0, queries
        if self.window is not None:
            start, stop = max(first - self.window + 1, 0), min(stop, last + self.window)
        return max(first, 0) if self.causal else start, stop


@dataclasses.dataclass(frozen=True)
class Scores:
    """One tile of scores. Its coordinates broadcast against it, whichever way round it lies.

    Attributes:
        first_key: Where the tile starts; `keys` count from there.
        key_count: Of the whole sequence.
        level: See `Scoring.level`.
    """

    scoring: Scoring
    function: ScoreFunction | None
    batch: Any
    heads: Any
    queries: ct.Tile
    first_key: Any
    keys: ct.Tile
    key_count: Any
    level: Any

    def of(self, scaled: ct.Tile) -> ct.Tile:
        how, scores = self.scoring, scaled
        if how.softcap is not None:
            mode = ct.RoundingMode.FULL if how.is_precise else ct.RoundingMode.APPROX
            scores = ct.tanh(scaled, rounding_mode=mode)
            scores = scores if how.ends_scaled else scores * how.softcap
        if self.function is None:
            return scores
        extras = tuple(received(x) for x in ct.static_iter(how.extras))
        place = self.batch, self.heads, self.queries, self.first_key + self.keys
        changed = ct.elementwise(self.function, scores, *place, *extras)
        return ct.broadcast_to(ct.astype(changed, ct.float32), scaled.shape)

    def visible(self, scores: ct.Tile) -> ct.Tile:
        """Hides the keys that lie past the end, in the future or outside the window."""
        diagonal = self.queries + (self.level - self.first_key)
        end = self.key_count - self.first_key
        if self.scoring.causal or self.scoring.window is not None:
            end = ct.minimum(end, diagonal + (1 if self.scoring.causal else self.scoring.window))
        visible = self.keys < end
        if self.scoring.window is not None:
            visible = visible & (diagonal - self.scoring.window < self.keys)
        return ct.where(visible, scores, -math.inf)
