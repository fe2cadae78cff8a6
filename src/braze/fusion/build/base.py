"""What Braze's builders share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from braze.fusion.operation import Operation
from braze.fusion.plan.protocol import Builder, Optimization, savings

# Compiling takes time in proportion to a kernel's length.
_MOST_OPERATIONS = 48


class RunBuilder(Builder):
    """Takes operations while it `accepts` them. Its optimization needs only the operations."""

    optimization: type[Optimization]

    def __init__(self) -> None:
        self.reset()

    @abstractmethod
    def accepts(self, operation: Operation) -> bool:
        """Whether `operation` may follow those that were taken."""

    def is_minor(self, operations: Sequence[Operation]) -> bool:
        """Whether PyTorch would run these as fast, were it not for the launches around them."""
        return not any(each.is_large for each in operations)

    def reset(self) -> None:
        self.taken: dict[int, Operation] = {}
        self.is_open = True

    def add(self, operation: Operation) -> None:
        self.is_open = len(self.taken) < _MOST_OPERATIONS and self.accepts(operation)
        if self.is_open:
            self.taken[operation.id] = operation

    def __len__(self) -> int:
        return len(self.taken)

    @property
    def score(self) -> float:
        return savings(list(self.taken.values())[: len(self)])

    def build(self) -> Optimization:
        return self.optimization()

    def restore(self, state: Any) -> Optimization:
        return self.optimization()
