"""Qwen2 and Qwen2.5: biases on queries, keys and values, and optional windows in later layers."""

from pydantic import NonNegativeInt, PositiveInt

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import WindowedConfig


class QwenConfig(WindowedConfig):
    num_key_value_heads: PositiveInt = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: NonNegativeInt = 28

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


class Qwen2Config(QwenConfig):
    @property
    def qkv_bias(self) -> bool:
        return True

    @property
    def output_bias(self) -> bool:
        return False


class Qwen2(Decoder[Qwen2Config]):
    architectures = ("Qwen2ForCausalLM",)
    config_type = Qwen2Config
