"""Dividing a program into passes over a row: each reduction must end before its value is used."""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from braze import expr
from braze.errors import ArgumentError


class Access(Enum):
    """How a tensor's elements lie along a row."""

    SINGLE = 0
    DENSE = 1
    STRIDED = 2


class Pass(NamedTuple):
    """Numbers of steps: those with one value a row, which come first, and those in the loop."""

    uniform: tuple[int, ...]
    varying: tuple[int, ...]
    reductions: tuple[int, ...]
    stores: tuple[int, ...]  # Numbers of outputs.


@dataclass(frozen=True)
class RowPlan:
    """A program as passes. The steps that are `kept` are saved by one pass for later ones."""

    program: expr.Program
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    passes: tuple[Pass, ...]
    kept: tuple[int, ...]

    @property
    def reduces(self) -> bool:
        return len(self.passes) > 1


@lru_cache(maxsize=1024)
def plan_row(
    program: expr.Program, inputs: tuple[Access, ...], outputs: tuple[Access, ...]
) -> RowPlan:
    steps = program.steps
    varies: list[bool] = []
    phases: list[int] = []
    for step in steps:
        operands, is_reduction = expr.operands_of(step), isinstance(step, expr.Reduce)
        phases.append(max((phases[each] for each in operands), default=0) + is_reduction)
        if isinstance(step, expr.Input):
            varies.append(step.index < len(inputs) and inputs[step.index] != Access.SINGLE)
        else:
            varies.append(not is_reduction and any(varies[each] for each in operands))
    if any(
        varies[n] and way == Access.SINGLE for n, way in zip(program.outputs, outputs, strict=True)
    ):
        raise ArgumentError("an output has room for one value a row, but its program gives more")

    passes: list[Pass] = []
    computed: set[int] = set()
    kept: set[int] = set()
    for phase in range(max(phases) + 1):
        here = [n for n, each in enumerate(phases) if each == phase]
        after = [n for n, each in enumerate(phases) if each == phase + 1]
        reductions = [n for n in after if isinstance(steps[n], expr.Reduce)]
        stores = [
            number
            for number, n in enumerate(program.outputs)
            if phases[n] == phase and outputs[number] != Access.SINGLE
        ]
        needed = {program.outputs[number] for number in stores}
        needed.update(expr.operands_of(steps[n])[0] for n in reductions)
        for n in reversed(range(len(steps))):
            if n in needed and varies[n] and n not in computed:
                needed.update(expr.operands_of(steps[n]))
        varying = sorted(n for n in needed if varies[n])
        kept.update(computed.intersection(varying))
        computed.update(n for n in varying if not isinstance(steps[n], expr.Input))
        uniform = [n for n in here if not varies[n] and not isinstance(steps[n], expr.Reduce)]
        passes.append(Pass(*map(tuple, (uniform, varying, reductions, stores))))
    return RowPlan(program, inputs, outputs, tuple(passes), tuple(sorted(kept)))
