"""What a class of models declares of its attention."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from transformers import PreTrainedModel

from hocket.torch._library import constant


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _supports_sdpa(config: type) -> bool:
    models = (model for model in _descendants(PreTrainedModel) if model.config_class in config.__mro__)
    return any(model._supports_sdpa and model._can_set_attn_implementation() for model in models)


@constant
def expects_bools(config: type) -> bool:
    """Whether models of such a configuration take the masks of "sdpa". Others know only the numbers of "eager"."""
    return _supports_sdpa(config)


def _refuse(owner: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'{owner} computes attention by itself, so it cannot take "hocket"; use "eager", or name the other parts of a '
        'model, as in attn_implementation={"text_config": "hocket"}'
    )


def _check(model: Any) -> None:
    kind: Any = next(x for x in type(model).__mro__ if x.__module__.startswith("transformers"))
    if kind is not PreTrainedModel and not kind._can_set_attn_implementation():
        _refuse(type(model).__name__)
    for name, table in vars(sys.modules[kind.__module__]).items():
        if name.endswith("ATTENTION_CLASSES"):  # from which some of its layers pick a class by the name
            table["hocket"] = functools.partial(_refuse, f"A layer of {type(model).__name__}")


def refusing_own_attention(choose: Callable[..., str]) -> Callable[..., str]:
    """Transformers lets any model take a registered name, even one that would never call the function."""

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention in ("hocket", "paged|hocket"):
            _check(model)
        return choose(model, requested_attention, *args, **kwargs)

    return get_correct_attn_implementation
