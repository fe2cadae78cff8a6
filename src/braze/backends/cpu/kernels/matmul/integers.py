"""The microkernel of integer codes: exact products of bytes, whatever the layout of the codes.

A layout gives a run's words through `load_bytes`, and the target gives the instruction.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from braze.backends.cpu.instructions import ByteDot
from braze.backends.cpu.kernels.matmul.codes import RUN_WORDS, CodeScheme
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Record, Scheme
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value
from braze.backends.cpu.matrix_units import MatrixUnit

Bytes = Callable[[int, Lanes], Value]
"""Gives one word of a run's weights for a vector of columns, as the dot product reads it."""

Sums = list[list[Value]]
"""A tile's int32 sums, by row and vector."""

# What is prefetched from a plane at once. Longer bursts stall the arithmetic behind them.
_LONGEST_FETCH = 256


@dataclass(frozen=True)
class IntegerScheme(CodeScheme):
    """If `is_wide`, a step's first plane holds a byte a weight, and its second float32 factors.

    The arithmetic is the same either way.
    """

    is_wide: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def unit_words(self) -> int:
        """How many words share their scales, and so are summed as integers."""

    @property
    def needs_widening(self) -> bool:
        """Whether decoding costs enough to be done once for many rows."""
        return True

    @property
    def adds_each_step(self) -> bool:
        return True

    @property
    def widened(self) -> Scheme:
        is_useful = self.needs_widening or self.target.matrix_unit is not None
        return replace(self, is_wide=True) if is_useful and self.strips == 1 else self

    @property
    def tile_heights(self) -> tuple[int, ...]:
        tallest, unit = self.target.tile_rows, self.target.matrix_unit
        # Masks, and a table, take the registers of two rows.
        decoding = (tallest - 2 * self.needs_widening, 2, 1)
        if self.widened == self and not self.is_wide:
            return decoding
        return tallest if unit is None else unit.rows, *decoding

    @property
    def matrix_unit(self) -> MatrixUnit | None:
        """What multiplies this form, if the byte dot product does not."""
        return self.target.matrix_unit if self.is_wide else None

    @property
    def step_runs(self) -> int:
        return self.step_size // (4 * RUN_WORDS)

    @property
    def wide_plane(self) -> Record:
        return Record(torch.int32, self.step_runs * RUN_WORDS * self.width)

    def enabled(self, k: Kernel, is_used: Value) -> AbstractContextManager[None]:
        unit = self.matrix_unit
        return nullcontext() if unit is None else unit.enabled(k, self.unit_words, is_used)

    def run_planes(self, planes: Sequence[Array], run: Int) -> list[Array]:
        """Where one run of a step starts in each plane of codes."""
        sizes = (each.size // self.runs for each in self.code_planes)
        return [plane.offset(run * size) for plane, size in zip(planes, sizes, strict=False)]

    def wide_words(self, planes: Sequence[Array]) -> Array:
        """A wide step's bytes, [words, width]."""
        return planes[0].view(torch.int32, self.step_runs * RUN_WORDS, self.width)

    def run_bytes(self, planes: Sequence[Array], run: Int) -> Bytes:
        if self.is_wide:
            words = self.wide_words(planes).offset(run * RUN_WORDS)
            return lambda word, i: words[word, i]
        codes = self.run_planes(planes, run)
        return lambda word, i: self.load_bytes(codes, word, i)

    def widen_codes(self, k: Kernel, planes: Sequence[Array], wide: Sequence[Array]) -> None:
        """Decode one step."""
        unit = self.target.matrix_unit
        with k.loop(self.step_runs) as run, k.loop(0, self.width, k.lanes) as first:
            load, i = self.run_bytes(planes, run), Lanes(first, k.lanes)
            words = self.wide_words(wide).offset(run * RUN_WORDS)
            pairs = [(load(word, i), load(word + 1, i)) for word in range(0, RUN_WORDS, 2)]
            for word, pair in zip(range(0, RUN_WORDS, 2), pairs, strict=True):
                words[word, i], words[word + 1, i] = pair if unit is None else unit.arrange(*pair)

    def add_words(
        self,
        k: Kernel,
        dot: ByteDot,
        inputs: Sequence[Array],
        weights: Bytes,
        words: range,
        sums: Sums,
        ahead: Prefetcher | None,
    ) -> Sums:
        """`sums`, plus the products of some of a run's words."""
        plane_bytes = self.code_planes[0].nbytes // (self.runs * self.strips)
        is_long = plane_bytes > _LONGEST_FETCH and not self.is_wide
        between = RUN_WORDS // 2 if is_long else RUN_WORDS
        sums = [list(row) for row in sums]
        for word in words:
            if ahead is not None and word % between == 0:
                ahead.fetch(len(inputs), between / (RUN_WORDS * self.step_runs))
            loaded = [weights(word, i) for i in self.vectors]
            for row, totals in zip(inputs, sums, strict=True):
                spread = row[word].broadcast(k.lanes)
                totals[:] = (dot.step(*pair, spread) for pair in zip(totals, loaded, strict=True))
        return sums

    def unit_products(
        self,
        k: Kernel,
        inputs: Sequence[Array],
        planes: Sequence[Array],
        first_word: Int,
        starts: Sequence[Int],
        ahead: Prefetcher,
    ) -> Sums:
        """Each row's start, plus the matrix unit's products from this word of a wide step on."""
        assert self.matrix_unit is not None
        ahead.fetch(len(inputs), self.unit_words / (RUN_WORDS * self.step_runs))
        weights = self.wide_words(planes).offset(first_word)
        sums = self.matrix_unit.products(k, inputs, weights, self.unit_words)
        return [[each + start for each in row] for row, start in zip(sums, starts, strict=True)]
