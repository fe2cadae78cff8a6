"""One sequence's pages, and the keys under which they are shared."""

from array import array
from hashlib import blake2b

from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.images import Image

# The next turn may part from a prompt this near its end, as when a template drops `<think>`.
_GENERATION_PROMPT_TOKENS = 16


class SequenceCache:
    """One sequence's share of the cache. Only the manager changes it.

    `token_ids` is the sequence's own list, which grows. Sequences share pages only if they have
    the same `salt` and `adapter_digest`. With a salt of None they share nothing. A prompt that
    `continues_turn` brings the results of tools, and no new message from the user.
    """

    def __init__(
        self,
        token_ids: list[int],
        max_length: int,
        images: tuple[Image, ...],
        salt: bytes | None,
        adapter_digest: bytes = b"",
        continues_turn: bool = False,
    ) -> None:
        self.token_ids, self.max_length = token_ids, max_length
        self._images, self.salt, self._adapter_digest = images, salt, adapter_digest
        self.continues_turn = continues_turn
        self.page_keys: list[bytes] = []
        # The page boundaries from which a later request is likely to go on.
        ends = len(token_ids) - 1, max(len(token_ids) - _GENERATION_PROMPT_TOKENS, 0)
        self.prompt_ends = frozenset(end - end % PAGE_SIZE for end in ends) - {0}
        self.checkpoints = set(self.prompt_ends)
        self.clear()

    def clear(self) -> None:
        self.slot: int | None = None  # tells the sequences that hold pages apart
        self.length = 0  # tokens that are computed, or in a step that has been sent
        self.first_own_page = 0  # Those before it came from the prefix cache.
        self.pages_in_common = 0  # with the prefix cache, as `match_prefix` last found
        self.tables: list[dict[int, int]] = []  # for each pool: position // PAGE_SIZE -> page
        self.new_pages: list[tuple[int, int, int]] = []
        self.draft_state: int | None = None  # the page for the recurrent state after its drafts
        self.is_rewound = False  # A rejected draft has left it the accepted tokens to do again.

    def take_new_pages(self) -> list[tuple[int, int, int]]:
        """The (pool, index, page) that the tables have gained since the last call."""
        pages, self.new_pages = self.new_pages, []
        return pages

    def page_key(self, index: int) -> bytes:
        """A hash of everything that the contents of a full page depend on."""
        keys = self.page_keys
        while len(keys) <= index:
            start, end = len(keys) * PAGE_SIZE, (len(keys) + 1) * PAGE_SIZE
            parent = keys[-1] if keys else self._root_key()
            key = blake2b(array("q", self.token_ids[start:end]), key=parent)
            for image in self._images:
                if start <= image.start < end:
                    key.update(b"%d:%b" % (image.start, image.digest))
            keys.append(key.digest())
        return keys[index]

    def _root_key(self) -> bytes:
        """The digest keys the hash, so no choice of salt can stand in for an adapter."""
        return blake2b(self.salt or b"", key=self._adapter_digest).digest()
