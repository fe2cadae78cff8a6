"""A matrix unit is used for a format only if it gives the dot product's bits here, and sooner.

That is tried once for a processor, since this code has only ever run in emulation, and since a
matrix instruction is not faster on every core that has it.
"""

from dataclasses import replace
from enum import IntEnum
from functools import partial

import torch

from braze.backends.cpu import tuning
from braze.backends.cpu.kernels.matmul import core
from braze.backends.cpu.kernels.matmul.integers import IntegerScheme
from braze.backends.cpu.kernels.matmul.panels import PackedPanels
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, constant
from braze.backends.cpu.launch import kernel
from braze.errors import warn_once
from braze.runtime.arithmetic import round_up
from braze.runtime.graph import unobserved

_ROWS, _DEPTH, _PANELS = 96, 512, 16


class Verdict(IntEnum):
    FASTER = 0
    SLOWER = 1
    WRONG = 2


def checked(scheme: IntegerScheme) -> IntegerScheme:
    """`scheme`, less its target's matrix unit if that fails the trial. The layout is the same."""
    target, unit = scheme.target, scheme.target.matrix_unit
    if unit is None or not unit.is_native or not target.runs_here():
        return scheme
    format = scheme.format  # The int4 of 0.1.0 has today's name, and other groups.
    name = f"the matrix unit of {target.name} for {format.name} in groups of {format.group}"
    verdict = tuning.tuned(name, lambda: try_unit(scheme).value)
    if verdict == Verdict.WRONG:
        warn_once(
            f"the matrix instructions of {target.name} failed their check, so slower ones are "
            "used, whose results are right; please report this"
        )
    return scheme if verdict == Verdict.FASTER else _without_unit(scheme)


def try_unit(scheme: IntegerScheme) -> Verdict:
    """Multiply random codes of the scheme's format, with its target's matrix unit and without."""
    depth = round_up(_DEPTH, scheme.step_size)
    scheme, random = replace(scheme, depth=depth, stored_depth=depth), torch.Generator()
    with unobserved():
        x = torch.randn(_ROWS, depth, generator=random, dtype=torch.float32, device="cpu")
        size = _PANELS * scheme.steps * scheme.step_bytes
        data = torch.randint(256, (size,), generator=random, dtype=torch.uint8, device="cpu")
        codes = sum(plane.nbytes for plane in scheme.planes[: len(scheme.code_planes)])
        # Bytes that make an ordinary scale in every dtype.
        data[_PANELS * scheme.steps * codes :].bitwise_and_(0x0F).bitwise_or_(0x30)
        outs = x.new_zeros(2, _PANELS, _ROWS, scheme.width)
        runs = [
            partial(_product, x, data.view(_PANELS, -1), out, target=each.target, scheme=each)
            for each, out in zip((scheme, _without_unit(scheme)), outs, strict=True)
        ]
        fastest = tuning.fastest(runs)
        return Verdict(fastest) if outs[0].equal(outs[1]) else Verdict.WRONG


def _without_unit(scheme: IntegerScheme) -> IntegerScheme:
    return replace(scheme, target=replace(scheme.target, matrix_unit=None))


@kernel
def _product(k: Kernel, x: Array, data: Array, out: Array, *, scheme: IntegerScheme) -> None:
    """One thread does it all, so that the time is the microkernel's."""
    staged, i = k.scratch(scheme.row_step.dtype, _ROWS, scheme.row_size), Lanes(0, scheme.width)

    def finish(row: Value, panel: Value, sums: Array) -> None:
        out[panel, row, i] = sums[i]

    with k.when(k.thread == 0):
        with k.loop(_ROWS) as row:
            scheme.stage_row(k, x.at(row).__getitem__, staged.at(row))
        with k.loop(_PANELS) as panel:
            weights, one = PackedPanels(scheme, data), constant(1, torch.int64)
            core.multiply(k, scheme, staged, x.size(0), weights, panel, one, finish)
