"""Which pages are free, and how many sequences hold each of the others."""

from collections import Counter
from collections.abc import Callable, Iterable

from braze.llm.cache.prefix_index import PrefixIndex

_EMPTY, _USED = 0, 1


class PagePool:
    """Hands out the lowest empty pages, which keeps the cache's resident memory small.

    Idle pages of `index` count as free. Memory that was never touched is spent on keeping them
    only while `may_grow` says so. If `contiguous`, each `take` is one unbroken run.
    """

    def __init__(self, size: int, may_grow: Callable[[], bool], *, contiguous: bool) -> None:
        self.size, self.contiguous = size, contiguous
        self._may_grow = may_grow
        self._touched = 0  # Using a page below this costs no more memory.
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
        has_choice = count and self.index.idle and self._touched < self.size
        affordable = self._touched if has_choice and not self._may_grow() else self.size
        return [self.hold(self._vacate(affordable)) for _ in range(count)]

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

    def forget(self, key: bytes) -> None:
        """Empty the page that is published under `key`, if there is one and it is idle."""
        if self.index.demote(key):
            self._states[self.index.evict()] = _EMPTY

    def _vacate(self, affordable: int) -> int:
        page = self._states.find(_EMPTY)
        if self.index.idle and not 0 <= page < affordable:
            page = self.index.evict()
        self._touched = max(self._touched, page + 1)
        return page
