"""Drafts from the checkpoint's own head for multi-token prediction."""

from collections.abc import Mapping

import torch

from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.engine.plan import Chunk, StepPlan
from braze.llm.engine.runner import Runner
from braze.llm.engine.sequence import Sequence
from braze.llm.engine.speculation.draft import Draft
from braze.llm.engine.speculation.drafter import Drafter, Guess
from braze.ops import checks
from braze.runtime.arithmetic import cdiv


class MtpDrafter(Drafter):
    """The head's keys lie under the target's page numbers, so a shared prefix brings them along.

    It follows every step of the target, since it needs that step's hidden states. The last key of
    a shared page has seen the first owner's next token, which can only cost a draft.
    """

    def __init__(
        self, runner: Runner, pool: int, target_states: torch.Tensor, own_states: torch.Tensor
    ) -> None:
        """`pool` is the number of the target's pool that keeps all pages."""
        super().__init__(runner, runner.logits.shape[1])
        self._pool, self._target_states, self._own_states = pool, target_states, own_states
        self._states: dict[Sequence, torch.Tensor] = {}  # from which its last token was drawn
        self._draft_states: dict[Draft, torch.Tensor] = {}
        self.warm_up(tokens=1)

    def guess(self, drafts: list[Draft]) -> dict[Draft, Guess]:
        chunks = {}
        for draft in drafts:
            sequence, start = draft.sequence, draft.position - 2
            if sequence in self._states and start // PAGE_SIZE in sequence.cache.tables[self._pool]:
                state = self._draft_states[draft] if draft.tokens else self._states[sequence]
                token = (draft.tokens or sequence.token_ids)[-1]
                chunks[draft] = self._chunk(sequence, start, [token], state)
                chunks[draft].task = "sample"
        guesses = self._run(chunks)
        self._draft_states = {
            each: self._own_states[n, None].clone() for n, each in enumerate(chunks)
        }
        return guesses

    def follow(self, chunks: Mapping[Sequence, Chunk]) -> None:
        own, row = [], 0
        for sequence, chunk in chunks.items():
            token_ids = sequence.token_ids[chunk.start + 1 : chunk.end + 1]
            states = self._target_states[row : row + len(token_ids)]
            row += len(chunk.token_ids)
            if token_ids:
                own.append(self._chunk(sequence, chunk.start, token_ids, states))
                self._states[sequence] = states[-1:].clone()
                if chunk.admission is not None:
                    table = sequence.cache.tables[self._pool]
                    own[-1].admission = self._admission(sequence, shift=1)
                    own[-1].new_pages = [(0, *entry) for entry in table.items()]
        if own:
            with checks.trusted_indices():
                self._runner.run(StepPlan(own))

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def clear(self) -> None:
        self._states = {}

    def _chunk(
        self, sequence: Sequence, start: int, token_ids: list[int], states: torch.Tensor
    ) -> Chunk:
        slot, table = sequence.cache.slot, sequence.cache.tables[self._pool]
        assert slot is not None
        indices = range(start // PAGE_SIZE, cdiv(start + len(token_ids), PAGE_SIZE))
        pages = [(0, index, table[index]) for index in indices]
        return Chunk(slot, start, token_ids, "prefill", pages, embeddings=[(0, states)])
