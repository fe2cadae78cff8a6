"""Which pages of the KV cache belong to which sequence."""

from braze.llm.kv_cache import PAGE_SIZE, pages_for
from braze.llm.sequence import Sequence

_FREE, _USED = 0, 1


class PagePool:
    """Hands out the lowest free pages, which keeps the cache's resident memory small.

    With `paged` off, a sequence gets one contiguous run that covers the longest it can grow.
    """

    def __init__(self, pages: int, *, paged: bool) -> None:
        self._paged = paged
        self._states = bytearray(pages)

    @property
    def free(self) -> int:
        return self._states.count(_FREE)

    def reserve(self, sequence: Sequence, *, spare: int = 0) -> bool:
        """Give every token of `sequence` a slot, unless fewer than `spare` pages would be left."""
        if len(sequence.token_ids) <= len(sequence.pages) * PAGE_SIZE:
            return True
        pages = self._find_any(sequence, spare) if self._paged else self._find_run(sequence)
        for page in pages:
            self._states[page] = _USED
        sequence.pages += pages
        return bool(pages)

    def release(self, sequence: Sequence) -> None:
        """Take back the pages of `sequence`, and with them all that it had computed."""
        for page in sequence.pages:
            self._states[page] = _FREE
        sequence.pages, sequence.computed = [], 0

    def release_all(self, sequences: list[Sequence]) -> None:
        """Start afresh, trusting nothing about the present state."""
        for sequence in sequences:
            sequence.pages, sequence.computed = [], 0
        self._states = bytearray(len(self._states))

    def _find_any(self, sequence: Sequence, spare: int) -> list[int]:
        count = pages_for(len(sequence.token_ids)) - len(sequence.pages)
        if self.free < count + spare:
            return []
        pages = [self._states.find(_FREE)]
        while len(pages) < count:
            pages.append(self._states.find(_FREE, pages[-1] + 1))
        return pages

    def _find_run(self, sequence: Sequence) -> list[int]:
        count = pages_for(sequence.max_length)
        first = self._states.find(bytes([_FREE]) * count)
        return list(range(first, first + count)) if first >= 0 else []
