"""What Braze supplies to a model as attention, masks and cache, and a survey of how it uses them.

A short probe cannot see what a model does past its length. So the survey reads each mask over the
whole context, and shows the model a cache that claims to be full.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from braze.errors import ModelError
from braze.llm.models.transformers.model import TransformersModel

IMPLEMENTATION = "braze"

# What layers pass on to attention, though it has no bearing there. The mask decides the window.
_HARMLESS = {
    *("dropout", "is_causal", "sliding_window", "position_ids", "cache_position", "use_cache"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    "logits_to_keep",
}

Attend = Callable[[Tensor, Tensor, Tensor, object, dict[str, Any]], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


class AttentionLayer(NamedTuple):
    """One call of attention. They come in the same order in every step."""

    key_heads: int
    key_size: int
    value_size: int
    window: int | None
    scale: float | None
    soft_cap: float | None
    sinks: Tensor | None


class EmptyCache(transformers.Cache):
    """Hands a step's keys and values straight back, for our attention to store."""

    def __init__(self, length: int = 0) -> None:
        super().__init__(layers=[])
        self._length = length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **_kw: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0


def run_packed(
    model: TransformersModel,
    attend: Attend,
    cache: EmptyCache,
    token_ids: Tensor,
    positions: Tensor,
    rows: Tensor | None = None,
) -> Tensor:
    """The logits of tokens from any sequences, with `attend` as the only link among them."""
    token = _attend.set(attend)
    try:
        inputs = {model.cache_name: cache, "position_ids": positions[None].long()}
        return model(token_ids, rows, use_cache=True, **inputs)[0]
    finally:
        _attend.reset(token)


def survey(model: TransformersModel, token_ids: Tensor, context: int) -> list[AttentionLayer]:
    """The model's attention layers. Raises if paged attention cannot stand in for them."""
    positions = torch.arange(len(token_ids), device=model.device)
    empty = _Survey(context)
    logits = run_packed(model, empty.attend, empty, token_ids, positions)
    if not empty.found:
        raise ModelError("it does not use transformers' attention interface")
    # Latent attention expands what the cache gives, which cannot be tried at full length.
    if empty.alters_keys and model.module.is_remote_code():
        raise ModelError("its code alters keys between the cache and attention")
    full = _Survey(context, context - len(token_ids), stretches=not empty.alters_keys)
    late = run_packed(model, full.attend, full, token_ids, positions)
    if full.alters_keys != empty.alters_keys or not late.equal(logits):
        raise ModelError("it depends on the length of its cache, beside each token's position")
    return empty.found


class _Mask:
    """Stands in for a mask. A model that computes with it raises, and is not paged."""

    def __init__(self, mask_function: Any, attention_mask: Any = None, **facts: Any) -> None:
        self._allows, self._padding, self._device = mask_function, attention_mask, facts["device"]
        self.context = 0

    @cached_property
    def window(self) -> int | None:
        keys = torch.arange(self.context, device=self._device)
        zero, last = keys[:1], self.context - 1
        window = int(self._allows(zero, zero, keys[last:], keys).sum())
        queries = [0, last, *(1 << power for power in range(last.bit_length()))]
        is_plain = all(
            self._allows(zero, zero, keys[at, None], keys).equal(
                (keys <= at) & (keys > at - window)
            )
            for at in queries
        )
        if not is_plain or not (self._padding is None or self._padding.all()):
            raise ModelError("its mask is neither causal nor a sliding window")
        return window if window < self.context else None


class _Survey(EmptyCache):
    """If it `stretches`, it gives stand-ins for keys that are as long as it claims to be."""

    def __init__(self, context: int, length: int = 0, *, stretches: bool = False) -> None:
        super().__init__(length)
        self._context, self._stretches = context, stretches
        self._given: list[tuple[Tensor, Tensor]] = []  # each with what it stands for
        self.found: list[AttentionLayer] = []
        self.alters_keys = False

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **_kw: Any) -> Any:
        for x in (key_states, value_states):
            given = x[:, :, :1].expand(-1, -1, self._context, -1) if self._stretches else x
            self._given.append((given, x))
        return self._given[-2][0], self._given[-1][0]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: object, options: dict[str, Any]
    ) -> Tensor:
        originals = [next((x for y, x in self._given if y is each), None) for each in (key, value)]
        if originals[0] is None or originals[1] is None:
            self.alters_keys = True
        else:
            key, value = originals[0], originals[1]
        if not isinstance(mask, _Mask):
            raise ModelError("it makes a mask or a bias of its own")
        if not query.shape[::2] == key.shape[::2] == value.shape[::2] or len(query) != 1:
            raise ModelError("its attention is not among the tokens of the sequence")
        given = {name: x for name, x in options.items() if x is not None and name not in _HARMLESS}
        scale, cap, sinks = (given.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        if given:
            raise ModelError(f"its attention takes {', '.join(given)}")
        mask.context = self._context
        sizes = key.shape[1], key.shape[3], value.shape[3]
        self.found.append(AttentionLayer(*sizes, mask.window, scale, cap, sinks))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).contiguous()


def _attention(
    _module: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(query, key, value, attention_mask, options), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _Mask)
