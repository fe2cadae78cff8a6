"""Decides what each step computes: continuous batching with chunked prefill."""

from typing import NamedTuple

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
    advances. A sequence that lost its pages keeps its tokens, and computes them again.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        # Any thread may append. Only the stepping thread removes.
        self.queue: list[Sequence] = []

    def schedule(self) -> list[Chunk]:
        """The next step's work. Only the last chunk can stop short of its sequence's end."""
        chunks: list[Chunk] = []
        budget = MAX_STEP_TOKENS
        while budget and len(chunks) < min(len(self.queue), MAX_STEP_SEQUENCES):
            place = len(chunks)
            sequence = self.queue[place]
            if sequence.finish_reason:
                self.retire(sequence)
                continue
            if not self._find_room(sequence, place):
                break
            start = sequence.computed
            end = min(len(sequence.token_ids), start + budget)
            chunks.append(Chunk(sequence, start, end))
            budget -= end - start
        return chunks

    def retire(self, sequence: Sequence) -> None:
        self.pool.release(sequence)
        self.queue.remove(sequence)

    def _find_room(self, sequence: Sequence, place: int) -> bool:
        if not sequence.pages:
            # Leave a page for each one ahead, or the newcomer would be pre-empted at once.
            return self.pool.reserve(sequence, spare=place)
        while not self.pool.reserve(sequence):
            newest = next(other for other in reversed(self.queue) if other.pages)
            if newest is sequence:
                return False
            self.pool.release(newest)
        return True
