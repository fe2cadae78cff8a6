"""Drafts from a smaller model with the same tokenizer."""

from collections.abc import Mapping

from braze.llm.cache.manager import CacheManager
from braze.llm.cache.sequence_cache import SequenceCache
from braze.llm.engine.plan import Chunk
from braze.llm.engine.runner import Runner
from braze.llm.engine.sequence import Sequence
from braze.llm.engine.speculation.draft import Draft, agreeing
from braze.llm.engine.speculation.drafter import Drafter, Guess
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS


class DraftModel(Drafter):
    """It has a cache of its own, and catches up with a sequence only when it is asked to draft."""

    def __init__(self, runner: Runner, vocab_size: int, cache: CacheManager, context: int) -> None:
        super().__init__(runner, vocab_size)
        self._manager, self._context = cache, context
        self._caches: dict[Sequence, SequenceCache] = {}
        # In this step: the tokens that a sequence had, and the drafts computed after them.
        self._computed: dict[Sequence, tuple[int, list[int]]] = {}
        self.warm_up(tokens=min(context, 2))

    def guess(self, drafts: list[Draft]) -> dict[Draft, Guess]:
        drafts = [each for each in drafts if each.position < self._context]
        if not drafts or not drafts[0].tokens:
            return self._run(self._catch_up(drafts))
        chunks = {}
        for draft in drafts:
            cache, start = self._caches[draft.sequence], draft.position - 1
            if cache.slot is not None and self._manager.reserve_drafts(cache, start + 1):
                tokens, pages = self._own(draft.tokens[-1:]), cache.take_new_pages()
                states = self._manager.draft_states(cache, start)
                chunks[draft] = Chunk(cache.slot, start, tokens, "sample", pages, states=states)
                self._computed[draft.sequence] = cache.length, draft.tokens[:]
        return self._run(chunks)

    def follow(self, chunks: Mapping[Sequence, Chunk]) -> None:
        for sequence, (start, drafts) in self._computed.items():
            end = start + agreeing(drafts, sequence.token_ids[start:-1])
            self._manager.accept(self._caches[sequence], start, end, is_whole=False)
        self._computed.clear()

    def forget(self, sequence: Sequence) -> None:
        self._computed.pop(sequence, None)
        if cache := self._caches.pop(sequence, None):
            self._manager.truncate(cache, 0)

    def clear(self) -> None:
        self._caches, self._computed = {}, {}
        self._manager.clear([])

    def _catch_up(self, drafts: list[Draft]) -> dict[Draft, Chunk]:
        """A long prompt takes several steps, so that the other sequences do not wait for it."""
        manager, chunks, budget = self._manager, {}, MAX_STEP_TOKENS
        for draft in sorted(drafts, key=self._lag):
            sequence = draft.sequence
            cache, known = self._caches[sequence], len(sequence.token_ids)
            is_new = cache.slot is None
            start = manager.match_prefix(cache) if is_new else cache.length
            end = manager.chunk_end(cache, start, min(start + budget, known))
            if end == start or not manager.reserve(cache, start, end):
                continue
            assert cache.slot is not None
            budget -= end - start
            chunks[draft] = Chunk(
                cache.slot,
                start,
                self._own(sequence.token_ids[start:end]),
                "sample" if end == known else "prefill",
                cache.take_new_pages(),
                self._admission(sequence) if is_new else None,
            )
        for draft, chunk in chunks.items():
            manager.commit(self._caches[draft.sequence], chunk.end)
            if chunk.task == "sample" and MAX_STEP_TOKENS - budget <= MAX_STEP_SEQUENCES:
                chunk.task = "verify"  # Such a step gets a graph.
        return dict(sorted(chunks.items(), key=lambda pair: not pair[1].draws))

    def _lag(self, draft: Draft) -> int:
        sequence = draft.sequence
        if sequence not in self._caches:  # It sees no image and no adapter.
            length = min(sequence.max_length, self._context)
            self._caches[sequence] = SequenceCache(
                sequence.token_ids, length, (), sequence.cache.salt
            )
        return len(sequence.token_ids) - self._caches[sequence].length

    def _own(self, token_ids: list[int]) -> list[int]:
        """The target's vocabulary may have a few more at its end."""
        return [each if each < self._own_vocab_size else 0 for each in token_ids]
