"""Calling a loaded model."""

import inspect
from typing import Any

import torch
from torch import Tensor

from braze.llm.models.transformers.hub_kernels import no_hub_kernels
from braze.llm.models.transformers.kernels import Kernels

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"


class TransformersModel:
    """A model of transformers whose weights are loaded. It takes one row of tokens."""

    def __init__(self, module: Any, device: torch.device, vocab_size: int) -> None:
        self.module, self.device, self.vocab_size = module, device, vocab_size
        parameters = inspect.signature(module.forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in parameters), "cache")
        self._selects_rows = "logits_to_keep" in parameters

    def use_attention(self, name: str) -> None:
        for module in self.module.modules():  # A part may have a copy of the config.
            if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
                config._attn_implementation = name  # type: ignore[union-attr]

    def __call__(
        self, token_ids: Tensor, rows: Tensor | None = None, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """The logits of `rows`, or of all, and the cache that the model gives back."""
        if rows is not None and self._selects_rows:
            inputs["logits_to_keep"], rows = rows, None
        with Kernels(), no_hub_kernels():
            output = self.module(input_ids=token_ids[None].long(), **inputs)
        logits = output.logits[0] if rows is None else output.logits[0, rows]
        return logits.float(), getattr(output, self.cache_name, None)

    def plain(self, token_ids: Tensor, **inputs: Any) -> Tensor:
        """The logits of a whole sequence, with no cache."""
        mask = torch.ones_like(token_ids)[None]
        return self(token_ids, attention_mask=mask, use_cache=False, **inputs)[0]
