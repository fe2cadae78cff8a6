"""A step as plain data: what a runner is to do, and what came of it.

A plan holds only what is new. A runner remembers the rest of each sequence, under its slot.
"""

from typing import Literal

import torch
from msgspec import Struct

from braze.llm.images import ImageGrid
from braze.llm.sampling.logprobs import TopLogprobs
from braze.llm.sampling.sampler import SamplingSpec
from braze.llm.sources.adapter import Factors

Task = Literal["sample", "verify", "score", "pool", "prefill"]
"""What is wanted of a chunk: the next token; that, and one more for each draft that it confirms;
something of every token's logits; the last hidden states of a pooling model (which its network
gives as logits); or nothing yet."""


class Admission(Struct, array_like=True):
    """A sequence that takes a slot, at its first step or after pre-emption."""

    sampling: SamplingSpec
    history: list[int] = []  # its tokens before the chunk, if penalties need them
    images: list[ImageGrid] = []
    adapter: int = 0  # the number of its LoRA adapter, or 0 for none


class Chunk(Struct, array_like=True, omit_defaults=True):
    """Consecutive tokens of one sequence: part of a prompt, or the one last sampled and drafts."""

    slot: int
    start: int
    token_ids: list[int]
    task: Task
    new_pages: list[tuple[int, int, int]]  # (pool, index in its page table, page)
    admission: Admission | None = None
    embeddings: list[tuple[int, torch.Tensor]] = []  # of images, each from an offset on
    allowed: bytes | None = None  # to sample: a bit for each token that may be drawn
    next_token: int | None = None  # to score: with it, logprobs come back in place of logits
    pooled: int = 0  # to pool: how many of its last tokens' states are wanted
    drafts: list[bytes | None] = []  # to verify: its last tokens are drafts. `allowed` after each.
    states: tuple[int, int] | None = None  # recurrent pages to read and write, if not its table's

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def known_end(self) -> int:
        """Where its drafts begin."""
        return self.start + len(self.token_ids) - len(self.drafts)

    @property
    def has_masks(self) -> bool:
        return self.allowed is not None or any(self.drafts)

    @property
    def draws(self) -> int:
        """How many of its last tokens' logits a token is drawn from.

        To verify, that is all of them, so that steps with as many tokens share a graph.
        """
        return len(self.token_ids) if self.task == "verify" else int(self.task == "sample")

    @property
    def outputs(self) -> int:
        """How many of its last tokens need logits."""
        if self.task == "pool":
            return self.pooled
        return len(self.token_ids) if self.task == "score" else self.draws


class AdapterChange(Struct, array_like=True):
    """The LoRA adapters that a runner holds from this step on, by number. It drops all others."""

    kept: list[int]
    added: dict[int, Factors]


class StepPlan(Struct, array_like=True):
    chunks: list[Chunk]  # in the order of `Task`
    # The tokens and outputs of each replica in this step, if the replicas share out experts.
    replica_rows: tuple[tuple[int, int], ...] = ()
    adapters: AdapterChange | None = None

    @property
    def rows(self) -> tuple[int, int]:
        """Its tokens, and its outputs."""
        return sum(len(x.token_ids) for x in self.chunks), sum(x.outputs for x in self.chunks)


class ChunkResult(Struct, array_like=True):
    token: int | None = None
    logprobs: TopLogprobs | None = None
    logits: torch.Tensor | None = None
    is_finite: bool = True  # If not, the logits gave nothing.
    scores: list[TopLogprobs] | None = None  # of the token after each of the chunk's
    accepted: "list[ChunkResult]" = []  # what was drawn after each accepted draft


class StepResult(Struct, array_like=True):
    chunks: list[ChunkResult]  # for the plan's chunks up to the first "prefill"
    is_replay: bool = False  # If not, the step's time includes Python's for each operator.
