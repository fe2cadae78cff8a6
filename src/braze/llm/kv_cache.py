"""The memory that holds every sequence's keys and values, in pages."""

from typing import NamedTuple

import torch

from braze.llm.sources.config import ModelConfig
from braze.runtime.memory import allocate

PAGE_SIZE = 32  # tokens
_DTYPE = torch.float16


class LayerCache(NamedTuple):
    keys: torch.Tensor  # [pages, heads, head_dim, PAGE_SIZE]
    values: torch.Tensor  # [pages, heads, PAGE_SIZE, head_dim]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def bytes_per_token(config: ModelConfig) -> int:
    return config.num_hidden_layers * 2 * config.key_width * _DTYPE.itemsize


def allocate_cache(config: ModelConfig, pages: int, device: torch.device) -> list[LayerCache]:
    """A page's layers lie together, so the memory of pages never used is never touched."""
    heads, size = config.num_key_value_heads, config.head_dim
    memory = allocate((pages, config.num_hidden_layers, 2, heads, PAGE_SIZE * size), _DTYPE, device)
    return [
        LayerCache(
            keys=layer[:, 0].view(pages, heads, size, PAGE_SIZE),
            values=layer[:, 1].view(pages, heads, PAGE_SIZE, size),
        )
        for layer in memory.unbind(1)
    ]
