"""The tensors of a queue while it runs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from braze import settings
from braze.fusion import layout
from braze.fusion.operation import Operand, Operation
from braze.fusion.rules.recipes import Recipe
from braze.nn import PackedTensor
from braze.runtime.graph import Step
from braze.runtime.memory import prefer_huge_pages
from braze.runtime.processor import compute_units

_MOST_SPARES = 8


class Frame:
    """Where an optimization finds its operands and scalars, and leaves its results.

    Repeated launches wait in `deferred`, to run as one: Python between kernels finds its caches
    cold. Memory that they have done with goes to later launches, as it cannot be freed yet.
    """

    def __init__(
        self, recipes: Sequence[Recipe], inputs: Sequence[Tensor], device: torch.device
    ) -> None:
        self.recipes, self._device = recipes, device
        self.sources = {~number: tensor for number, tensor in enumerate(inputs)}
        self.circumstances = settings.current(), compute_units()
        self.deferred: list[Step] = []
        self._spares: list[tuple[layout.Layout, Tensor]] = []
        self.launches = 0
        self.replayed = 0

    def read(self, operand: Operand) -> Tensor:
        """The operand's values, which must not be written to."""
        self.flush()
        source = self.sources[operand.source]
        return source if type(source) is PackedTensor else layout.view(source, operand.layout)

    def scalars(self, operation: Operation) -> tuple[float, ...]:
        """The Python numbers that the operation was given this time."""
        return self.recipes[operation.id].scalars

    def output(self, operation: Operation) -> Tensor:
        """The memory for the operation's result, to be filled."""
        self.flush()
        return self.reserve(operation)

    def release(self, operation: Operation) -> None:
        """Let go of a result that has no readers left."""
        tensor = self.sources.pop(operation.id, None)
        if tensor is not None and self.deferred:
            self._spares.append((operation.result, tensor))
            if len(self._spares) > _MOST_SPARES:
                self.flush()

    def flush(self) -> None:
        """Run the deferred launches."""
        for run in [list(steps) for _, steps in groupby(self.deferred, key=type)]:
            for step in run[0].join(run):
                step.run()
        self.deferred.clear()
        self._spares.clear()

    def reserve(self, operation: Operation) -> Tensor:
        """Like `output`, but deferred launches may still be using the memory."""
        for number, (place, _) in enumerate(self._spares):
            if place == operation.result and operation.id not in self.sources:
                self.sources[operation.id] = self._spares.pop(number)[1]
                break
        if operation.id not in self.sources:
            memory = layout.allocate(operation.result, self._device)
            self.sources[operation.id] = prefer_huge_pages(memory)
        return self.sources[operation.id]

    def run_eagerly(self, operation: Operation) -> None:
        """Leave the operation to PyTorch. Its operands must have been computed."""
        recipe = self.recipes[operation.id]
        operands = zip(operation.operands, recipe.layouts, strict=True)
        result: Any = recipe.call([self.read(Operand(x.source, given)) for x, given in operands])
        self.replayed += 1
        if layout.layout_of(result, result.storage_offset()) == operation.result:
            self.sources[operation.id] = result
        else:
            self.output(operation).copy_(result)
