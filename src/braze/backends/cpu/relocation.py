"""Running launches again on other memory, by rewriting the addresses among their words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from braze.backends.cpu.team import Launch, Segment
from braze.runtime.graph import Step


class Pointer(NamedTuple):
    """Word number `word` of a launch is `offset` bytes past the start of buffer `buffer`."""

    word: int
    buffer: int
    offset: int


class Relocatable(NamedTuple):
    """A launch that keeps only its constants alive. `pointers` say where the rest are."""

    launch: Launch
    pointers: list[Pointer]


def relocatable(steps: Sequence[Step], buffers: Sequence[Tensor]) -> list[Relocatable] | None:
    """The steps' launches, freed of `buffers`; or None, unless each buffer has its own storage."""
    numbers = {id(each.untyped_storage()): number for number, each in enumerate(buffers)}
    segments = [step for step in steps if isinstance(step, Segment)]
    if not segments or len(segments) < len(steps) or len(numbers) < len(buffers):
        return None
    freed = []
    for launch in (launch for segment in segments for launch in segment.launches):
        if (words := _address_words(launch)) is None:
            return None
        constants, pointers = [], []
        for word, storage in zip(words, launch.storages, strict=True):
            if (number := numbers.get(id(storage))) is None:
                constants.append(storage)
            else:
                offset = launch.words[word] - buffers[number].data_ptr()
                pointers.append(Pointer(word, number, offset))
        freed.append(Relocatable(launch._replace(storages=constants), pointers))
    return freed


def _address_words(launch: Launch) -> list[int] | None:
    """For each storage, the word that points into it; None if a number could pass for one."""
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in launch.storages]
    least = min(span.start for span in spans)
    found = [
        number
        for number, word in enumerate(launch.words)
        if word >= least and any(word in span for span in spans)
    ]
    return found if all(spans) and len(found) == len(spans) else None


class RelocatableSegment:
    """Launches that run in one native call, on whatever buffers they are given."""

    def __init__(self, launches: Sequence[Relocatable]) -> None:
        self._launches = launches
        # A segment's words are rewritten in place, so threads that run at once each take one.
        self._idle: list[tuple[Segment, list[tuple[Any, int, int, int]]]] = []

    def run(self, addresses: Sequence[int]) -> None:
        """The caller answers for each buffer's size and lifetime."""
        try:
            segment, patches = self._idle.pop()
        except IndexError:
            segment = Segment([each.launch for each in self._launches])
            pairs = zip(segment._words, self._launches, strict=True)
            patches = [(words, *pointer) for words, each in pairs for pointer in each.pointers]
        for words, word, buffer, offset in patches:
            words[word] = addresses[buffer] + offset
        segment.run()
        self._idle.append((segment, patches))
