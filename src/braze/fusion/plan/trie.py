"""Values found by the start of a sequence of words."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PrefixTrie(Generic[T]):
    """No key is a prefix of another. Values are not dicts. When full, it starts again empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._root: dict[Hashable, Any] = {}

    def has_branch(self, word: Hashable) -> bool:
        return word in self._root

    def find(self, words: Iterable[Hashable]) -> T | None:
        """The value whose key `words` starts with. No more words are read than that key has."""
        node: Any = self._root
        for word in words:
            node = node.get(word)
            if not isinstance(node, dict):
                return node  # type: ignore[no-any-return]
        return None

    def insert(self, words: Sequence[Hashable], value: T) -> None:
        if self._count >= self._capacity:
            self._root, self._count = {}, 0
        node = self._root
        for word in words[:-1]:
            node = node.setdefault(word, {})
            if not isinstance(node, dict):
                return
        node[words[-1]] = value
        self._count += 1
