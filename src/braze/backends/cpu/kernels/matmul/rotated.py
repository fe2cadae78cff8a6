"""Products of int8 inputs with the weights of a rotated format: staging, and the microkernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import add

import torch

from braze.backends.base.formats import BLOCK
from braze.backends.cpu.kernels.matmul.codes import RUN_WORDS
from braze.backends.cpu.kernels.matmul.integers import IntegerScheme, Sums
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.rotated_layout import (
    SHORT_RUN,
    Block,
    RotatedLayout,
    hadamard,
    to_words,
)
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record
from braze.backends.cpu.language import (
    Array,
    Int,
    Kernel,
    Lanes,
    Value,
    Var,
    fma,
    maximum,
)
from braze.backends.cpu.language.maths import nearest_int

_WORDS = BLOCK // 4
# A staged block: its words, its scale, and what the sums start from.
_SCALE, _STARTS, _STAGED_WORDS = _WORDS, _WORDS + 1, _WORDS + 4


@dataclass(frozen=True)
class RotatedScheme(RotatedLayout, IntegerScheme):
    """Sums stay in int16 only if `is_narrow`, which needs short runs."""

    is_narrow: bool

    @property
    def row_step(self) -> Record:
        return Record(torch.int32, _STAGED_WORDS)

    @property
    def planes(self) -> tuple[Record, ...]:
        if self.is_wide:
            return self.wide_plane, Record(torch.float32, BLOCK // self.group * self.width)
        return super().planes

    @property
    def unit_words(self) -> int:
        return self.group // 4

    @property
    def needs_widening(self) -> bool:
        return self.format.bits < 8

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        dot = self.target.dot
        blocks = row.view(torch.int32, self.steps, _STAGED_WORDS)
        for step, i in self._blocks(k):
            block = hadamard(i.keep(read(i), 0.0))
            sizes = abs(block)
            if dot.narrow:
                # A pair's sum must fit a byte too, or its two products could saturate.
                first, second = block.halves(SHORT_RUN)
                sizes = maximum(abs(first + second), maximum(*sizes.halves(SHORT_RUN)))
            scale = self._scale(block, sizes)
            codes = nearest_int(block * (1.0 / scale))

            # The sums start from what cancels the weights' offset.
            starts = codes.fold(Value.__add__, SHORT_RUN if self.is_narrow else self.group)
            starts *= -self.zero
            starts = starts.to(torch.int16).view(torch.int32) if self.is_narrow else starts
            blocks[step, Lanes(0, _WORDS)] = to_words(codes)
            blocks[step, _SCALE] = (scale * (1 / BLOCK)).view(torch.int32)
            blocks[step, Lanes(_STARTS, starts.lanes)] = starts

    def widen(self, k: Kernel, panel: Panel, steps: Int, wide: Panel) -> None:
        with k.loop(steps) as step:
            block, wide_block = panel.at(step), wide.at(step)
            self.widen_codes(k, block, wide_block)
            with k.loop(BLOCK // self.group) as group:
                for i in self.vectors:
                    wide_block[1][i + group * self.width] = self.load_scales(block, group, i)

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        with k.loop(steps) as step, k.loop(BLOCK // self.group) as group:
            inputs, block = [row.at(step) for row in rows], panel.at(step)
            products = self._dot(k, inputs, block, group, ahead)
            weight_scales = [self._scales(block, group, i) for i in self.vectors]
            for row, wholes, total in zip(inputs, products, sums, strict=True):
                input_scale = row[_SCALE].view(torch.float32)
                for i, whole, scale in zip(self.vectors, wholes, weight_scales, strict=True):
                    total[i] = fma(whole.to(torch.float32), scale * input_scale, total[i])

    def _scales(self, block: Block, group: Value, columns: Lanes) -> Value:
        if self.is_wide:
            return block[1][columns + group * self.width]
        return self.load_scales(block, group, columns)

    def _dot(
        self, k: Kernel, inputs: Sequence[Array], block: Block, group: Value, ahead: Prefetcher
    ) -> Sums:
        """The exact int32 products over one group."""
        dot = self.target.dot if self.is_narrow else self.target.dot.widening
        runs = self.unit_words // RUN_WORDS

        def starts(index: Value) -> Sums:
            return [[row[_STARTS + index].broadcast(k.lanes)] * len(self.vectors) for row in inputs]

        def add_run(run: Value, sums: Sums) -> Sums:
            words, weights = (
                [row.offset(run * RUN_WORDS) for row in inputs],
                self.run_bytes(block, run),
            )
            return self.add_words(k, dot, words, weights, range(RUN_WORDS), sums, ahead)

        if self.matrix_unit is not None:
            first = group * self.unit_words
            words, firsts = [row.offset(first) for row in inputs], [row[0] for row in starts(group)]
            return self.unit_products(k, words, block, first, firsts, ahead)
        if self.is_narrow:  # Each run's sums are widened before the next begins.
            numbers = (group * runs + run for run in range(runs))
            parts = [[[*map(dot.total, row)] for row in add_run(n, starts(n))] for n in numbers]
            return [
                [reduce(add, each) for each in zip(*rows, strict=True)]
                for rows in zip(*parts, strict=True)
            ]
        tile = [[*map(Var, row)] for row in starts(group)]
        with k.loop(runs) as run:
            sums = add_run(group * runs + run, [[each.value for each in row] for row in tile])
            for variable, value in zip(chain(*tile), chain(*sums), strict=True):
                variable.value = value
        return [[each.value for each in row] for row in tile]
