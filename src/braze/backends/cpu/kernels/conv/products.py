"""How patches are staged, and a tile of them multiplied, for float weights and for int8."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from braze.backends.base.filters import FILTER_FORMAT
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from braze.backends.cpu.language.kernel import CACHE_LINE

STRETCH = CACHE_LINE // 4
"""A tile prefetches once in this many steps."""

# Adding this rounds a float to a whole number, which is then the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_LEAST_RANGE = 1e-30

Sums = list[list[Value]]
"""A tile's results, by output and vector."""


class Chunk(NamedTuple):
    """A run of the depth, which is a group's channels times the taps."""

    first: Value
    length: Value


class Products(ABC):
    """Holds one chunk of one panel of patches, of at most `chunk_size` values a pixel."""

    chunk_size: int
    values_per_step: int

    def __init__(self, k: Kernel) -> None:
        self._k = k
        self._vectors = [Lanes(n * k.lanes, k.lanes) for n in range(k.target.tile_vectors)]
        self.width = len(self._vectors) * k.lanes

    @abstractmethod
    def stage(self, chunk: Chunk, column: Value, copy: Callable[[Array], None]) -> None:
        """Take in the vector at `column`, which `copy` writes to an array [depth, lanes]."""

    @abstractmethod
    def multiply(
        self, chunk: Chunk, outputs: Sequence[Value], vectors: int, fetch: Callable[[], None]
    ) -> Sums:
        """The first `vectors` of the panel times these outputs' weights."""

    def _steps(
        self,
        rows: Sequence[Array],
        ahead: Value,
        count: Value,
        fetch: Callable[[], None],
        step: Callable[[Value], None],
    ) -> None:
        """Loop along `rows` of weights, and prefetch the next tile's, which lie `ahead`."""
        with self._k.loop(0, count, STRETCH) as first:
            for row in rows:
                row.prefetch(first + ahead)
            fetch()
            with self._k.loop(first, minimum(first + STRETCH, count)) as number:
                step(number)


class FloatProducts(Products):
    """`weight` is [out, depth]. A chunk stays in L2, and is long so that weights stream well."""

    chunk_size = 512
    values_per_step = 1

    def __init__(self, k: Kernel, weight: Array) -> None:
        super().__init__(k)
        self._weight = weight
        self._patches = k.scratch(torch.float32, self.chunk_size, self.width)

    def stage(self, chunk: Chunk, column: Value, copy: Callable[[Array], None]) -> None:
        copy(self._patches.offset(0, column))

    def multiply(
        self, chunk: Chunk, outputs: Sequence[Value], vectors: int, fetch: Callable[[], None]
    ) -> Sums:
        tile = Tile(self._k, len(outputs), vectors)
        rows = [self._weight.at(output).offset(chunk.first) for output in outputs]

        def step(n: Value) -> None:
            tile.add(
                [row[n] for row in rows], [self._patches[n, i] for i in self._vectors[:vectors]]
            )

        ahead = self._weight.strides[0] * len(rows)
        self._steps(rows, ahead, chunk.length, fetch, step)  # type: ignore[arg-type]
        return [[tile[row, vector] for vector in range(vectors)] for row in range(len(rows))]


class Codes(NamedTuple):
    """The parts of `PackedFilters`: tensors at a launch, then arrays."""

    words: Any
    scales: Any
    totals: Any


class ByteProducts(Products):
    """Each pixel's chunk is rounded to bytes over its own range, with a whole zero point.

    So one large value costs only its own windows their precision, and zeros stay exact. A window
    that holds NaN or infinity gives NaN.
    """

    chunk_size = FILTER_FORMAT.group
    values_per_step = 4

    def __init__(self, k: Kernel, codes: Codes) -> None:
        super().__init__(k)
        self._codes, self._dot = codes, k.target.dot.widening
        # A narrow dot product saturates on two full bytes. Rounding may add one level more.
        self._levels = 126 if k.target.dot.narrow else 254
        self._floats = k.scratch(torch.float32, self.chunk_size + 4, k.lanes)
        self._words = k.scratch(torch.int32, self.chunk_size // 4, self.width)
        self._scales = k.scratch(torch.float32, self.width)
        self._starts = k.scratch(torch.int32, self.width)  # Minus the zero points.

    def stage(self, chunk: Chunk, column: Value, copy: Callable[[Array], None]) -> None:
        k, floats = self._k, self._floats
        i, place = Lanes(0, k.lanes), Lanes(column, k.lanes)
        copy(floats)
        for padding in range(3):
            floats[chunk.length + padding, i] = 0.0
        flat, four = floats.view(torch.float32, 1), 4 * k.lanes

        low, high, poison = (Var(constant(0, torch.float32, four)) for _ in range(3))
        with k.loop(0, chunk.length, 4) as row:
            values = flat[Lanes(row * k.lanes, four)]
            low.value, high.value = minimum(low.value, values), maximum(high.value, values)
            poison.value = fma(values, 0.0, poison.value)
        least = self._across(minimum, low.value)
        extent = self._across(maximum, high.value) - least
        inverse = where(extent > _LEAST_RANGE, self._levels / extent, 0.0)
        shift = fma(-least, inverse, _ROUNDER)
        signing = 128 - self._dot.weight_offset  # Where the instruction wants both sides signed.
        self._scales[place] = extent / self._levels + self._across(Value.__add__, poison.value)
        self._starts[place] = _ROUNDER_BITS + signing - shift.view(torch.int32)

        with k.loop(0, chunk.length, 4) as row:
            a, b, c, d = (
                fma(floats[row + n, i], inverse, shift).view(torch.int32) for n in range(4)
            )
            word = a & 0xFF | (b & 0xFF) << 8 | c << 16 | d << 24
            self._words[row >> 2, place] = word ^ -0x7F7F7F80 if signing else word

    def _across(self, combine: Callable[[Value, Value], Value], four: Value) -> Value:
        lanes = self._k.lanes
        two = combine(four[: 2 * lanes], four[2 * lanes :])
        return combine(two[:lanes], two[lanes:])

    def multiply(
        self, chunk: Chunk, outputs: Sequence[Value], vectors: int, fetch: Callable[[], None]
    ) -> Sums:
        words, scales, totals = (each.at(chunk.first // self.chunk_size) for each in self._codes)
        rows, columns = [words.at(output) for output in outputs], self._vectors[:vectors]
        sums = [[Var(self._starts[i] * totals[output]) for i in columns] for output in outputs]

        def step(n: Value) -> None:
            patches = [self._words[n, i] for i in columns]
            for row, own in zip(rows, sums, strict=True):
                weights = row[n].broadcast(self._k.lanes)
                # The instruction's unsigned side, which it calls the weights, is the patches here.
                for total, unsigned in zip(own, patches, strict=True):
                    total.value = self._dot.step(total.value, unsigned, weights)

        self._steps(rows, words.strides[0] * len(rows), (chunk.length + 3) >> 2, fetch, step)
        return [
            [
                total.value.to(torch.float32) * scales[output] * self._scales[i]
                for total, i in zip(own, columns, strict=True)
            ]
            for own, output in zip(sums, outputs, strict=True)
        ]
