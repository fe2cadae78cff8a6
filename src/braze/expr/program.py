"""Programs with several results, as flat lists of steps, and how trees are joined into one."""

from collections.abc import Callable
from dataclasses import dataclass

from braze.expr.nodes import Apply, Cast, Expr, Input, Local, Reduce


@dataclass(frozen=True)
class Program:
    """Each step is one node, whose operands are `Local`. `outputs` are numbers of steps."""

    steps: tuple[Expr, ...]
    outputs: tuple[int, ...]


def operands_of(step: Expr) -> list[int]:
    """The numbers of the steps that a program's step reads."""
    operands = step.operands if isinstance(step, Apply) else ()
    if isinstance(step, Cast | Reduce):
        operands = (step.operand,)
    return [operand.index for operand in operands if isinstance(operand, Local)]


class Assembler:
    """Collects the steps of a program. Equal values share a step."""

    def __init__(self) -> None:
        self._steps: dict[Expr, Local] = {}

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def steps(self) -> tuple[Expr, ...]:
        return tuple(self._steps)

    def step(self, node: Expr) -> Local:
        """Add a node whose operands are already steps."""
        return self._steps.setdefault(node, Local(len(self._steps)))

    def inline(self, tree: Expr, argument: Callable[[int], Local]) -> Local:
        """Add a tree, with `argument(n)` in place of its input `n`."""
        if isinstance(tree, Input):
            return argument(tree.index)
        if isinstance(tree, Apply):
            tree = Apply(tree.operator, tuple(self.inline(x, argument) for x in tree.operands))
        elif isinstance(tree, Cast):
            tree = Cast(self.inline(tree.operand, argument), tree.dtype)
        elif isinstance(tree, Reduce):
            tree = Reduce(tree.operator, self.inline(tree.operand, argument))
        return self.step(tree)
