"""What a model is told of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from braze.llm.images import ImageGrid


class Batch(NamedTuple):
    """The step on the device. Tokens are packed, one sequence after another."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    query_starts: torch.Tensor  # [sequences + 1]: the row at which each begins
    context_lengths: torch.Tensor  # [sequences], with the step's own tokens
    output_rows: torch.Tensor | None  # the tokens whose logits are wanted; None for all


class Span(NamedTuple):
    """One sequence's part of the step on the host, for what is prepared outside the graph."""

    start: int
    token_ids: list[int]
    images: Sequence[ImageGrid] = ()  # all of the sequence's
    embeddings: Sequence[tuple[int, torch.Tensor]] = ()  # replace tokens, from an offset on

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)
