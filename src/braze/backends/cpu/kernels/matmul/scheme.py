"""What the matmul core needs to know of a number format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.target import Target
from braze.runtime.arithmetic import cdiv

Reader = Callable[[Lanes], Value]
"""Gives the values of one row, as float32, and zero in the lanes that are not in use."""


class Record(NamedTuple):
    """The memory that one step takes."""

    dtype: torch.dtype
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Panel(NamedTuple):
    """Some steps of a panel of weights. Each of its planes is [steps, size].

    A step is spread over planes that lie far apart, because one core draws a fifth more from
    memory through several streams than through one.
    """

    planes: tuple[Array, ...]

    def offset(self, step: Int) -> "Panel":
        return Panel(tuple(plane.offset(step) for plane in self.planes))

    def at(self, step: Int) -> list[Array]:
        """One step's part of each plane."""
        return [plane.at(step) for plane in self.planes]


@dataclass(frozen=True)
class Scheme(ABC):
    """How rows and weights of `depth` values are laid out, and how a tile of them is multiplied.

    Weights lie in panels of `width` output columns. A panel and a staged input row are each a run
    of steps along the depth, so both are read in order. With `strips`, a tile covers only every
    `strips`-th vector of a panel, so that as many threads can share it.
    """

    target: Target
    depth: int
    strips: int = field(default=1, kw_only=True)

    @property
    def width(self) -> int:
        return self.target.tile_vectors * self.target.lanes

    @property
    def vectors(self) -> list[Lanes]:
        """The columns of a panel that a tile covers."""
        lanes = self.target.lanes
        return [Lanes(start, lanes) for start in range(0, self.width, lanes * self.strips)]

    @cached_property
    def row_size(self) -> int:
        """Elements from one staged row to the next: an odd number of cache lines.

        Rows a power of two apart would compete for the same few places in the cache.
        """
        lines = cdiv(self.steps * self.row_step.nbytes, CACHE_LINE) | 1
        return lines * CACHE_LINE // self.row_step.dtype.itemsize

    @property
    def step_bytes(self) -> int:
        """The size of a step of a panel."""
        return sum(plane.nbytes for plane in self.planes)

    @property
    def widened(self) -> "Scheme":
        """The scheme whose panels the tallest tile reads. If it is another, `widen` fills them."""
        return self

    @property
    def narrowed(self) -> tuple["Scheme", ...]:
        """Forms whose tiles cover only the first `vectors` of a panel, the narrowest first."""
        return ()

    @property
    def adds_each_step(self) -> bool:
        """Whether `multiply` adds step by step to the sums, so that chunks can be any length."""
        return False

    def enabled(self, k: Kernel, is_used: Value) -> AbstractContextManager[None]:
        """Goes around calls of `multiply`, for instructions that must be set up."""
        return nullcontext()

    def widen(self, k: Kernel, panel: Panel, steps: Int, wide: Panel) -> None:
        """Copy `steps` steps of `panel` to one in the form of `widened`."""
        for source, plane, record in zip(panel.planes, wide.planes, self.planes, strict=True):
            with k.loop(steps) as step:
                plane[step, Lanes(0, record.size)] = source[step, Lanes(0, record.size)]

    @property
    @abstractmethod
    def steps(self) -> int: ...

    @property
    @abstractmethod
    def row_step(self) -> Record: ...

    @property
    @abstractmethod
    def planes(self) -> tuple[Record, ...]:
        """A step of a panel, in each plane."""

    @property
    @abstractmethod
    def tile_heights(self) -> tuple[int, ...]:
        """The numbers of rows that `multiply` is written for, from the best down to 1."""

    @abstractmethod
    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        """Write an input row to `row` [row_size], in the form that `multiply` reads."""

    @abstractmethod
    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        """Add `steps` steps of each row times `panel` to that row's `sums` [width].

        A row's result must not depend on the other rows, nor on how many there are.
        """

    @abstractmethod
    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        """Hand the weights of one column of `panel` to `write`."""
