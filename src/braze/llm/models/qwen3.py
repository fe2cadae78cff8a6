"""Qwen3: each head's query and key are normalised."""

from pydantic import PositiveInt

from braze.llm.models.decoder import Decoder
from braze.llm.models.qwen2 import QwenConfig


class Qwen3Config(QwenConfig):
    has_head_norms = True

    head_dim: PositiveInt = 128


class Qwen3(Decoder[Qwen3Config]):
    architectures = ("Qwen3ForCausalLM",)
    config_type = Qwen3Config
