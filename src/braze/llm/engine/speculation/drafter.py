"""What a draft model and an MTP head have in common: a runner, which draws a token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from braze.llm.engine.plan import Admission, Chunk, StepPlan
from braze.llm.engine.runner import Runner
from braze.llm.engine.sequence import Sequence
from braze.llm.engine.speculation.draft import Draft
from braze.llm.engine.warm_up import warm_up
from braze.llm.sampling.constraints import mask_words
from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.sampler import SamplingSpec
from braze.ops import checks


class Guess(NamedTuple):
    token: int
    confidence: float  # its probability, as the drafter sees it


class Drafter(ABC):
    """It draws with the sequence's own noise, so where it agrees on the odds it draws the same."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may be padded differently."""
        self._runner, self._own_vocab_size = runner, runner.logits.shape[1]
        self._vocab_size = vocab_size
        self.is_replay = False  # of its latest step

    @abstractmethod
    def guess(self, drafts: list[Draft]) -> dict[Draft, Guess]:
        """In one step, the next token of those of `drafts` that it can go on with."""

    @abstractmethod
    def follow(self, chunks: Mapping[Sequence, Chunk]) -> None:
        """Called after each of the target's steps, once the sequences have their tokens."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...

    def drop_graphs(self) -> None:
        self._runner.drop_graphs()

    def warm_up(self, tokens: int) -> None:
        """Launch every kernel once."""
        warm_up(self._runner, with_adapters=False)
        sampling = SamplingSpec.of(SamplingParams(seed=0), 0, 1)
        pages = [(pool, 0, 0) for pool in range(len(self._runner.pages))]
        mask = b"\xff" * 4 * mask_words(self._own_vocab_size)
        for token_ids, allowed in (([0] * tokens, mask), ([0], None)):
            chunk = Chunk(0, 0, token_ids, "sample", pages, Admission(sampling), allowed=allowed)
            self._runner.run(StepPlan([chunk]))

    def _admission(self, sequence: Sequence, shift: int = 0) -> Admission:
        """For a runner whose positions are `shift` behind. Penalties could not be taken back."""
        sampling, size = sequence.sampling, self._own_vocab_size
        own = replace(
            sampling,
            repetition_penalty=1.0,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            logit_bias={token: x for token, x in sampling.logit_bias.items() if token < size},
            logprobs=None,
            prompt_length=sampling.prompt_length - shift,
        )
        return Admission(own)

    def _run(self, chunks: Mapping[Draft, Chunk]) -> dict[Draft, Guess]:
        """Those that draw come first."""
        if not chunks:
            return {}
        size = 4 * mask_words(self._own_vocab_size)
        for draft, chunk in chunks.items():
            if chunk.draws and draft.lookahead and (mask := draft.lookahead.mask):
                chunk.allowed = mask[:size].ljust(size, b"\0")
        with checks.trusted_indices():
            result = self._runner.run(StepPlan(list(chunks.values())))
        self.is_replay = result.is_replay
        guesses, row = {}, -1
        for (draft, chunk), outcome in zip(chunks.items(), result.chunks, strict=False):
            row += chunk.draws
            if outcome.token is not None and outcome.token < self._vocab_size:
                logits = self._runner.logits[row]
                if temperature := draft.sequence.sampling.temperature:
                    logits = logits / temperature
                guesses[draft] = Guess(outcome.token, float(logits.softmax(0)[outcome.token]))
        return guesses
