"""Ministral 3, and the language model of Mistral Small 3: queries may lengthen with position."""

from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import FiniteFloat

from braze.llm.layers.attention import Attention
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.rope import Rope, RopeTables
from braze.llm.models.decoder import Decoder
from braze.llm.models.mistral import MistralConfig
from braze.llm.sources.config import RopeConfig
from braze.llm.sources.rope_config import section

_BETA = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


class Ministral3Config(MistralConfig):
    # A mistral3 checkpoint may hold any language model. These are the two that we know.
    model_type: Literal["ministral3", "mistral"] = "mistral"
    llama_4_scaling_beta: FiniteFloat = 0.0

    @classmethod
    def rewrite(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("model_type") != "ministral3":
            return fields | {_BETA: 0.0}
        defaults = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
        name = "rope_scaling" if section(fields, "rope_scaling") else "rope_parameters"
        rope = dict(section(fields, name) or _DEFAULT_ROPE)
        rope.pop("max_position_embeddings", None)  # a copy of the model's
        # A scaling that is added to the model's own settings keeps their beta.
        beta = rope.pop(_BETA, section(fields, "rope_parameters").get(_BETA))
        return defaults | fields | {name: rope, _BETA: beta}


class QueryRope(RopeTables):
    """Lengthens queries a little with each multiple of the original context that they pass."""

    def __init__(
        self, rope: RopeConfig, rotary_dim: int, length: int, device: torch.device, beta: float
    ) -> None:
        super().__init__(rope, rotary_dim, length, device)
        self._beta = beta

    def amplitudes(self, positions: torch.Tensor) -> torch.Tensor:
        contexts = (positions / self.config.original_max_position_embeddings).floor()
        return (1 + self._beta * contexts.log1p()) * super().amplitudes(positions)


class Ministral3(Decoder[Ministral3Config]):
    architectures = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    config_type = Ministral3Config
    unused_weights = ("vision_tower.", "multi_modal_projector.")

    def load_ropes(self, device: torch.device, length: int) -> list[Rope]:
        config, ropes = self.config, super().load_ropes(device, length)
        if beta := config.llama_4_scaling_beta:
            ropes.append(QueryRope(config.rope, config.head_dim, length, device, beta))
        return ropes

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        query_rope = self.ropes[1] if self.config.llama_4_scaling_beta else None
        return replace(super().load_attention(weights, index), query_rope=query_rope)
