"""Products of bfloat16 inputs with bfloat16 weights, on a target's dot product of pairs.

Each product is exact in float32, and so are inputs that were bfloat16 already. Nothing else may be
staged here, since staging would round it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from braze.backends.cpu.instructions import Bfloat16Dot
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record, Scheme
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, Var, constant, transpose
from braze.runtime.arithmetic import round_up


@dataclass(frozen=True)
class Bfloat16Scheme(FloatScheme):
    """Reads the panels of a bfloat16 `FloatScheme`, and pairs each two steps in registers.

    If `is_paired`, a panel holds each column's two weights side by side already.
    """

    is_paired: bool = False

    @property
    def steps(self) -> int:
        whole = self.target.lanes * (1 + self.is_paired)
        return round_up(self.depth, whole if self.row_stride is None else self.step_multiple)

    @property
    def step_multiple(self) -> int:
        return self.unroll

    @property
    def row_step(self) -> Record:
        return Record(torch.int16, 1)

    @property
    def widened(self) -> Scheme:
        return self if self.is_paired else replace(self, is_paired=True)

    @property
    def _dot(self) -> Bfloat16Dot:
        assert self.target.bfloat16_dot is not None
        return self.target.bfloat16_dot

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        for i in k.vectors(self.depth, k.lanes * (1 + self.is_paired)):
            row[Lanes(i.start, i.count)] = self._dot.pack(i.keep(read(i), 0.0)).view(torch.int16)

    def widen(self, k: Kernel, panel: Panel, steps: Int, wide: Panel) -> None:
        with k.loop(0, steps, 2) as step:
            words = wide.planes[0].offset(step).view(torch.int32, self.width)
            for i, pairs in zip(self.vectors, self._pairs(panel.offset(step)), strict=True):
                words[i] = pairs

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        unroll = self.unroll
        tile = [[Var(constant(0, torch.float32, k.lanes)) for _ in self.vectors] for _ in rows]
        with k.loop(0, steps, unroll) as first:
            ahead.fetch(len(rows), unroll)
            for pair in range(unroll // 2):
                weights = self._pairs(panel.offset(first).offset(2 * pair))
                for row, totals in zip(rows, tile, strict=True):
                    inputs = row.offset(first).view(torch.int32, unroll // 2)[pair]
                    for total, vector in zip(totals, weights, strict=True):
                        total.value = self._dot.step(total.value, vector, inputs)
        for totals, row_sums in zip(tile, sums, strict=True):
            for i, total in zip(self.vectors, totals, strict=True):
                row_sums[i] += total.value

    def pack(self, k: Kernel, column: Callable[[Int], Array], count: Int, panel: Panel) -> None:
        assert self.is_paired
        words = panel.planes[0].view(torch.int32, self.steps // 2, self.width)
        with k.loop(0, self.width, k.lanes) as first:
            columns = [column(first + lane).view(torch.int16, count) for lane in range(k.lanes)]
            for i in k.vectors(count, 2 * k.lanes):
                square = transpose([each[i].view(torch.int32) for each in columns])
                for lane, pairs in enumerate(square):
                    words[i.start // 2 + lane, Lanes(first, k.lanes)] = pairs

    def _pairs(self, panel: Panel) -> list[Value]:
        """The panel's first two steps, as a pair for each column."""
        plane, width = panel.planes[0], self.width
        if self.is_paired:
            return [plane.view(torch.int32, width)[i] for i in self.vectors]
        first, second = (plane.view(torch.int16, 2, width)[n, Lanes(0, width)] for n in range(2))
        woven = first.shuffle((n // 2 + n % 2 * width for n in range(2 * width)), second)
        lanes = self.target.lanes
        return [woven.view(torch.int32)[start : start + lanes] for start in range(0, width, lanes)]
