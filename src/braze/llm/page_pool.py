"""Which pages of the KV cache belong to which sequence, and which prefixes they hold."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from braze.llm.kv_cache import PAGE_SIZE, pages_for
from braze.llm.sequence import Sequence

_EMPTY, _TAKEN = 0, 1


class PagePool:
    """Hands out the lowest empty pages, which keeps the cache's resident memory small.

    A full page is published under a hash of all tokens up to its end. Sequences that start alike
    share it, and when none does it stays, idle, until its room is needed. Past the first
    `cached_pages`, memory that was never touched is not spent on keeping idle pages; with 0,
    nothing is published.

    With `paged` off, a sequence gets one contiguous run that covers the longest it can grow.
    """

    def __init__(self, pages: int, *, paged: bool, cached_pages: int = 0) -> None:
        self.size = pages
        self._paged = paged
        self._caches = paged and cached_pages > 0
        self._affordable = cached_pages  # Using a page below this costs no more memory.
        self.release_all([])

    @property
    def free(self) -> int:
        """How many pages no sequence holds."""
        return self.size - len(self._holders)

    def reserve(self, sequence: Sequence, *, spare: int = 0) -> bool:
        """Give every token of `sequence` a slot, unless fewer than `spare` pages would be left.

        A sequence with no pages yet starts from its longest published prefix.
        """
        if len(sequence.token_ids) <= len(sequence.pages) * PAGE_SIZE:
            return True
        if not self._paged:
            return self._reserve_run(sequence)
        shared = [] if sequence.pages else self._published_prefix(sequence)
        count = pages_for(len(sequence.token_ids)) - len(sequence.pages) - len(shared)
        if self.free < count + sum(page in self._idle for page in shared) + spare:
            return False
        for page in shared:
            self._hold(sequence, page)
        sequence.computed += len(shared) * PAGE_SIZE
        for _ in range(count):
            self._hold(sequence, self._vacate())
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer the pages that the coming step fills with tokens `start:end`.

        Others may use them in that same step, since each layer stores before it attends.
        """
        if self._shares(sequence):
            for index in range(start // PAGE_SIZE, end // PAGE_SIZE):
                key, page = _page_key(sequence, index), sequence.pages[index]
                if key not in self._pages_by_key:
                    self._pages_by_key[key], self._keys[page] = page, key

    def release(self, sequence: Sequence) -> None:
        """Take back the pages of `sequence`, and with them all that it had computed."""
        for page in reversed(sequence.pages):  # So a prefix outlives what follows it.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._states[page] = _EMPTY
        sequence.pages, sequence.computed = [], 0

    def release_all(self, sequences: list[Sequence]) -> None:
        """Start afresh, trusting nothing about the present state."""
        for sequence in sequences:
            sequence.pages, sequence.computed = [], 0
        self._states = bytearray(self.size)
        self._holders: dict[int, int] = {}  # how many sequences hold each page in use
        self._pages_by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used first.

    def _shares(self, sequence: Sequence) -> bool:
        return self._caches and sequence.prompt_logits is None

    def _published_prefix(self, sequence: Sequence) -> list[int]:
        """The last token is always left to compute, since its logits are wanted."""
        pages = []
        for index in range((len(sequence.token_ids) - 1) // PAGE_SIZE * self._shares(sequence)):
            page = self._pages_by_key.get(_page_key(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _vacate(self) -> int:
        page = self._states.find(_EMPTY)
        if self._idle and not 0 <= page < self._affordable:
            page, _ = self._idle.popitem(last=False)
            del self._pages_by_key[self._keys.pop(page)]
        self._affordable = max(self._affordable, page + 1)
        return page

    def _hold(self, sequence: Sequence, page: int) -> None:
        self._states[page] = _TAKEN
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        sequence.pages.append(page)

    def _reserve_run(self, sequence: Sequence) -> bool:
        count = pages_for(sequence.max_length)
        first = self._states.find(bytes([_EMPTY]) * count)
        if first >= 0:
            for page in range(first, first + count):
                self._hold(sequence, page)
        return first >= 0


def _page_key(sequence: Sequence, index: int) -> bytes:
    """A hash of everything that the keys and values in a full page depend on."""
    keys = sequence.page_keys
    while len(keys) <= index:
        start, end = len(keys) * PAGE_SIZE, (len(keys) + 1) * PAGE_SIZE
        parent = keys[-1] if keys else blake2b(sequence.cache_salt).digest()
        key = blake2b(array("q", sequence.token_ids[start:end]), key=parent)
        for image in sequence.images:
            if start <= image.start < end:
                key.update(b"%d:%b" % (image.start, image.digest))
        keys.append(key.digest())
    return keys[index]
