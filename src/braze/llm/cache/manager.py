"""Gives sequences their pages, in every pool at once. It knows page numbers, and no tensors."""

from collections.abc import Callable, Iterable

from braze.llm.cache import snapshots
from braze.llm.cache.page_pool import PagePool
from braze.llm.cache.sequence_cache import SequenceCache
from braze.llm.cache.spec import PAGE_SIZE, CacheSize, Retention
from braze.llm.limits import MAX_STEP_TOKENS
from braze.runtime.arithmetic import cdiv, round_up

_RECURRENT = Retention(is_recurrent=True)


class CacheManager:
    """A step `reserve`s pages for each of its sequences, and then `commit`s them all.

    Steps run in the order of their commits, so what a commit frees is safe to use in any later
    step, even if this one has not run yet.

    Drafts get pages from `reserve_drafts`, and count for nothing until `accept`. The keys of those
    that are rejected are simply written over. A recurrent state cannot be cut back, so a step with
    drafts writes it to a page of its own, which replaces the old one only if all are accepted.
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
        self.has_recurrent = _RECURRENT in self.pools
        self._recurrent = list(self.pools).index(_RECURRENT) if self.has_recurrent else -1
        self._keeps_all = all(each.keeps_all for each in self.pools)
        self._turns = snapshots.Turns()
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
        count = cache.pages_in_common = self._pages_in_common(cache)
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
        if not (self.has_recurrent and self._shares(cache)):
            return limit
        last = min(limit, len(cache.token_ids) - 1) // PAGE_SIZE * PAGE_SIZE
        stops = [last, round_up(start + 1, snapshots.INTERVAL), *cache.checkpoints]
        if cache.slot is None:
            stops.append(cache.pages_in_common * PAGE_SIZE)
        return min((each for each in stops if start < each < limit), default=limit)

    def gains_by_waiting(
        self, cache: SequenceCache, start: int, step: Iterable[tuple[SequenceCache, int]]
    ) -> bool:
        """Whether a step, with these caches and ends, leaves a snapshot for `cache` past `start`.

        Unlike keys, a state cannot be read in the step that writes it.
        """
        return (self.has_recurrent and self._shares(cache)) and any(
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
                self._turns.add_checkpoints(cache)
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
        start, cache.length, cache.is_rewound = cache.length, end, False
        if self._keeps_all or cache.draft_state is not None:
            return
        if not end % PAGE_SIZE:
            self._publish(cache, [end // PAGE_SIZE - 1], recurrent=True)
        for (retention, pool), table in zip(self.pools.items(), cache.tables, strict=True):
            first = retention.reads(end).start
            while table and (index := next(iter(table))) < first:
                pool.release(table.pop(index))
            if self._shares(cache) and not retention.keeps_all:
                snapshots.demote_passed(cache, retention, pool, start, end)
                if first > retention.reads(start).start:
                    snapshots.refresh_checkpoints(cache, retention, pool)

    def draft_room(self, cache: SequenceCache) -> int:
        """How many drafts a step can verify. A state's snapshots need it to stop at each page."""
        known = len(cache.token_ids)
        room = -known % PAGE_SIZE if self.has_recurrent else MAX_STEP_TOKENS
        return min(room, cache.max_length - 1 - known)

    def reserve_drafts(self, cache: SequenceCache, end: int) -> bool:
        """After `reserve`: also hold pages for drafts up to `end`, if they are free."""
        for number, (retention, pool) in enumerate(self.pools.items()):
            table = cache.tables[number]
            indices = () if retention.is_recurrent else retention.writes(len(cache.token_ids), end)
            for index in (each for each in indices if each not in table):
                if not pool.can_take(1, (), self.admitted - 1):  # The others may need one each.
                    return False
                [table[index]] = pool.take(1)
                cache.new_pages.append((number, index, table[index]))
        if self.has_recurrent and cache.draft_state is None:
            if not self.pools[_RECURRENT].free:
                return False
            [cache.draft_state] = self.pools[_RECURRENT].take(1)
        return True

    def draft_states(self, cache: SequenceCache, start: int) -> tuple[int, int] | None:
        """The recurrent pages that a step with drafts, from `start` on, reads and writes."""
        if (own := cache.draft_state) is None:
            return None
        is_drafted = start > len(cache.token_ids)
        return own if is_drafted else cache.tables[self._recurrent][(start - 1) // PAGE_SIZE], own

    def accept(self, cache: SequenceCache, start: int, end: int, *, is_whole: bool) -> None:
        """A step from `start` was right up to `end`, which `is_whole` if it computed no more."""
        state, cache.draft_state = cache.draft_state, None
        if state is not None:
            cache.length, cache.is_rewound = start, True
            if not is_whole:
                self.pools[_RECURRENT].release(state)
                return
            table, index = cache.tables[self._recurrent], (end - 1) // PAGE_SIZE
            self.pools[_RECURRENT].release(table[index])
            table[index] = state
            cache.new_pages.append((self._recurrent, index, state))
        self._publish(cache, range(cache.length // PAGE_SIZE, end // PAGE_SIZE), recurrent=False)
        self.commit(cache, end)

    def truncate(self, cache: SequenceCache, length: int) -> None:
        """Cut back to `length` tokens, or further if the layers cannot go on from there.

        Neither a state nor a full page, which others may share, can be cut in the middle.
        """
        if cache.slot is None or length >= max(cache.length, 1):
            return
        if self.has_recurrent or length // PAGE_SIZE < cache.length // PAGE_SIZE:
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
        if cache.draft_state is not None:
            self.pools[_RECURRENT].release(cache.draft_state)
            cache.draft_state = None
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
