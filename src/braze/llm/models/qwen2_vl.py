"""Qwen2-VL: Qwen2 with M-RoPE, and with images' embeddings in place of some tokens'."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator

from braze import ops
from braze.llm.images import Vision
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mrope import MRope
from braze.llm.layers.rope import Rope
from braze.llm.limits import MAX_STEP_TOKENS
from braze.llm.models.decoder import Decoder
from braze.llm.models.qwen2 import Qwen2Config
from braze.llm.sources.config import Positive


class Qwen2VlConfig(Qwen2Config):
    default_rope_theta = 1e6

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: NonNegativeInt = 80
    image_token_id: NonNegativeInt = 151_655
    vision_config: dict[str, Any]

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        if sum(self.rope.mrope_section) != self.head_dim // 2:
            raise ValueError(
                f"mrope_section {list(self.rope.mrope_section)} must add up to "
                f"{self.head_dim // 2}, half of a head"
            )
        if self.image_token_id >= self.vocab_size:
            raise ValueError(f"image_token_id {self.image_token_id} is outside the vocabulary")
        return self


class Qwen2Vl(Decoder[Qwen2VlConfig]):
    architectures = ("Qwen2VLForConditionalGeneration",)
    config_type = Qwen2VlConfig

    def __init__(self, config: Qwen2VlConfig, weights: WeightLoader, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        # Each row of a step has a token's embedding and an image's, and picks one. So a graph
        # can replay any step.
        shape = 2 * MAX_STEP_TOKENS, config.hidden_size
        self._candidates = torch.empty(shape, dtype=torch.float32, device=weights.device)
        self._token_rows = torch.arange(MAX_STEP_TOKENS, device=weights.device)
        self._picks = self._token_rows.clone()

    @classmethod
    def load_vision(cls, config: Qwen2VlConfig, weights: WeightLoader) -> Vision:
        from braze.llm.models.qwen2_vl_tower import Tower  # It imports transformers.

        return Tower(config.vision_config, config.image_token_id, config.hidden_size, weights)

    def load_ropes(self, device: torch.device, length: int) -> list[Rope]:
        return [MRope(self.config.rope, self.config.head_dim, device)]

    def prepare(self, spans: Sequence[Span]) -> None:
        super().prepare(spans)
        self._picks.copy_(self._token_rows)
        row = 0
        for span in spans:
            for offset, embeddings in span.embeddings:
                rows = slice(row + offset, row + offset + len(embeddings))
                self._candidates[MAX_STEP_TOKENS:][rows] = embeddings
                self._picks[rows] += MAX_STEP_TOKENS
            row += len(span.token_ids)

    def embed(self, batch: Batch, hidden: torch.Tensor) -> None:
        super().embed(batch, self._candidates[: len(hidden)])
        ops.embedding(self._picks[: len(hidden)], self._candidates, out=hidden)
