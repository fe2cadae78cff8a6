"""Moving a segment of launches to other memory, by rewriting the addresses among its words."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from braze.backends.cpu.arguments import Encoder
from braze.backends.cpu.team import Launch, Segment
from braze.runtime.relocation import Locate, Rerun


def _tensors(argument: object, encoder: Encoder) -> Iterator[tuple[int, Tensor]]:
    """Each tensor, with the number of the word that holds its address."""
    if isinstance(argument, tuple):
        for member in argument:
            yield from _tensors(member, encoder)
        return
    if isinstance(argument, Tensor):
        yield len(encoder.words), argument
    encoder.encode(argument)


def detach(segment: Segment, locate: Locate) -> Rerun:
    templates = []
    for launch in segment.launches:
        places = [(word, x, locate(x)) for word, x in _tensors(launch.values, Encoder())]
        constants = tuple(x for _, x, place in places if place is None)
        patches = [(word, *place) for word, _, place in places if place is not None]
        templates.append((launch._replace(values=constants), patches))

    def rerun(addresses: Sequence[int]) -> None:
        launches = []
        for (name, code, template, workspace_bytes, constants), patches in templates:
            words = template.copy()
            for word, owner, offset in patches:
                words[word] = addresses[owner] + offset
            launches.append(Launch(name, code, words, workspace_bytes, constants))
        Segment(launches).run()

    return rerun
