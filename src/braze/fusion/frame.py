"""The tensors of a queue while it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from braze import settings
from braze.fusion import layout
from braze.fusion.operation import Operand, Operation
from braze.fusion.recipes import Recipe
from braze.nn import PackedTensor
from braze.runtime.memory import prefer_huge_pages
from braze.runtime.processor import compute_units


class Frame:
    """Where an optimization finds its operands and scalars, and leaves its results."""

    def __init__(
        self, recipes: Sequence[Recipe], inputs: Sequence[Tensor], device: torch.device
    ) -> None:
        self.recipes, self._device = recipes, device
        self.sources = {~number: tensor for number, tensor in enumerate(inputs)}
        self.circumstances = settings.current(), compute_units()
        self.launches = 0
        self.replayed = 0

    def read(self, operand: Operand) -> Tensor:
        """The operand's values, which must not be written to."""
        source = self.sources[operand.source]
        return source if type(source) is PackedTensor else layout.view(source, operand.layout)

    def scalars(self, operation: Operation) -> tuple[float, ...]:
        """The Python numbers that the operation was given this time."""
        return self.recipes[operation.id].scalars

    def output(self, operation: Operation) -> Tensor:
        """The memory for the operation's result, to be filled."""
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
