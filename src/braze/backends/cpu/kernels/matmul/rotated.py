"""Products of int8 inputs with the weights of a rotated format: staging, and the microkernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from braze.backends.base.formats import BLOCK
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
    fma,
    maximum,
)
from braze.backends.cpu.language.maths import nearest_int

_WORDS = BLOCK // 4
# The most that is prefetched from a plane at once.
_FETCH_BYTES = 512
# A staged block: its words, its scale, and what the sums start from.
_SCALE, _STARTS, _STAGED_WORDS = _WORDS, _WORDS + 1, _WORDS + 4


@dataclass(frozen=True)
class RotatedScheme(RotatedLayout):
    """Sums stay in int16 only if `is_narrow`, which needs short runs."""

    is_narrow: bool

    @property
    def row_step(self) -> Record:
        return Record(torch.int32, _STAGED_WORDS)

    @property
    def tile_heights(self) -> tuple[int, ...]:
        # Masks, and a table, take registers.
        return self.target.tile_rows - (0 if self.format.bits == 8 else 2), 2, 1

    @property
    def _span(self) -> int:
        """How many values are summed before the sums are widened or scaled."""
        return 2 * SHORT_RUN if self.is_narrow else self.group

    @property
    def _fetches(self) -> int:
        """How many times in a step the next weights are prefetched."""
        return 2 if self.planes[0].nbytes >= 2 * _FETCH_BYTES else 1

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
            starts = codes.fold(Value.__add__, SHORT_RUN if self.is_narrow else self._span)
            starts *= -self.zero
            starts = starts.to(torch.int16).view(torch.int32) if self.is_narrow else starts
            blocks[step, Lanes(0, _WORDS)] = to_words(codes)
            blocks[step, _SCALE] = (scale * (1 / BLOCK)).view(torch.int32)
            blocks[step, Lanes(_STARTS, starts.lanes)] = starts

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        with k.loop(steps) as step:
            inputs, block = [row.at(step) for row in rows], panel.at(step)
            ahead.fetch(len(rows), 1 / self._fetches)
            for first in range(0, BLOCK, self.group):
                spans = range(first // self._span, (first + self.group) // self._span)
                products = [self._dot(k, inputs, block, span, ahead) for span in spans]
                weight_scales = [
                    self.load_scales(block, first // self.group, i) for i in self.vectors
                ]
                for row, total in enumerate(sums):
                    input_scale = inputs[row][_SCALE].view(torch.float32)
                    for vector, i in enumerate(self.vectors):
                        whole = products[0][row][vector]
                        for more in products[1:]:
                            whole += more[row][vector]
                        scale = weight_scales[vector] * input_scale
                        total[i] = fma(whole.to(torch.float32), scale, total[i])

    def _dot(
        self, k: Kernel, inputs: Sequence[Array], block: Block, span: int, ahead: Prefetcher
    ) -> list[list[Value]]:
        """The exact int32 products over one span, by row and vector."""
        dot = self.target.dot if self.is_narrow else self.target.dot.widening
        tile = [[row[_STARTS + span].broadcast(k.lanes)] * len(self.vectors) for row in inputs]
        for word in range(span * self._span // 4, (span + 1) * self._span // 4):
            if word and word * self._fetches % _WORDS == 0:
                ahead.fetch(len(inputs), 1 / self._fetches)
            weights = [self.load_bytes(block, word, i) for i in self.vectors]
            for row, sums in zip(inputs, tile, strict=True):
                spread = row[word].broadcast(k.lanes)
                sums[:] = (dot.step(*pair, spread) for pair in zip(sums, weights, strict=True))
        return [[dot.total(each) for each in sums] for sums in tile]
