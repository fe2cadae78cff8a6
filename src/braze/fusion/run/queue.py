"""What a drain hands over to be computed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braze.fusion.frame import Frame, Source, run_all_eagerly
from braze.fusion.operation import Operand, Operation
from braze.fusion.rules.recipes import Recipe


class Queue(NamedTuple):
    """Each operation's recipe and its operands' sources, and the ids that the program holds."""

    recipes: tuple[Recipe, ...]
    sources: tuple[tuple[int, ...], ...]
    held: frozenset[int]
    inputs: Sequence[Source]
    device: torch.device

    def operations(self) -> list[Operation]:
        """Those whose results are held, or lead to one that is."""
        last_uses: dict[int, int | None] = dict.fromkeys(self.held)
        needed = []
        for id in reversed(range(len(self.recipes))):
            if id in last_uses:
                form = self.recipes[id].form
                operands = tuple(map(Operand, self.sources[id], form.layouts))
                needed.append(
                    Operation(**vars(form), id=id, operands=operands, last_use=last_uses[id])
                )
                for source in self.sources[id]:
                    last_uses.setdefault(source, id)
        return needed[::-1]

    def run_eagerly(self) -> dict[int, Tensor]:
        """The held results, from PyTorch alone."""
        frame = Frame(self.recipes, self.inputs, self.device)
        run_all_eagerly(self.operations(), frame)
        return frame.results
