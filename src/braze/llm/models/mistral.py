"""Mistral: Llama with a sliding window."""

from pydantic import PositiveInt

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import WindowedConfig


class MistralConfig(WindowedConfig):
    sliding_window: PositiveInt | None = 4096


class Mistral(Decoder[MistralConfig]):
    architectures = ("MistralForCausalLM",)
    config_type = MistralConfig
