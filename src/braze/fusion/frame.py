"""The tensors of a run of operations, while it is carried out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from braze.backends.base import PackedWeight
from braze.fusion import layout
from braze.fusion.operation import Operand, Operation
from braze.fusion.rules.recipes import Recipe
from braze.nn import PackedTensor

Source: TypeAlias = Tensor | PackedWeight


class Frame:
    """Where an optimization finds its operands and scalars, and leaves its results."""

    def __init__(
        self, recipes: Sequence[Recipe], inputs: Sequence[Source], device: torch.device
    ) -> None:
        self._recipes, self._inputs, self._device = recipes, inputs, device
        self.results: dict[int, Tensor] = {}
        self.scratches: list[Tensor] = []
        """What one launch of an optimization writes for the next. A replay has its own."""
        self.launches = 0
        self.eager_count = 0

    def read(self, operand: Operand) -> Tensor:
        """The operand's values, which must not be written to."""
        number, place = operand
        source = self._inputs[~number] if number < 0 else self.results[number]
        if isinstance(source, Tensor):
            return layout.view(source, place)
        weight: Tensor = PackedTensor(source, place.dtype)
        return weight

    def scalars(self, operation: Operation) -> tuple[float, ...]:
        """The Python numbers that the operation was given this time."""
        return self._recipes[operation.id].scalars

    def output(self, operation: Operation) -> Tensor:
        """The memory for the operation's result, to be filled."""
        if operation.id not in self.results:
            self.results[operation.id] = layout.allocate(operation.result, self._device)
        return self.results[operation.id]

    def run_eagerly(self, operation: Operation) -> None:
        """Leave the operation to PyTorch. Its operands must have been computed."""
        recipe = self._recipes[operation.id]
        operands = zip(operation.operands, recipe.layouts, strict=True)
        result: Any = recipe.call([self.read(Operand(x.source, given)) for x, given in operands])
        self.eager_count += 1
        if layout.layout_of(result, result.storage_offset()) == operation.result:
            self.results[operation.id] = result
        else:
            self.output(operation).copy_(result)


def run_all_eagerly(operations: Sequence[Operation], frame: Frame) -> None:
    """Leave them all to PyTorch, and free each result after its last use, as eager code does."""
    last_uses = {each.id: each.last_use for each in operations}
    for operation in operations:
        frame.run_eagerly(operation)
        for source, _ in operation.operands:
            if last_uses.get(source) == operation.id:
                frame.results.pop(source, None)
