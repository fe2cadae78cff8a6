"""SmolLM3: Llama, with no rotary embedding in some layers."""

from typing import Self

from pydantic import PositiveInt, model_validator

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import WindowedConfig


class SmolLm3Config(WindowedConfig):
    default_rope_theta = 2e6

    num_key_value_heads: PositiveInt = 4
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    no_rope_layers: tuple[bool, ...] | None = None  # Despite its name: whether each layer has rope.
    no_rope_layer_interval: PositiveInt = 4

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        count = self.num_hidden_layers
        if self.no_rope_layers is not None and len(self.no_rope_layers) < count:
            raise ValueError(f"no_rope_layers must have a number for each of {count} layers")
        return self

    def has_rope(self, layer: int) -> bool:
        listed = self.no_rope_layers
        return (layer + 1) % self.no_rope_layer_interval != 0 if listed is None else listed[layer]

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)


class SmolLm3(Decoder[SmolLm3Config]):
    architectures = ("SmolLM3ForCausalLM",)
    config_type = SmolLm3Config
