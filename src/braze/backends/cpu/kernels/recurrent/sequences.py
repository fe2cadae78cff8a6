"""Where a sequence's rows and states are."""

from typing import NamedTuple

from braze.backends.cpu.language import Array, Kernel, Value


class Place(NamedTuple):
    first: Value  # row
    stop: Value
    source: Value  # page, or -1
    target: Value


def locate(
    k: Kernel, sequences: tuple[Array, Array, Array], number: Value, rows: Value, pages: Value
) -> Place:
    """All are in range, whatever a replayed graph finds in `sequences`."""
    starts, sources, targets = sequences
    first = k.checked(starts[number], 0, rows)
    return Place(
        first,
        k.checked(starts[number + 1], first, rows),
        k.checked(sources[number], -1, pages - 1),
        k.checked(targets[number], 0, pages - 1),
    )
