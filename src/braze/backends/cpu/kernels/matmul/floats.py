"""Float products. Weights may be stored in half precision; all arithmetic is float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record, Scheme
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, transpose
from braze.runtime.arithmetic import round_up

_MOST_UNROLLED = 8


@dataclass(frozen=True)
class FloatScheme(Scheme):
    """A panel is [depth, width] of `dtype`, and a staged row is plain float32."""

    dtype: torch.dtype
    row_stride: Value | None = field(default=None, kw_only=True)
    used_vectors: int | None = field(default=None, kw_only=True)

    def at_run_time(self, depth: Value, row_stride: Value) -> Self:
        """Inside a kernel: the scheme for any depth, so that a new one compiles nothing.

        Its weights must be packed a chunk at a time. It sums in the same order as any other.
        """
        unknown: Any = depth
        return replace(self, depth=unknown, row_stride=row_stride)

    @property
    def unroll(self) -> int:
        """How many steps a tile takes between prefetches."""
        return min(self.target.lanes, _MOST_UNROLLED)

    @property
    def step_multiple(self) -> int:
        """What the depth of `at_run_time` is padded to."""
        return 1

    @property
    def steps(self) -> int:
        """Rows and whole panels are padded with zeros to whole vectors."""
        return round_up(
            self.depth, self.target.lanes if self.row_stride is None else self.step_multiple
        )

    @property
    def vectors(self) -> list[Lanes]:
        return super().vectors[: self.used_vectors]

    @property
    def narrowed(self) -> tuple[Scheme, ...]:
        return tuple(replace(self, used_vectors=n) for n in range(1, len(self.vectors)))

    @property
    def row_step(self) -> Record:
        return Record(torch.float32, 1)

    @property
    def planes(self) -> tuple[Record, ...]:
        return (Record(self.dtype, self.width),)

    @property
    def tile_heights(self) -> tuple[int, ...]:
        return self.target.tile_rows, 4, 2, 1

    @property
    def widened(self) -> Scheme:
        """Widening takes the units that multiply, so with many rows it is done once for all."""
        return self if self.dtype == torch.float32 else replace(self, dtype=torch.float32)

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        for i in k.vectors(self.depth):
            row[Lanes(i.start, i.count)] = i.keep(read(i), 0.0)

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        tile = Tile(k, len(rows), len(self.vectors))
        next_tile = len(rows) * (self.row_size if self.row_stride is None else self.row_stride)

        def add(first: Int, count: int) -> None:
            inputs, plane = [row.offset(first) for row in rows], panel.planes[0].offset(first)
            for offset in range(count):
                tile.add([row[offset, 0] for row in inputs], self._load(plane.at(offset)))

        is_tallest, is_any_depth = len(rows) == self.target.tile_rows, self.row_stride is not None
        whole = steps - steps % self.unroll if is_any_depth else steps
        with k.loop(0, whole, self.unroll) as first:
            ahead.fetch(len(rows), self.unroll)
            if is_tallest:  # The next tile's rows follow these.
                for staged in rows:
                    staged.offset(first + next_tile).prefetch()
            if is_any_depth:  # It has many tiles, and each step written out takes time to compile.
                written = 4 if is_tallest and self.used_vectors is None else 2
                with k.loop(0, self.unroll, written) as part:
                    add(first + part, written)
            else:
                add(first, self.unroll)
        if is_any_depth:
            with k.loop(whole, steps) as step:
                add(step, 1)
        for row, total in enumerate(sums):
            products = self._in_order([tile[row, vector] for vector in range(len(self.vectors))])
            for i, product in zip(self.vectors, products, strict=True):
                total[i] += product

    def _load(self, step: Array) -> list[Value]:
        """A step's weights. bfloat16 widens fastest into even columns and odd ones."""
        if self.dtype != torch.bfloat16:
            return [step[i] for i in self.vectors]
        words = step.view(torch.int32, self.width // 2)
        pairs = [words[i] for i in self.vectors[: len(self.vectors) // 2]]
        return [
            half.view(torch.float32) for pair in pairs for half in (pair << 16, pair & -(2**16))
        ]

    def _in_order(self, sums: Sequence[Value]) -> Sequence[Value]:
        """Undo the order of `_load`."""
        if self.dtype != torch.bfloat16:
            return sums
        lanes = self.target.lanes
        woven = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return [half for even, odd in pairs for half in even.shuffle(woven, odd).halves(2 * lanes)]

    def pack(self, k: Kernel, column: Callable[[Int], Array], count: Int, panel: Panel) -> None:
        """Fill `panel` with the first `count` weights of each `column`, a square at a time."""
        with k.loop(0, self.width, k.lanes) as first:
            columns = [column(first + lane) for lane in range(k.lanes)]
            for i in k.vectors(count):
                for lane, weights in enumerate(transpose([each[i] for each in columns])):
                    panel.planes[0][i.start + lane, Lanes(first, k.lanes)] = weights

    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        with k.loop(self.depth) as step:
            write(Lanes(step, 1), panel.planes[0][step, Lanes(column, 1)])
