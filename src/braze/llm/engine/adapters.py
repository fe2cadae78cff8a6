"""The scheduler's record of which LoRA adapters its runners hold, and under what numbers."""

from collections.abc import Iterable, Mapping
from itertools import count

from braze.llm.engine.plan import AdapterChange, Chunk
from braze.llm.engine.sequence import Sequence
from braze.llm.sources.adapter_cache import ADAPTER_BYTES


class LoadedAdapters:
    """Runners take plans in order, so a number may be reused while earlier steps are in flight."""

    def __init__(self) -> None:
        # By digest, the least recently used first: its number, and its bytes.
        self._held: dict[bytes, tuple[int, int]] = {}

    def admit(
        self, chunks: Mapping[Sequence, Chunk], everyone: Iterable[Sequence]
    ) -> AdapterChange | None:
        """Number the adapters of the sequences that start in this step. Returns what is new."""
        admitted = [
            (sequence.adapter, chunk.admission)
            for sequence, chunk in chunks.items()
            if sequence.adapter and chunk.admission
        ]
        held, change = self._held, None
        if new := {each.digest: each for each, _ in admitted if each.digest not in held}:
            self._make_room(sum(each.nbytes for each in new.values()), everyone)
            kept = {number for number, _ in held.values()}
            change = AdapterChange(sorted(kept), {})
            free = (number for number in count(1) if number not in kept)
            for adapter, number in zip(new.values(), free, strict=False):
                held[adapter.digest] = number, adapter.nbytes
                change.added[number] = adapter.factors
        for adapter, admission in admitted:
            held[adapter.digest] = held.pop(adapter.digest)
            admission.adapter = held[adapter.digest][0]
        return change

    def _make_room(self, nbytes: int, everyone: Iterable[Sequence]) -> None:
        in_use = {
            each.adapter.digest for each in everyone if each.adapter and each.cache.slot is not None
        }
        excess = nbytes + sum(size for _, size in self._held.values()) - ADAPTER_BYTES
        for digest in [each for each in self._held if each not in in_use]:
            if excess > 0:
                excess -= self._held.pop(digest)[1]
