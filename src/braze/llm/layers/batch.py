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
    # Like `positions` and `query_starts`, for `output_rows`: the last few tokens of each sequence
    output_positions: torch.Tensor | None = None
    output_starts: torch.Tensor | None = None

    def only_outputs(self) -> "Batch":
        """The step of `output_rows` alone, for layers that read a cache but write none."""
        positions, starts = self.output_positions, self.output_starts
        assert positions is not None
        assert starts is not None
        return self._replace(positions=positions, query_starts=starts, output_rows=None)


class Span(NamedTuple):
    """One sequence's part of the step on the host, for what is prepared outside the graph."""

    start: int
    token_ids: list[int]
    images: Sequence[ImageGrid] = ()  # all of the sequence's
    embeddings: Sequence[tuple[int, torch.Tensor]] = ()  # replace tokens, from an offset on

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)
