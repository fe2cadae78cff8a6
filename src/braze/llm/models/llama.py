"""Llama, and the models that share its architecture."""

from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import ModelConfig


class Llama(Decoder[ModelConfig]):
    architectures = ("LlamaForCausalLM",)
