"""Which full pages hold which prefixes."""

from collections import OrderedDict


class PrefixIndex:
    """Published pages, by a hash of all that their contents depend on.

    A page stays listed after its last holder has let go. It is then idle, and may be evicted.
    """

    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # The least recently used first.
        self._keys: dict[int, bytes] = {}

    def publish(self, key: bytes, page: int) -> None:
        """The first page to be published under a key keeps it."""
        if key not in self.pages:
            self.pages[key], self._keys[page] = page, key

    def keep_idle(self, page: int) -> bool:
        """Keep a page that nobody holds, if it is published."""
        if is_published := page in self._keys:
            self.idle[page] = None
        return is_published

    def refresh(self, key: bytes) -> None:
        """Make a page the last to be evicted, if it is idle."""
        if (page := self.pages.get(key, -1)) in self.idle:
            self.idle.move_to_end(page)

    def demote(self, key: bytes) -> bool:
        """Make a page the next to be evicted, if it is idle."""
        page = self.pages.get(key, -1)
        if is_idle := page in self.idle:
            self.idle.move_to_end(page, last=False)
        return is_idle

    def evict(self) -> int:
        """Give up the idle page that was used least recently."""
        page, _ = self.idle.popitem(last=False)
        del self.pages[self._keys.pop(page)]
        return page
