"""Which of the pages that a sequence has passed are worth keeping.

Windowed and recurrent layers can go on only from where their pages are still kept. So pages at a
sequence's checkpoints and at its end outlast those that it merely passed, of which a long answer
has enough to push every other conversation out. They count as used while it runs.
"""

from braze.llm.cache.page_pool import PagePool
from braze.llm.cache.sequence_cache import SequenceCache
from braze.llm.cache.spec import PAGE_SIZE, Retention

INTERVAL = 1024  # tokens between the snapshots that outlast the trail
# The next turn may part from an answer this near its end, as when it is trimmed.
_TRAIL_TOKENS = 2 * PAGE_SIZE
_MOST_TURNS = 4096


class Turns:
    """The `prompt_ends` of recent turns' first requests, by the key of the page before each."""

    def __init__(self) -> None:
        self._ends: dict[bytes, frozenset[int]] = {}

    def add_checkpoints(self, cache: SequenceCache) -> None:
        """For a sequence that starts."""
        common = cache.pages_in_common
        # Where two requests part, as after a system prompt, so may the next.
        cache.checkpoints.add(common * PAGE_SIZE)
        # Templates keep a turn's reasoning through its tool calls, and then drop all of it.
        if cache.continues_turn:
            turns = (self._ends.get(cache.page_key(n)) for n in reversed(range(common)))
            cache.checkpoints.update(next(filter(None, turns), ()))
            return
        for end in cache.prompt_ends:
            self._ends[cache.page_key(end // PAGE_SIZE - 1)] = cache.prompt_ends
        while len(self._ends) > _MOST_TURNS:
            del self._ends[next(iter(self._ends))]


def refresh_checkpoints(cache: SequenceCache, retention: Retention, pool: PagePool) -> None:
    for position in sorted(each for each in cache.checkpoints if each <= cache.length):
        for page in retention.reads(position):
            pool.index.refresh(cache.page_key(page))


def demote_passed(
    cache: SequenceCache, retention: Retention, pool: PagePool, start: int, end: int
) -> None:
    """Deal with the pages that a step over `start:end` has left behind the trail."""
    first, stop = (retention.reads(max(each - _TRAIL_TOKENS, 0)).start for each in (start, end))
    for index in range(max(first, cache.first_own_page), stop):
        if any(index in retention.reads(each) for each in cache.checkpoints):
            continue
        if retention.is_recurrent and (index + 1) * PAGE_SIZE % INTERVAL:
            pool.forget(cache.page_key(index))  # Too large to keep on the off chance.
        else:
            pool.index.demote(cache.page_key(index))
