"""Decides what each step computes: continuous batching with chunked prefill."""

from typing import NamedTuple

from braze.llm.kv_cache import PAGE_SIZE
from braze.llm.page_pool import PagePool
from braze.llm.sequence import Sequence

MAX_STEP_TOKENS = 512
MAX_STEP_SEQUENCES = 64


class Chunk(NamedTuple):
    """The tokens `start:end` of a sequence: part of a prompt, or the one last sampled."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """First come, first served.

    The sequences that hold pages are always the front of the queue, and one that needs a page
    takes it from those behind it. The cache holds any one sequence, so the oldest always
    advances. A sequence that lost its pages keeps its tokens, and computes again whatever
    the prefix cache no longer has.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        # Any thread may append. Only the stepping thread removes.
        self.queue: list[Sequence] = []
        self.preemptions = 0

    def schedule(self, most: int = MAX_STEP_SEQUENCES) -> list[Chunk]:
        """The next step's work, for up to `most` sequences. Only the last chunk can stop short."""
        chunks: list[Chunk] = []
        budget, place = MAX_STEP_TOKENS, 0
        while budget and len(chunks) < most and place < len(self.queue):
            sequence = self.queue[place]
            if sequence.finish_reason:
                self.retire(sequence)
                continue
            if not self._find_room(sequence, place):
                break
            place += 1
            if sequence.computed == len(sequence.token_ids):
                continue  # Its next token is still on its way through a pipeline.
            start = sequence.computed
            end = min(len(sequence.token_ids), start + budget)
            chunks.append(Chunk(sequence, start, end))
            budget -= end - start
            if start // PAGE_SIZE < end // PAGE_SIZE:
                self.pool.publish(sequence, start, end)
        return chunks

    def retire(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        self.queue.remove(sequence)

    def sweep(self) -> None:
        """Retire what was cancelled, even far back in the queue."""
        for sequence in [each for each in self.queue if each.finish_reason]:
            self.retire(sequence)

    def _find_room(self, sequence: Sequence, place: int) -> bool:
        if not sequence.pages:
            # Leave a page for each one ahead, or the newcomer would be pre-empted at once.
            admitted = self.pool.reserve(sequence, spare=place)
            if admitted and sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            return admitted
        while not self.pool.reserve(sequence):
            newest = next(other for other in reversed(self.queue) if other.pages)
            if newest is sequence:
                return False
            self.preemptions += not newest.finish_reason
            self.pool.release(newest)
        return True
