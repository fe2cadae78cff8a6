"""Where the core gets its weights: packed ahead, or from a plain matrix a piece at a time."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Scheme
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, minimum, where
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.runtime.arithmetic import cdiv

# A chunk of a panel is reused by every tile of rows, so it should stay in L1.
_CHUNK_BYTES = 26_112
# How far a few rows prefetch, to cover the latency of memory. Both what they multiply and what is
# on its way then stay in L1. If not, loads from L2 queue behind the lines that come from memory.
_STREAM_BYTES = 9216
_FLOAT_AHEAD = 4096


def chunk_steps(scheme: Scheme) -> int:
    """How many steps many rows multiply at a time. It fixes the order of float weights' sums."""
    most = max(_CHUNK_BYTES // scheme.widened.step_bytes, 1)
    most -= most % 16 if most > 16 else 0
    return most if isinstance(scheme.steps, Value) else min(most, scheme.steps) or 1


def stream_steps(scheme: Scheme) -> int:
    """How many steps a few rows multiply at a time, and prefetch ahead."""
    if not scheme.adds_each_step:
        return chunk_steps(scheme)
    return min(max(_STREAM_BYTES // scheme.step_bytes, 1), chunk_steps(scheme))


@dataclass(frozen=True)
class Columns:
    """Which of a matrix's rows lies in which column of which panel.

    A panel yields `per_panel` of the `count` outputs. When `halves` is 2 (a gated layer), its
    first half holds their gates and its second half what those multiply.
    """

    count: Int
    width: int
    halves: int

    @property
    def per_panel(self) -> int:
        return self.width // self.halves

    @property
    def panels(self) -> Int:
        return (self.count + self.per_panel - 1) // self.per_panel

    def row_at(self, panel: Value, column: Int) -> Value:
        """The matrix's row for a column. Columns past the end repeat the last one."""
        output = minimum(panel * self.per_panel + column % self.per_panel, self.count - 1)
        return column // self.per_panel * self.count + output

    def place_of(self, row: Value) -> tuple[Value, Value]:
        """The panel and column of one of the matrix's rows."""
        half, output = row // self.count, row % self.count
        return output // self.per_panel, half * self.per_panel + output % self.per_panel


class Place(NamedTuple):
    """Where a chunk starts."""

    panel: Value
    step: Value


class Panels(ABC):
    """A weight matrix, as the core reads it."""

    def used_columns(self, panel: Value) -> Value | None:
        """How many of a panel's first columns matter, if narrower tiles should skip the rest."""
        return None

    @abstractmethod
    def chunk(self, panel: Value, first: Value, steps: Value) -> Panel:
        """`steps` steps of a panel, from step `first` on."""

    @abstractmethod
    def prefetcher(self, k: Kernel, now: Place, later: Place, rows: Value) -> Prefetcher:
        """Fetches the chunk at `later` while `rows` rows are multiplied by the one at `now`."""


class PackedPanels(Panels):
    """Panels packed into `data` [panels, bytes]: all of the first plane, then all of the next."""

    def __init__(self, scheme: Scheme, data: Array, first_column: Int = 0) -> None:
        self._scheme = scheme
        self._planes, panels, before = [], data.size(0), 0
        for plane in scheme.planes:
            start = data.view(torch.uint8, 1).offset(panels * (scheme.steps * before))
            whole = start.view(plane.dtype, panels, scheme.steps, plane.size)
            self._planes.append(whole.offset(0, 0, first_column))
            before += plane.nbytes

    def panel(self, index: Value) -> Panel:
        return Panel(tuple(plane.at(index) for plane in self._planes))

    def chunk(self, panel: Value, first: Value, steps: Value) -> Panel:
        return self.panel(panel).offset(first)

    def prefetcher(self, k: Kernel, now: Place, later: Place, rows: Value) -> Prefetcher:
        scheme = self._scheme
        distance = (later.panel - now.panel) * scheme.steps + later.step - now.step
        if not scheme.adds_each_step:  # Chunks are long, and one tile need not reach that far.
            near = minimum(distance, cdiv(_FLOAT_AHEAD, scheme.step_bytes))
            distance = where(reduce(or_, (rows == n for n in scheme.tile_heights)), near, distance)
        planes = self.panel(now.panel).offset(now.step + distance).planes
        longest = scheme.planes[0].nbytes
        skip = scheme.strips  # A strip reads only every few lines.

        def fetch(line: Value, level: int) -> None:
            level = 1 if scheme.adds_each_step else level
            for plane, record in zip(planes, scheme.planes, strict=True):
                # A short plane has fewer lines, and asking for one twice slows the others.
                every = 1 << max((longest // (record.nbytes * skip)).bit_length() - 1, 0)
                pace = Fraction(CACHE_LINE * skip * record.nbytes, longest)
                offset = line * pace.numerator // pace.denominator
                with k.when(line & every - 1 == 0) if every > 1 else nullcontext():
                    plane.view(torch.uint8, 1).prefetch(offset, level=level)

        return Prefetcher(k, rows, longest // skip, fetch)


class MatrixPanels(Panels):
    """A plain matrix, packed into scratch during the call, so that it is never stale.

    It is [out, in], or [in, out] if `transposed`.
    """

    def __init__(
        self, k: Kernel, scheme: FloatScheme, matrix: Array, columns: Columns, transposed: bool
    ) -> None:
        self._k, self._scheme, self._matrix = k, scheme, matrix
        self._columns, self._transposed = columns, transposed
        self._chunk = k.scratch(scheme.dtype, chunk_steps(scheme), scheme.width)

    def chunk(self, panel: Value, first: Value, steps: Value) -> Panel:
        count = minimum(steps, self._scheme.depth - first)
        chunk = Panel((self._chunk,))
        if self._transposed:
            self._copy(panel, first, count, steps)
        else:
            matrix, columns = self._matrix.offset(0, first), self._columns
            self._scheme.pack(
                self._k, lambda column: matrix.at(columns.row_at(panel, column)), count, chunk
            )
        return chunk

    def used_columns(self, panel: Value) -> Value | None:
        columns = self._columns
        return columns.count - panel * columns.width if columns.halves == 1 else None

    def prefetcher(self, k: Kernel, now: Place, later: Place, rows: Value) -> Prefetcher:
        matrix, columns = self._matrix, self._columns
        line = CACHE_LINE // matrix.dtype.itemsize
        per_step = cdiv(columns.width, line)
        step_bytes = (
            per_step * CACHE_LINE if self._transposed else columns.width * matrix.dtype.itemsize
        )
        if self._transposed:
            corner = matrix.offset(later.step, later.panel * columns.per_panel)
        else:
            corner = matrix.offset(later.panel * columns.per_panel, later.step)

        def fetch(number: Value, _level: int) -> None:
            number &= 2**31 - 1  # Known to be positive, it divides by shifts.
            if self._transposed:
                step, column = number // per_step, number % per_step * line
            else:
                step, column = number // columns.width * line, number % columns.width
            row = column // columns.per_panel * columns.count + column % columns.per_panel
            corner.prefetch(*((step, row) if self._transposed else (row, step)), level=2)

        return Prefetcher(k, rows, step_bytes, fetch)

    def _copy(self, panel: Value, first: Value, count: Value, steps: Value) -> None:
        k, columns, size = self._k, self._columns, self._columns.per_panel
        start = panel * size
        is_whole = start + size <= columns.count
        for condition, stop in ((is_whole, None), (~is_whole, columns.count)):
            with k.when(condition), k.loop(count) as step:
                for half in range(columns.halves):
                    source = Lanes(start, size, stop) + half * columns.count
                    self._chunk[step, Lanes(half * size, size)] = self._matrix[first + step, source]
        with k.loop(count, steps) as step:
            self._chunk[step, Lanes(0, columns.width)] = 0.0
