"""Moving a segment of launches to other memory, by rewriting the addresses among its words."""

from collections.abc import Sequence

from braze.backends.cpu.team import Launch, Segment
from braze.runtime.relocation import Locate, Move


def _address_words(launch: Launch) -> list[int] | None:
    """For each storage, the word that points into it; None if a number could pass for one."""
    spans = [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in launch.storages]
    found = [n for n, word in enumerate(launch.words) if any(word in span for span in spans)]
    return found if all(spans) and len(found) == len(spans) else None


def detach(segment: Segment, locate: Locate) -> Move | None:
    templates = []
    for launch in segment.launches:
        if (numbers := _address_words(launch)) is None:
            return None
        constants, patches = [], []
        for number, storage in zip(numbers, launch.storages, strict=True):
            if (place := locate(storage, launch.words[number])) is None:
                constants.append(storage)
            else:
                patches.append((number, *place))
        templates.append((launch._replace(storages=constants), patches))

    def move(addresses: Sequence[int]) -> Segment:
        launches = []
        for launch, patches in templates:
            words = launch.words.copy()
            for number, owner, offset in patches:
                words[number] = addresses[owner] + offset
            launches.append(launch._replace(words=words))
        return Segment(launches)

    return move
