"""Products of int8 inputs with int8 or int4 weights, in rotated blocks of 64.

A block is 16 words of four bytes. Word `j` of half `h` holds its values `32h + j + (0, 8, 16, 24)`,
so packing words takes no shuffle across lanes.

Before VNNI, x86 adds byte products in pairs into int16. Words are then laid out so that each int16
sum covers one run of 16 values, and both sides are scaled so that a run's length is at most 181.
By Cauchy-Schwarz its dot product is at most 181**2, which fits. So sums may wrap on the way, and
are widened once per half block instead of once per word, which nearly doubles the speed.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from braze.backends.base.weights import BLOCK, INT4_GROUP, INT4_LEVELS, INT4_TRIALS
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record, Scheme
from braze.backends.cpu.language import (
    Array,
    Int,
    Kernel,
    Lanes,
    Value,
    Var,
    concat,
    constant,
    fma,
    maximum,
    where,
)
from braze.backends.cpu.language.maths import nearest_int
from braze.backends.cpu.language.storage import rounded

_WORDS = BLOCK // 4
_WORD_PLANES = 4
# The most that is prefetched from a plane at once.
_FETCH_BYTES = 512
_RUN = 16
# Rounding moves each of a run's 16 values by up to a half, and so its length by up to 2.
_RUN_LENGTH = 181 - 2
# Smaller values would underflow when squared.
_SMALLEST_SCALE = 2.0**-60
# A staged block: its words, its scale, and what the sums start from.
_SCALE, _STARTS, _STAGED_WORDS = _WORDS, _WORDS + 1, _WORDS + 4

Block = Sequence[Array]
"""One step of a panel: its words, dealt out over the first planes, and its scales in the last."""


def hadamard(block: Value) -> Value:
    """Rotate a block, and make it 8 times as long. Done twice, that multiplies it by 64."""
    distance = BLOCK // 2
    while distance:
        signs = constant([-1 if lane & distance else 1 for lane in range(BLOCK)], torch.float32)
        block = fma(block, signs, block.shuffle(lane ^ distance for lane in range(BLOCK)))
        distance //= 2
    return block


def _to_words(codes: Value) -> Value:
    """The low bytes of a block's 64 integers, as 16 words."""
    words = []
    for half in codes.halves(BLOCK):
        a, b, c, d = (half[start : start + 8] for start in range(0, 32, 8))
        words.append(a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24)
    return concat(words)


def _from_words(words: Value) -> Value:
    """The 64 bytes of a block, in order."""
    order = (lane // 32 * 32 + lane % 8 * 4 + lane % 32 // 8 for lane in range(BLOCK))
    return words.view(torch.uint8).shuffle(order)


@dataclass(frozen=True)
class QuantizedScheme(Scheme):
    """What int8 and int4 share. A step is a block."""

    @property
    @abstractmethod
    def group(self) -> int:
        """How many weights share a scale."""

    @property
    @abstractmethod
    def word_size(self) -> int:
        """How many int32 hold one word of every column."""

    @abstractmethod
    def load_words(self, block: Block, word: int) -> list[Value]:
        """One word of every column, as bytes that include the dot product's offset."""

    @abstractmethod
    def pack_block(self, k: Kernel, values: Value, block: Block, column: Value) -> None:
        """Quantise rotated `values` into a column of `block`. Columns are packed in order."""

    @abstractmethod
    def unpack_block(self, block: Block, column: Value) -> Value:
        """A column's 64 levels, not yet scaled."""

    @property
    def steps(self) -> int:
        return -(-self.depth // BLOCK)

    @property
    def row_step(self) -> Record:
        return Record(torch.int32, _STAGED_WORDS)

    @property
    def planes(self) -> tuple[Record, ...]:
        words = Record(torch.int32, _WORDS // _WORD_PLANES * self.word_size)
        return *[words] * _WORD_PLANES, Record(torch.bfloat16, BLOCK // self.group * self.width)

    @property
    def _span(self) -> int:
        """How many values are summed before the sums are widened or scaled."""
        return 2 * _RUN if self.target.dot.narrow else self.group

    @property
    def _fetches(self) -> int:
        """How many times in a step the next weights are prefetched."""
        return max(self.planes[0].nbytes // _FETCH_BYTES, 1)

    def scales(self, block: Block) -> Array:
        """The block's scales, [groups, width]."""
        return block[-1].view(torch.bfloat16, BLOCK // self.group, self.width)

    def word(self, block: Block, word: int) -> Array:
        """One word of every column, [word_size]."""
        return block[word % _WORD_PLANES].offset(word // _WORD_PLANES * self.word_size)

    def _blocks(self, k: Kernel) -> Iterator[tuple[Int, Lanes]]:
        for i in k.vectors(self.depth, BLOCK):
            yield i.start // BLOCK, i

    def _scale(self, block: Value, sizes: Value) -> Value:
        """The least scale that keeps `sizes` within a byte, and the block's runs short enough."""
        scale = sizes.max() * (1 / 127)
        if self.target.dot.narrow:
            longest = (block * block).fold(Value.__add__, _RUN).max().sqrt()
            scale = maximum(longest * (1 / _RUN_LENGTH), scale)
        return maximum(scale, _SMALLEST_SCALE)

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        dot = self.target.dot
        blocks = row.view(torch.int32, self.steps, _STAGED_WORDS)
        for step, i in self._blocks(k):
            block = hadamard(i.keep(read(i), 0.0))
            sizes = abs(block)
            if dot.narrow:
                # A pair's sum must fit a byte too, or its two products could saturate.
                first, second = block.halves(_RUN)
                sizes = maximum(abs(first + second), maximum(*sizes.halves(_RUN)))
            scale = self._scale(block, sizes)
            codes = nearest_int(block * (1.0 / scale))

            # The sums start from what cancels the weights' offset.
            starts = codes.fold(Value.__add__, _RUN if dot.narrow else self._span)
            starts *= -dot.weight_offset
            starts = starts.to(torch.int16).view(torch.int32) if dot.narrow else starts
            blocks[step, Lanes(0, _WORDS)] = _to_words(codes)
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
                weight_scales = [self.scales(block)[first // self.group, i] for i in self.vectors]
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
        dot = self.target.dot
        tile = [[row[_STARTS + span].broadcast(k.lanes)] * len(self.vectors) for row in inputs]
        for word in range(span * self._span // 4, (span + 1) * self._span // 4):
            if word and word * self._fetches % _WORDS == 0:
                ahead.fetch(len(inputs), 1 / self._fetches)
            weights = self.load_words(block, word)
            for row, sums in zip(inputs, tile, strict=True):
                spread = row[word].broadcast(k.lanes)
                sums[:] = (dot.step(*pair, spread) for pair in zip(sums, weights, strict=True))
        return [[dot.total(each) for each in sums] for sums in tile]

    def pack(self, k: Kernel, read: Reader, panel: Panel, column: Value) -> None:
        """Quantise one row of a matrix into a column of `panel`. Columns are packed in order."""
        with k.loop(self.steps) as step:
            values = Var(constant(0, torch.float32, BLOCK))
            with k.when(step < self.depth // BLOCK):
                values.value = read(Lanes(step * BLOCK, BLOCK))
            if self.depth % BLOCK:
                with k.when(step == self.depth // BLOCK):
                    tail = Lanes(self.depth // BLOCK * BLOCK, BLOCK, self.depth)
                    values.value = tail.keep(read(tail), 0.0)
            self.pack_block(k, hadamard(values.value), panel.at(step), column)

    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        for step, i in self._blocks(k):
            block = panel.at(step)
            scales = [self.scales(block)[group, column] for group in range(BLOCK // self.group)]
            spread = concat([(scale * (1 / BLOCK)).broadcast(self.group) for scale in scales])
            write(i, hadamard(self.unpack_block(block, column).to(torch.float32) * spread))


@dataclass(frozen=True)
class Int8Scheme(QuantizedScheme):
    """A byte a weight, and one scale a block."""

    @property
    def group(self) -> int:
        return BLOCK

    @property
    def word_size(self) -> int:
        return self.width

    @property
    def tile_heights(self) -> tuple[int, ...]:
        return self.target.tile_rows, 2, 1

    def load_words(self, block: Block, word: int) -> list[Value]:
        return [self.word(block, word)[i] for i in self.vectors]

    def pack_block(self, k: Kernel, values: Value, block: Block, column: Value) -> None:
        # Raised first, so that rounding to bfloat16 cannot lower it.
        scale = rounded(self._scale(values, abs(values)) * (1 + 2**-8), torch.bfloat16)
        words = _to_words(nearest_int(values * (1.0 / scale)) + self.target.dot.weight_offset)
        for word in range(_WORDS):
            self.word(block, word)[column] = words[word]
        self.scales(block)[0, column] = scale

    def unpack_block(self, block: Block, column: Value) -> Value:
        words = concat([self.word(block, word)[column] for word in range(_WORDS)])
        return (_from_words(words) - self.target.dot.weight_offset).view(torch.int8)


@dataclass(frozen=True)
class Int4Scheme(QuantizedScheme):
    """A panel's first columns take the low nibbles and its last the high; a table widens them.

    The levels are at most 45, so their runs are short enough for int16 sums.
    """

    @property
    def group(self) -> int:
        return INT4_GROUP

    @property
    def word_size(self) -> int:
        return self.width // 2

    @property
    def tile_heights(self) -> tuple[int, ...]:
        return self.target.tile_rows - 2, 2, 1  # The table and its mask take registers.

    def load_words(self, block: Block, word: int) -> list[Value]:
        table = tuple((level + self.target.dot.weight_offset) % 256 for level in INT4_LEVELS)
        packed = [self.word(block, word)[i] for i in self.vectors[: len(self.vectors) // 2]]
        nibbles = [*packed, *(each >> 4 for each in packed)]
        codes = (each.view(torch.uint8) & 0xF for each in nibbles)
        return [self.target.lookup(table, each).view(torch.int32) for each in codes]

    def pack_block(self, k: Kernel, values: Value, block: Block, column: Value) -> None:
        codes = []
        for group, half in enumerate(values.halves(BLOCK)):
            scale = rounded(_search_scale(k, half), torch.bfloat16)
            codes.append(_nearest(where(scale == 0.0, 0.0, half / scale), range(16), torch.int32))
            self.scales(block)[group, column] = scale
        words, is_high = _to_words(concat(codes)), column >= self.word_size
        for word in range(_WORDS):
            both = self.word(block, word).offset(column % self.word_size)
            both[0] = where(is_high, both[0] | words[word] << 4, words[word])

    def unpack_block(self, block: Block, column: Value) -> Value:
        place, shift = column % self.word_size, (column // self.word_size * 4).to(torch.int32)
        words = concat([self.word(block, word)[place] for word in range(_WORDS)])
        codes = _from_words(words >> shift) & 0xF
        size, table = 4 * self.target.lanes, tuple(level % 256 for level in INT4_LEVELS)
        pieces = (codes[start : start + size] for start in range(0, BLOCK, size))
        return concat([self.target.lookup(table, piece) for piece in pieces]).view(torch.int8)


def _nearest(values: Value, results: Sequence[int], dtype: torch.dtype) -> Value:
    """For each value, the entry of `results` that goes with the nearest int4 level."""
    nearest = constant(results[0], dtype, values.lanes)
    for code in range(1, 16):
        border = (INT4_LEVELS[code - 1] + INT4_LEVELS[code]) / 2
        nearest = where(values > border, results[code], nearest)
    return nearest


def _search_scale(k: Kernel, group: Value) -> Value:
    """Round at each trial scale, refit the scale by least squares, and keep the closest."""
    high, low = group.max(), group.min()
    largest = where(high > -low, high, low)
    relative = where(largest == 0.0, 0.0, group / largest)
    trials = k.scratch(torch.float32, len(INT4_TRIALS))
    trials[Lanes(0, len(INT4_TRIALS))] = constant(INT4_TRIALS, torch.float32) * INT4_LEVELS[0]

    best_scale, best_fit = Var(0.0), Var(0.0)
    with k.loop(len(INT4_TRIALS)) as trial:
        levels = _nearest(relative * trials[trial], INT4_LEVELS, torch.float32)
        overlap = (levels * relative).sum()
        scale = overlap / maximum((levels * levels).sum(), 1.0)
        best_scale.value = where(overlap * scale > best_fit.value, scale, best_scale.value)
        best_fit.value = maximum(best_fit.value, overlap * scale)
    return best_scale.value * largest
