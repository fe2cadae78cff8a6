"""Instructions that multiply a matrix of bytes by a matrix of bytes: Arm's `smmla`, and AMX.

They give the exact integers that a `ByteDot` gives, so a row's bits do not depend on which is used.
If not `is_native`, the instruction is written out in generic ones, so that any processor can test
the layouts and loops around it.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from llvmlite import ir

from braze.backends.cpu.instructions import ByteDot
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, concat, constant, intrinsic
from braze.backends.cpu.language.values import as_value, call_intrinsic
from braze.system.cpus import request_amx


@dataclass(frozen=True)
class MatrixUnit(ABC):
    """Multiplies a tile of `rows` rows of signed bytes by a panel of weights.

    Both come in words of four bytes along the depth. Weights are as signed as the target's `dot`
    takes them.
    """

    rows: ClassVar[int]
    is_native: bool = True

    def is_permitted(self) -> bool:
        """Whether the operating system lets this process use it."""
        return True

    def arrange(self, first: Value, second: Value) -> tuple[Value, Value]:
        """Two consecutive words of a vector of columns, as `products` wants to find them."""
        return first, second

    @contextmanager
    def enabled(self, k: Kernel, words: int, is_used: Value) -> Iterator[None]:
        """Goes around calls of `products` over this many words."""
        yield

    @abstractmethod
    def products(
        self, k: Kernel, inputs: Sequence[Array], weights: Array, words: int
    ) -> list[list[Value]]:
        """Each row's first `words` words times arranged `weights` [words, width], by vector."""


@dataclass(frozen=True)
class Smmla(MatrixUnit):
    """Arm's i8mm: 2 rows by 2 columns by 8 bytes in one register, twice the work of `sdot`."""

    rows = 6

    def arrange(self, first: Value, second: Value) -> tuple[Value, Value]:
        return first.shuffle((0, 4, 1, 5), second), first.shuffle((2, 6, 3, 7), second)

    def products(
        self, k: Kernel, inputs: Sequence[Array], weights: Array, words: int
    ) -> list[list[Value]]:
        pairs, vectors = list(zip(inputs[::2], inputs[1::2], strict=True)), k.target.tile_vectors
        sums = [[constant(0, torch.int32, 4)] * 2 * vectors for _ in pairs]
        for word in range(0, words, 2):
            lefts = [concat([row[Lanes(word, 2)] for row in pair]) for pair in pairs]
            for place in range(2 * vectors):
                right = weights[word + place % 2, Lanes(place // 2 * 4, 4)]
                for left, totals in zip(lefts, sums, strict=True):
                    totals[place] = self._step(totals[place], left, right)
        return [
            [a.shuffle(lanes, b) for a, b in zip(totals[::2], totals[1::2], strict=True)]
            for totals in sums
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def _step(self, sums: Value, left: Value, right: Value) -> Value:
        """Add half `i` of `left` times half `j` of `right` to lane `2 * i + j`."""
        if self.is_native:
            operands = sums, left.view(torch.int8), right.view(torch.int8)
            return intrinsic(_SMMLA, torch.int32, 4, *operands).pinned()
        for n in range(2):
            rows, columns = left.shuffle((n, n, n + 2, n + 2)), right.shuffle((n, n + 2, n, n + 2))
            sums = ByteDot(None, 0).step(sums, columns, rows)
        return sums


_SMMLA = "llvm.aarch64.neon.smmla.v4i32.v16i8"
# An AMX register has up to 16 rows of 16 words. The first four hold a tile's sums.
_TILE_WORDS = 16
_SUMS, _INPUTS, _WEIGHTS = range(4), 4, (5, 6)


@dataclass(frozen=True)
class Amx(MatrixUnit):
    """Intel's tile registers: 16 rows by 16 columns by up to 64 bytes in one instruction."""

    rows = 16

    def is_permitted(self) -> bool:
        return not self.is_native or request_amx()

    def shapes(self, words: int) -> list[tuple[int, int]]:
        """Each register's rows, and its words in a row."""
        sums, weights = (self.rows, _TILE_WORDS), (words, _TILE_WORDS)
        return [sums] * len(_SUMS) + [(self.rows, words)] + [weights] * len(_WEIGHTS)

    def configuration(self, words: int) -> bytes:
        """What `ldtilecfg` reads: palette 1, each register's bytes in a row, and then its rows."""
        rows, sizes = zip(*(self.shapes(words) + [(0, 0)] * 16)[:16], strict=True)
        return struct.pack("<B15x16H16B", 1, *(4 * size for size in sizes), *rows)

    @contextmanager
    def enabled(self, k: Kernel, words: int, is_used: Value) -> Iterator[None]:
        """Registers are released afterwards, or every context switch would save their 8 KB."""
        if not self.is_native:
            yield
            return
        with k.when(is_used):
            memory = k.scratch(torch.uint8, 64)
            memory[Lanes(0, 64)] = constant(list(self.configuration(words)), torch.uint8)
            _tile_call("ldtilecfg", (), memory.pointer)
        yield
        with k.when(is_used):
            _tile_call("tilerelease", ())

    def products(
        self, k: Kernel, inputs: Sequence[Array], weights: Array, words: int
    ) -> list[list[Value]]:
        tiles = _Tiles() if self.is_native else _EmulatedTiles(k, self.shapes(words))
        # A register loads rows at one stride, and gathered rows have none.
        left = k.scratch(torch.int32, self.rows, _TILE_WORDS)
        sums = k.scratch(torch.int32, len(_SUMS), self.rows, _TILE_WORDS)
        for number, row in enumerate(inputs):
            left[number, Lanes(0, words)] = row[Lanes(0, words)]
        tiles.load(_INPUTS, left)
        for vector in _SUMS:
            tiles.zero(vector)
            tiles.load(_WEIGHTS[vector % 2], weights.offset(0, vector * _TILE_WORDS))
            tiles.multiply(vector, _INPUTS, _WEIGHTS[vector % 2])
        for vector in _SUMS:
            tiles.store(vector, sums.at(vector))
        i = Lanes(0, _TILE_WORDS)
        return [[sums[vector, row, i] for vector in _SUMS] for row in range(self.rows)]


class _Tiles:
    """AMX's instructions, on registers by number and on int32 matrices in memory."""

    def zero(self, tile: int) -> None:
        _tile_call("tilezero", (tile,))

    def load(self, tile: int, memory: Array) -> None:
        _tile_call("tileloadd64", (tile,), memory.pointer, as_value(4 * memory.strides[0]).ir)

    def store(self, tile: int, memory: Array) -> None:
        _tile_call("tilestored64", (tile,), memory.pointer, as_value(4 * memory.strides[0]).ir)

    def multiply(self, sums: int, signed: int, unsigned: int) -> None:
        _tile_call("tdpbsud", (sums, signed, unsigned))


class _EmulatedTiles(_Tiles):
    """The same, on registers of these shapes in scratch."""

    def __init__(self, k: Kernel, shapes: Sequence[tuple[int, int]]) -> None:
        self._k, self._shapes = k, shapes
        self._tiles = [k.scratch(torch.int32, *shape) for shape in shapes]

    def zero(self, tile: int) -> None:
        for row, i in self._rows(tile):
            self._tiles[tile][row, i] = 0

    def load(self, tile: int, memory: Array) -> None:
        for row, i in self._rows(tile):
            self._tiles[tile][row, i] = memory[row, i]

    def store(self, tile: int, memory: Array) -> None:
        for row, i in self._rows(tile):
            memory[row, i] = self._tiles[tile][row, i]

    def multiply(self, sums: int, signed: int, unsigned: int) -> None:
        rows, words = self._shapes[signed]
        # The processor faults on shapes that do not fit.
        assert (rows, self._shapes[unsigned]) == (self._shapes[sums][0], (words, _TILE_WORDS))
        total, left, right = (self._tiles[tile] for tile in (sums, signed, unsigned))
        for row, i in self._rows(sums):
            with self._k.loop(words) as word:
                spread = left[row, word].broadcast(i.count)
                total[row, i] = ByteDot(None, 128).step(total[row, i], right[word, i], spread)

    def _rows(self, tile: int) -> Iterator[tuple[Value, Lanes]]:
        rows, words = self._shapes[tile]
        with self._k.loop(rows) as row:
            yield row, Lanes(0, words)


def _tile_call(name: str, tiles: Sequence[int], *operands: Any) -> None:
    numbers = [constant(tile, torch.int8).ir for tile in tiles]
    call_intrinsic(f"llvm.x86.{name}", ir.VoidType(), [*numbers, *operands])
