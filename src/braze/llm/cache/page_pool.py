"""Which pages are free, and how many sequences hold each of the others."""

from collections import Counter
from collections.abc import Iterable

from braze.llm.cache.prefix_index import PrefixIndex

_EMPTY, _USED = 0, 1


class PagePool:
    """Hands out the lowest empty pages, which keeps the cache's resident memory small.

    Idle pages of `index` count as free. Past the first `cached_pages`, memory that was never
    touched is not spent on keeping them. If `contiguous`, each `take` is one unbroken run.
    """

    def __init__(self, size: int, *, cached_pages: int = 0, contiguous: bool = False) -> None:
        self.size, self.contiguous = size, contiguous
        self._affordable = cached_pages  # Using a page below this costs no more memory.
        self.clear()

    @property
    def free(self) -> int:
        """How many pages no sequence holds."""
        return self.size - len(self._holders)

    def clear(self) -> None:
        self.index = PrefixIndex()
        self._states = bytearray(self.size)
        self._holders: dict[int, int] = {}

    def can_take(
        self, count: int, shared: Iterable[int], spare: int, released: Iterable[int] = ()
    ) -> bool:
        """Whether `spare` pages would be left after holding `shared` and taking `count` more.

        `released` lists a page once for each holder that would first let go of it.
        """
        freed = {page for page, times in Counter(released).items() if times == self._holders[page]}
        if self.contiguous:
            states = self._states.copy()
            for page in freed:
                states[page] = _EMPTY
            return bytes([_EMPTY]) * count in states
        revived = sum(page in self.index.idle or page in freed for page in shared)
        return self.free + len(freed) >= count + revived + spare

    def take(self, count: int) -> list[int]:
        if self.contiguous:
            first = self._states.find(bytes([_EMPTY]) * count)
            return [self.hold(page) for page in range(first, first + count)]
        return [self.hold(self._vacate()) for _ in range(count)]

    def hold(self, page: int) -> int:
        self._states[page] = _USED
        self.index.idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if not self.index.keep_idle(page):
                self._states[page] = _EMPTY

    def _vacate(self) -> int:
        page = self._states.find(_EMPTY)
        if self.index.idle and not 0 <= page < self._affordable:
            page = self.index.evict()
        self._affordable = max(self._affordable, page + 1)
        return page
