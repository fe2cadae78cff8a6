"""What a layer asks of the cache."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from braze import settings
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.runtime.arithmetic import cdiv

PAGE_SIZE = 32  # tokens


class CacheSize(NamedTuple):
    tokens: int  # in whole pages; one sequence of this length always fits
    states: int  # of recurrent layers: those of running sequences, and snapshots


@dataclass(frozen=True)
class Retention:
    """Which pages of a sequence a layer needs. Layers that agree share a pool and a page table.

    Page `i` stands for the tokens from `i * PAGE_SIZE` on. A recurrent layer's page holds the
    state after the last of them that has been computed, so a full page is a snapshot.
    """

    window: int | None = None
    is_recurrent: bool = False

    @property
    def keeps_all(self) -> bool:
        return self.window is None and not self.is_recurrent

    def reads(self, position: int) -> range:
        """The pages in which the token at `position` finds what came before it."""
        lookback = 1 if self.is_recurrent else position if self.window is None else self.window - 1
        return range(max(position - lookback, 0) // PAGE_SIZE, cdiv(position, PAGE_SIZE))

    def writes(self, start: int, end: int) -> range:
        """The pages that a step over the tokens `start:end` writes."""
        return range((end - 1 if self.is_recurrent else start) // PAGE_SIZE, cdiv(end, PAGE_SIZE))

    def pool_size(self, size: CacheSize) -> int:
        if self.is_recurrent:
            return size.states
        tokens = size.tokens
        if self.window is not None:
            tokens = min(
                tokens, MAX_STEP_SEQUENCES * (self.window + 2 * PAGE_SIZE) + MAX_STEP_TOKENS
            )
        return cdiv(tokens, PAGE_SIZE)


@dataclass(frozen=True)
class CacheSpec:
    """The tensors that one page holds for one layer, and how long the layer needs a page."""

    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    retention: Retention

    @classmethod
    def paged(cls, *shapes: tuple[int, ...], window: int | None = None) -> Self:
        """Tensors with an entry for each of `PAGE_SIZE` tokens: keys and values, or latents."""
        # With paging off, a sequence keeps one block from start to end.
        return cls(
            shapes, torch.float16, Retention(window if settings.current().paged_kv else None)
        )

    @classmethod
    def recurrent(cls, *shapes: tuple[int, ...]) -> Self:
        """A state whose size does not grow with the sequence."""
        return cls(shapes, torch.float32, Retention(is_recurrent=True))
