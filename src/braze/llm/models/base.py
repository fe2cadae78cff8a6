"""What the engine asks of a family of models."""

from typing import ClassVar, Protocol

import torch

from braze.llm.batch import Batch
from braze.llm.config import ModelConfig
from braze.llm.kv_cache import LayerCache
from braze.llm.weights import WeightLoader


class Model(Protocol):
    architecture: ClassVar[str]  # as config.json names it
    config_type: ClassVar[type[ModelConfig]]

    config: ModelConfig
    weight_bytes: int  # packed bytes that one decode step reads

    def __init__(self, config: ModelConfig, weights: WeightLoader, max_model_len: int) -> None: ...

    def cover(self, length: int) -> None:
        """Get ready for positions below `length`. Runs before each step, outside its graph."""

    def forward(self, batch: Batch, cache: list[LayerCache], logits: torch.Tensor) -> None:
        """Extend the cache, and write the logits of `batch.output_rows`.

        This is recorded and replayed, so it may use only `braze.ops` and views.
        """
