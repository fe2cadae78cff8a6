"""Gives sequences their pages, in every pool at once. It knows page numbers, and no tensors."""

from array import array
from collections.abc import Callable, Iterable
from hashlib import blake2b

from braze.llm.cache.page_pool import PagePool
from braze.llm.cache.spec import PAGE_SIZE, CacheSize, Retention
from braze.llm.images import Image
from braze.runtime.arithmetic import cdiv, round_up

# The next turn may part from a prompt this near its end, as when a template drops `<think>`.
_GENERATION_PROMPT_TOKENS = 16
_TRAIL_TOKENS = 2 * PAGE_SIZE  # Or from an answer this near its end, as when it is trimmed.
_SNAPSHOT_INTERVAL = 1024  # tokens
_MOST_TURNS = 4096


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
        self.tables: list[dict[int, int]] = []  # for each pool: position // PAGE_SIZE -> page
        self.new_pages: list[tuple[int, int, int]] = []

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


class CacheManager:
    """A step `reserve`s pages for each of its sequences, and then `commit`s them all.

    Steps run in the order of their commits, so what a commit frees is safe to use in any later
    step, even if this one has not run yet.

    Windowed and recurrent layers can go on only from where their pages are still kept. So pages at
    a sequence's checkpoints and at its end outlast those that it merely passed, of which a long
    answer has enough to push every other conversation out. They count as used while it runs.
    """

    def __init__(
        self,
        retentions: Iterable[Retention],
        size: CacheSize,
        *,
        prefix_caching: bool = True,
        paged: bool = True,
        may_grow: Callable[[], bool] = lambda: True,
    ) -> None:
        """`may_grow` says whether prefixes that nobody holds may take more memory just now."""
        self.tokens = size.tokens
        self.pools = {
            each: PagePool(
                each.pool_size(size), may_grow, contiguous=not (paged or each.is_recurrent)
            )
            for each in retentions
        }
        self._shares_prefixes = paged and prefix_caching
        self._has_recurrent = any(each.is_recurrent for each in self.pools)
        self._keeps_all = all(each.keeps_all for each in self.pools)
        # The `prompt_ends` of recent turns' first requests, by the key of the page before each.
        self._turns: dict[bytes, frozenset[int]] = {}
        self.clear([])

    @property
    def usage(self) -> float:
        """The share of its pages that sequences hold in the fullest pool."""
        return max((1 - pool.free / pool.size for pool in self.pools.values()), default=0.0)

    def clear(self, caches: Iterable[SequenceCache]) -> None:
        """Start afresh, trusting nothing about the present state."""
        for cache in caches:
            cache.clear()
        for pool in self.pools.values():
            pool.clear()
        self.admitted = 0  # sequences that hold pages
        self._free_slots: list[int] = []

    def match_prefix(self, cache: SequenceCache) -> int:
        """The longest published prefix, in tokens. It leaves one, whose logits are wanted."""
        if not self._shares(cache):
            return 0
        count = self._pages_in_common(cache)
        while not all(
            cache.page_key(index) in pool.index.pages
            for retention, pool in self.pools.items()
            if not retention.keeps_all
            for index in reversed(retention.reads(count * PAGE_SIZE))
        ):
            count -= 1
        return count * PAGE_SIZE

    def chunk_end(self, cache: SequenceCache, start: int, limit: int) -> int:
        """Where a step from `start` should stop: at `limit`, or sooner to leave a snapshot."""
        if not (self._has_recurrent and self._shares(cache)):
            return limit
        last = min(limit, len(cache.token_ids) - 1) // PAGE_SIZE * PAGE_SIZE
        stops = [last, round_up(start + 1, _SNAPSHOT_INTERVAL), *cache.checkpoints]
        if cache.slot is None:
            stops.append(self._pages_in_common(cache) * PAGE_SIZE)
        return min((each for each in stops if start < each < limit), default=limit)

    def gains_by_waiting(
        self, cache: SequenceCache, start: int, step: Iterable[tuple[SequenceCache, int]]
    ) -> bool:
        """Whether a step, with these caches and ends, leaves a snapshot for `cache` past `start`.

        Unlike keys, a state cannot be read in the step that writes it.
        """
        return (self._has_recurrent and self._shares(cache)) and any(
            cache.page_key(end // PAGE_SIZE - 1) == other.page_key(end // PAGE_SIZE - 1)
            for other, end in step
            if start < end < len(cache.token_ids) and not end % PAGE_SIZE and self._shares(other)
        )

    def reserve(self, cache: SequenceCache, start: int, end: int, *, spare: int = 0) -> bool:
        """Hold what a step over `start:end` needs, if that leaves `spare` pages in each pool.

        `start` is the cache's length, or else what `match_prefix` gave.
        """
        if start % PAGE_SIZE and start // PAGE_SIZE == end // PAGE_SIZE:
            return True  # It stays within a page that it holds.
        claims = self._claims(cache, start, end)
        if not all(
            pool.can_take(len(fresh), shared.values(), spare) for pool, shared, fresh in claims
        ):
            return False
        if cache.slot is None:
            cache.slot = self._free_slots.pop() if self._free_slots else self.admitted
            cache.tables, cache.length = [{} for _ in claims], start
            self.admitted += 1
            cache.first_own_page = start // PAGE_SIZE
            if not self._keeps_all and self._shares(cache):
                self._add_checkpoints(cache)
        for number, (pool, shared, fresh) in enumerate(claims):
            pages = {index: pool.hold(page) for index, page in shared.items()}
            pages.update(zip(fresh, pool.take(len(fresh)), strict=True))
            cache.tables[number].update(pages)
            cache.new_pages += [(number, index, page) for index, page in pages.items()]
        # Others may read these in this same step, since each layer stores before it attends.
        self._publish(cache, range(start // PAGE_SIZE, end // PAGE_SIZE), recurrent=False)
        return True

    def would_fit(
        self, cache: SequenceCache, start: int, end: int, spare: int, victims: list[SequenceCache]
    ) -> bool:
        """Whether `reserve` would succeed once `victims` had given up their pages."""
        if not victims:
            return False
        for number, (pool, shared, fresh) in enumerate(self._claims(cache, start, end)):
            released = [page for each in victims for page in each.tables[number].values()]
            if not pool.can_take(len(fresh), shared.values(), spare, released):
                return False
        return True

    def commit(self, cache: SequenceCache, end: int) -> None:
        """The step up to `end` is settled. Free the pages that later tokens will not read."""
        start, cache.length = cache.length, end
        if self._keeps_all:
            return
        if not end % PAGE_SIZE:
            self._publish(cache, [end // PAGE_SIZE - 1], recurrent=True)
        for (retention, pool), table in zip(self.pools.items(), cache.tables, strict=True):
            first = retention.reads(end).start
            while table and (index := next(iter(table))) < first:
                pool.release(table.pop(index))
            if self._shares(cache) and not retention.keeps_all:
                self._demote_passed(cache, retention, start, end)
                if first > retention.reads(start).start:
                    self._refresh_checkpoints(cache, retention)

    def truncate(self, cache: SequenceCache, length: int) -> None:
        """Cut back to `length` tokens, or further if the layers cannot go on from there.

        Neither a state nor a full page, which others may share, can be cut in the middle.
        """
        if cache.slot is None or length >= max(cache.length, 1):
            return
        if self._has_recurrent or length // PAGE_SIZE < cache.length // PAGE_SIZE:
            length -= length % PAGE_SIZE
        groups = list(zip(self.pools.items(), cache.tables, strict=True))
        if not all(n in table for (each, _), table in groups for n in each.reads(length)):
            length = 0
        for (_, pool), table in groups:
            if pool.contiguous and length:
                continue
            # From the end, so that a prefix outlives what follows it.
            while table and next(reversed(table)) >= cdiv(length, PAGE_SIZE):
                pool.release(table.popitem()[1])
        cache.length = length
        del cache.page_keys[length // PAGE_SIZE :]
        if not length:
            self._free_slots.append(cache.slot)
            self.admitted -= 1
            cache.clear()

    def _pages_in_common(self, cache: SequenceCache) -> int:
        """How many of the first pages are published in every pool that keeps all."""
        count = (len(cache.token_ids) - 1) // PAGE_SIZE
        for retention, pool in self.pools.items():
            if retention.keeps_all:
                missing = (n for n in range(count) if cache.page_key(n) not in pool.index.pages)
                count = next(missing, count)
        return count

    def _add_checkpoints(self, cache: SequenceCache) -> None:
        # Where two requests part, as after a system prompt, so may the next.
        common = self._pages_in_common(cache)
        cache.checkpoints.add(common * PAGE_SIZE)
        # Templates keep a turn's reasoning through its tool calls, and then drop all of it.
        if cache.continues_turn:
            turns = (self._turns.get(cache.page_key(n)) for n in reversed(range(common)))
            cache.checkpoints.update(next(filter(None, turns), ()))
            return
        for end in cache.prompt_ends:
            self._turns[cache.page_key(end // PAGE_SIZE - 1)] = cache.prompt_ends
        while len(self._turns) > _MOST_TURNS:
            del self._turns[next(iter(self._turns))]

    def _refresh_checkpoints(self, cache: SequenceCache, retention: Retention) -> None:
        index = self.pools[retention].index
        for position in sorted(each for each in cache.checkpoints if each <= cache.length):
            for page in retention.reads(position):
                index.refresh(cache.page_key(page))

    def _demote_passed(
        self, cache: SequenceCache, retention: Retention, start: int, end: int
    ) -> None:
        """Deal with the pages that a step over `start:end` has left behind the trail."""
        first, stop = (retention.reads(max(each - _TRAIL_TOKENS, 0)).start for each in (start, end))
        pool = self.pools[retention]
        for index in range(max(first, cache.first_own_page), stop):
            if any(index in retention.reads(each) for each in cache.checkpoints):
                continue
            if retention.is_recurrent and (index + 1) * PAGE_SIZE % _SNAPSHOT_INTERVAL:
                pool.forget(cache.page_key(index))  # Too large to keep on the off chance.
            else:
                pool.index.demote(cache.page_key(index))

    def _claims(
        self, cache: SequenceCache, start: int, end: int
    ) -> list[tuple[PagePool, dict[int, int], list[int]]]:
        """In each pool: the published pages to hold, by index, and the indices for new ones."""
        claims = []
        for number, (retention, pool) in enumerate(self.pools.items()):
            prefix, table = (
                (retention.reads(start), {}) if cache.slot is None else ((), cache.tables[number])
            )
            shared = {index: pool.index.pages[cache.page_key(index)] for index in prefix}
            # A prompt takes all its lasting pages at once, so that it cannot get stuck halfway.
            stop = cache.max_length if pool.contiguous else len(cache.token_ids)
            written = retention.writes(start, stop if retention.keeps_all else end)
            claims.append((pool, shared, [index for index in written if index not in table]))
        return claims

    def _shares(self, cache: SequenceCache) -> bool:
        return self._shares_prefixes and cache.salt is not None

    def _publish(self, cache: SequenceCache, indices: Iterable[int], *, recurrent: bool) -> None:
        if self._shares(cache):
            for (retention, pool), table in zip(self.pools.items(), cache.tables, strict=True):
                for index in indices if retention.is_recurrent == recurrent else ():
                    pool.index.publish(cache.page_key(index), table[index])
