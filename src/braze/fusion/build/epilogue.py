"""What the builders share whose kernel ends in the elementwise operations that follow it."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from braze.expr import Assembler, Input, Let, Local
from braze.fusion.build.base import RunBuilder
from braze.fusion.layout import Layout, same_places
from braze.fusion.operation import Operand, Operation

Extra = Operand | tuple[Operation, int]
"""An input of an epilogue: a tensor, or an operation's scalar by its number."""


def assemble(operations: Sequence[Operation]) -> tuple[Let, list[Extra]]:
    """The operations as one expression, whose inputs are the kernel's own value and the extras."""
    code, first = Assembler(), operations[0]
    values: dict[int, Local] = {}
    extras: dict[Extra, int] = {}

    def argument(operation: Operation, number: int) -> Local:
        count = len(operation.operands)
        if operation is first and number == first.options["input"]:
            return code.step(Input(0))
        if number < count and operation.operands[number].source in values:
            return values[operation.operands[number].source]
        extra = operation.operands[number] if number < count else (operation, number - count)
        return code.step(Input(extras.setdefault(extra, len(extras) + 1)))

    for operation in operations:
        assert operation.expression is not None
        values[operation.id] = code.inline(operation.expression, partial(argument, operation))
    return Let(code.steps, values[operations[-1].id]), list(extras)


class EpilogueBuilder(RunBuilder):
    """The kernel has one output, so the offer ends where a single result is still needed."""

    @abstractmethod
    def starts_with(self, operation: Operation) -> bool:
        """Whether the kernel computes this operation."""

    @abstractmethod
    def reads(self, operand: Layout, result: Layout) -> bool:
        """Whether the epilogue can read an operand that comes from elsewhere."""

    def reset(self) -> None:
        super().reset()
        self._length = 0

    def accepts(self, operation: Operation) -> bool:
        if not self.taken:
            return self.starts_with(operation)
        result = next(iter(self.taken.values())).result
        inner = [each.layout for each in operation.operands if each.source in self.taken]
        outer = [each.layout for each in operation.operands if each.source not in self.taken]
        return (
            operation.kind == "elementwise"
            and bool(inner)
            and all(same_places(each, result) for each in (operation.result, *inner))
            and all(self.reads(each, result) for each in outer)
        )

    def add(self, operation: Operation) -> None:
        super().add(operation)
        earlier = (each for each in self.taken.values() if each is not operation)
        if self.is_open and not any(each.outlives(operation) for each in earlier):
            self._length = len(self.taken)

    def __len__(self) -> int:
        return self._length
