"""The all-reduce through shared memory, and the protocol that its ranks keep to.

A message goes in pieces, one a round. A rank copies its piece to its slot, releases the round's
number, acquires that of every other rank, and sums all slots in the order of the ranks. Rounds
alternate between two sets of slots: a rank that has seen everyone post round n + 1 knows that
nobody still reads round n.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import torch
from torch import Tensor

from braze.backends.base.calls import Call

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# A piece this small is still in cache when its sum is written over it.
_CACHED_BYTES = 256 << 10

Phase = Literal["both", "post", "collect"]
"""A message of one piece can be posted first, and collected after other work."""


class Word(IntEnum):
    """A rank's int64 words. Those that waiting ranks spin on have cache lines to themselves."""

    ROUND = 0  # The latest that it posted.
    SIGNATURE = 1  # Of its message: one word for even rounds, then one for odd.
    FAILURE = 16  # Once set, it takes no further part.
    GONE = 17  # Set by whoever finds that its process has ended.
    COUNT = 32


class Failure(IntEnum):
    """A failure word is one of these, plus `BLAME` times the rank at fault."""

    SILENT = 1
    GONE = 2
    MISMATCH = 3
    ABORTED = 4


BLAME = 8


@dataclass(frozen=True)
class AllReduce(Call):
    """`residual + scale * norm(sum)`, of `x` [rows, width] summed over the ranks.

    `control` is [ranks, Word.COUNT], and `slots` is [2, ranks, capacity] in the dtype of `x`. A
    rank yields its core after `spins` looks. Unless `wide`, each addition is rounded to that
    dtype. The output may be `x` or `residual`; after a failure, it means nothing.
    """

    x: Tensor
    control: Tensor
    slots: Tensor
    rank: int
    timeout: float
    spins: int
    wide: bool
    phase: Phase
    norm_gain: Tensor | None
    norm_eps: float
    scale: float
    residual: Tensor | None

    @property
    def piece(self) -> tuple[int, int]:
        """The most rows and columns that go in a round."""
        capacity = self.slots.shape[2]
        if self.phase == "both":
            capacity = min(capacity, _CACHED_BYTES // self.x.dtype.itemsize)
        columns = max(min(self.x.shape[1], capacity), 1)
        return capacity // columns, columns

    @property
    def signature(self) -> int:
        """Equal on ranks that agree on the message's size and dtype."""
        return self.x.numel() * len(DTYPES) + DTYPES.index(self.x.dtype)
