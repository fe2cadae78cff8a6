"""Running recorded launches again on other tensors, which skips all the Python that made them."""

from collections.abc import Callable, Sequence
from functools import singledispatch

from torch import Tensor, UntypedStorage

from braze.runtime.graph import LaunchGraph, Step

Locate = Callable[[UntypedStorage, int], tuple[int, int] | None]
"""For an address in a storage: which tensor it moves with, and how far past it; or None."""

Move = Callable[[Sequence[int]], Step]
"""Makes a step again, given the tensors' new addresses."""


@singledispatch
def detached(step: Step, locate: Locate) -> Move | None:
    """The step with no hold on the tensors, or None. A backend registers its kinds of step."""
    return None


class Relocatable:
    """A graph whose `tensors` can be swapped for others of the same layouts."""

    def __init__(self, graph: LaunchGraph, tensors: Sequence[Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        firsts: dict[int, int] = {}
        # Views of one storage cannot be told apart in a launch, so they must move together.
        owners = [
            firsts.setdefault(tensor.untyped_storage().data_ptr(), number)
            for number, tensor in enumerate(tensors)
        ]
        self._places = [
            (owner, address - addresses[owner], _span(tensor))
            for owner, address, tensor in zip(owners, addresses, tensors, strict=True)
        ]

        def locate(storage: UntypedStorage, address: int) -> tuple[int, int] | None:
            owner = firsts.get(storage.data_ptr())
            return None if owner is None else (owner, address - addresses[owner])

        steps = [detached(step, locate) for step in graph._segments or ()]
        self._moves = [step for step in steps if step is not None] if all(steps) else []

    def steps_on(self, tensors: Sequence[Tensor]) -> list[Step]:
        """The steps for these tensors, which must outlive them; or none, if it cannot move."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        for (owner, offset, span), address, x in zip(self._places, addresses, tensors, strict=True):
            memory = x.untyped_storage()
            is_whole = address + span <= memory.data_ptr() + memory.nbytes()
            if not is_whole or address != addresses[owner] + offset:
                return []
        return [move(addresses) for move in self._moves]


def _span(tensor: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.element_size()
