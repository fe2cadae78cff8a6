"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import WindowedConfig


class MistralConfig(WindowedConfig):
    num_key_value_heads: PositiveInt = 8
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    architectures = ("MistralForCausalLM",)
    config_type = MistralConfig
