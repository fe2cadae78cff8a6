"""Llama, and the models that share its architecture."""

from braze.llm.config import ModelConfig
from braze.llm.models.decoder import Decoder


class Llama(Decoder[ModelConfig]):
    architectures = ("LlamaForCausalLM",)
