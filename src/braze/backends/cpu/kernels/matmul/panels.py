"""Where the core gets its weights: packed ahead, or from a plain matrix a piece at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Scheme
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, minimum, where
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.runtime.arithmetic import cdiv

# A chunk of a panel is reused by every tile of rows, so it should stay in L1.
_CHUNK_BYTES = 25 << 10
# How far a single tile prefetches in each plane, in bytes, to cover the latency of memory.
_STREAM_AHEAD = 512
_MOST_AHEAD = 1024


def chunk_steps(scheme: Scheme) -> int:
    """How many steps are multiplied at a time. It fixes the order of the sums."""
    most = max(_CHUNK_BYTES // scheme.widened.step_bytes, 1)
    return min(most - most % 16 if most > 16 else most, scheme.steps) or 1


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

    @abstractmethod
    def chunk(self, panel: Value, first: Value, steps: Value) -> Panel:
        """`steps` steps of a panel, from step `first` on."""

    @abstractmethod
    def prefetcher(self, k: Kernel, now: Place, later: Place, rows: Value) -> Prefetcher:
        """Fetches the chunk at `later` while `rows` rows are multiplied by the one at `now`."""


class PackedPanels(Panels):
    """Panels packed into `data` [panels, bytes]: all of the first plane, then all of the next."""

    def __init__(self, scheme: Scheme, data: Array) -> None:
        self._scheme = scheme
        self._planes, panels, before = [], data.size(0), 0
        for plane in scheme.planes:
            start = data.view(torch.uint8, 1).offset(panels * (scheme.steps * before))
            self._planes.append(start.view(plane.dtype, panels, scheme.steps, plane.size))
            before += plane.nbytes

    def panel(self, index: Value) -> Panel:
        return Panel(tuple(plane.at(index) for plane in self._planes))

    def chunk(self, panel: Value, first: Value, steps: Value) -> Panel:
        return self.panel(panel).offset(first)

    def prefetcher(self, k: Kernel, now: Place, later: Place, rows: Value) -> Prefetcher:
        scheme = self._scheme
        distance = (later.panel - now.panel) * scheme.steps + later.step - now.step
        # A single tile just keeps a little ahead of itself, at full pace.
        is_single = rows <= scheme.tile_heights[0]
        longest, starts = scheme.planes[0].nbytes, []
        for plane, record in zip(
            self.panel(now.panel).offset(now.step).planes, scheme.planes, strict=True
        ):
            # Scales are read as a step begins, so they must be whole steps ahead.
            near = cdiv(_STREAM_AHEAD, longest) * record.nbytes
            near = min(near, _MOST_AHEAD) if record == scheme.planes[0] else near
            lead = where(is_single, near, distance * record.nbytes)
            starts.append(plane.view(torch.uint8, 1).offset(lead))

        def fetch(line: Value, level: int) -> None:
            for start, record in zip(starts, scheme.planes, strict=True):
                # A short plane has fewer lines, and asking for one twice slows the others.
                every = 1 << max((longest // record.nbytes).bit_length() - 1, 0)
                pace = cdiv(CACHE_LINE * record.nbytes << 8, longest)
                with k.when(line & every - 1 == 0):
                    start.prefetch(line * pace >> 8, level=level)

        return Prefetcher(k, where(is_single, 1, rows), longest, fetch)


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
