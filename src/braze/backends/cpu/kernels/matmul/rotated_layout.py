"""Where a rotated format's codes and scales lie in a panel, and how a matrix is rounded to them.

A block is 16 words of four bytes. Word `j` of half `h` holds its values `32h + j + (0, 8, 16, 24)`,
so packing words takes no shuffle across lanes.

Before VNNI, x86 adds byte products in pairs into int16. Words are then laid out so that each int16
sum covers one run of 16 values, and both sides are scaled so that a run's length is at most 181.
By Cauchy-Schwarz its dot product is at most 181**2, which fits. So sums may wrap on the way, and
are widened once per half block instead of once per word, which nearly doubles the speed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from braze.backends.base.codes import pack_codes, unpack_codes
from braze.backends.base.formats import BLOCK, RUN, WeightFormat
from braze.backends.base.quantized import QuantizedMatrix, row_pieces
from braze.backends.cpu.kernels.matmul.codes import CodeScheme
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record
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
    minimum,
    where,
)
from braze.backends.cpu.language.maths import nearest_int
from braze.backends.cpu.language.storage import rounded

SHORT_RUN = 16
_LONGEST_RUN = 181
# Rounding moves each of a run's 16 values by up to a half, and so its length by up to 2.
_RUN_LENGTH = _LONGEST_RUN - 2
# Smaller values would underflow when squared.
_SMALLEST_SCALE = 2.0**-60
# `hadamard` makes a block this many times as long as the stored form's rotation does.
_GAIN = 8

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


def to_words(codes: Value) -> Value:
    """The low bytes of a block's 64 integers, as 16 words."""
    words = []
    for half in codes.halves(BLOCK):
        a, b, c, d = (half[start : start + 8] for start in range(0, 32, 8))
        words.append(a & 0xFF | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24)
    return concat(words)


def _from_words(words: Value) -> Value:
    """The 64 bytes of a block, in order."""
    return words.shuffle(lane // 32 * 32 + lane % 8 * 4 + lane % 32 // 8 for lane in range(BLOCK))


def packs_short_runs(format: WeightFormat) -> bool:
    """Whether `RotatedLayout.pack` keeps the runs of this format short enough for int16 sums."""
    return (isinstance(format.levels, range) and not format.trials) or _levels_are_small(format)


def has_short_runs(matrix: QuantizedMatrix) -> bool:
    """Whether the runs of these codes are, though they may have been made for another target."""
    format = matrix.format
    if _levels_are_small(format):
        return True
    if not isinstance(format.levels, range):
        return False
    for rows in row_pieces(*matrix.shape):
        levels = unpack_codes(matrix.codes[rows], format).int() + format.levels[0]
        if (levels.square().view(-1, SHORT_RUN).sum(1) > _LONGEST_RUN**2).any():
            return False
    return True


def _levels_are_small(format: WeightFormat) -> bool:
    levels = format.integers
    if isinstance(levels, range):  # Stored codes may pass the last level.
        levels = levels[0], levels[0] + (1 << format.bits) - 1
    return SHORT_RUN * max(level**2 for level in levels) <= _LONGEST_RUN**2


@dataclass(frozen=True)
class RotatedLayout(CodeScheme):
    """A step is a block. A microkernel reads it through `load_bytes` and `load_scales` alone."""

    @property
    def group(self) -> int:
        return self.format.group

    @property
    def runs(self) -> int:
        return BLOCK // RUN

    @property
    def step_size(self) -> int:
        return BLOCK

    @property
    def planes(self) -> tuple[Record, ...]:
        return *self.code_planes, Record(self.format.scale_dtype, BLOCK // self.group * self.width)

    def scales(self, block: Block) -> Array:
        """The block's scales, [groups, width]."""
        return block[-1].view(self.format.scale_dtype, BLOCK // self.group, self.width)

    def load_scales(self, block: Block, group: Int, columns: Lanes) -> Value:
        """The float32 scales of one group of a block, for a vector of columns."""
        return self.scales(block)[group, columns]

    def to_planes(self, matrix: QuantizedMatrix) -> list[Tensor]:
        codes = unpack_codes(matrix.codes, self.format)
        woven = codes.reshape(len(codes), -1, 4, 8).transpose(2, 3).flatten(1)
        return [*self.deal(pack_codes(woven, self.format)), matrix.scales * _GAIN]

    def from_planes(self, planes: Sequence[Tensor]) -> dict[str, Tensor]:
        woven = unpack_codes(self.gather(planes), self.format)
        codes = woven.reshape(len(woven), -1, 8, 4).transpose(2, 3).flatten(1)
        return {"codes": pack_codes(codes, self.format), "scales": planes[-1] / _GAIN}

    def _blocks(self, k: Kernel) -> Iterator[tuple[Int, Lanes]]:
        for i in k.vectors(self.depth, BLOCK):
            yield i.start // BLOCK, i

    def _scale(self, block: Value, sizes: Value, highest: int = 127) -> Value:
        """The least scale that keeps `sizes` within `highest`, and the block's runs short."""
        scale = sizes.max() * (1 / highest)
        if self.target.dot.narrow:
            longest = (block * block).fold(Value.__add__, SHORT_RUN).max().sqrt()
            scale = maximum(longest * (1 / _RUN_LENGTH), scale)
        return maximum(scale, _SMALLEST_SCALE)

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
            self._pack_block(k, hadamard(values.value), panel.at(step), column)

    def _pack_block(self, k: Kernel, values: Value, block: Block, column: Value) -> None:
        format, codes = self.format, []
        levels = format.integers
        for index, first in enumerate(range(0, BLOCK, self.group)):
            group = values[first : first + self.group]
            if format.trials:
                scale = rounded(_search_scale(k, format, group), format.scale_dtype)
                relative = where(scale == 0.0, 0.0, group / scale)
            else:
                scale = self._scale(group, abs(group), min(-levels[0], levels[-1]))
                # Raised first, so that rounding to bfloat16 cannot lower it.
                scale = rounded(scale * (1 + 2**-8), format.scale_dtype)
                relative = group * (1.0 / scale)
            codes.append(_nearest(relative, levels, range(len(levels)), torch.int32))
            self.scales(block)[index, column] = scale
        self.store_codes(block, to_words(concat(codes)), column)

    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        for step, i in self._blocks(k):
            block = panel.at(step)
            scales = [self.scales(block)[group, column] for group in range(BLOCK // self.group)]
            spread = concat([(scale * (1 / BLOCK)).broadcast(self.group) for scale in scales])
            levels = _from_words(self.column_levels(block, column))
            write(i, hadamard(levels.to(torch.float32) * spread))


def _nearest(
    values: Value, levels: Sequence[int], results: Sequence[int], dtype: torch.dtype
) -> Value:
    """For each value, the entry of `results` that goes with the nearest level."""
    if isinstance(levels, range):
        level = nearest_int(minimum(maximum(values, levels[0]), levels[-1]))
        return (level + (results[0] - levels[0])).to(dtype)
    nearest = constant(results[0], dtype, values.lanes)
    for code in range(1, len(levels)):
        nearest = where(values > (levels[code - 1] + levels[code]) / 2, results[code], nearest)
    return nearest


def _search_scale(k: Kernel, format: WeightFormat, group: Value) -> Value:
    """Round at each trial scale, refit the scale by least squares, and keep the closest."""
    high, low = group.max(), group.min()
    largest = where(high > -low, high, low)
    relative = where(largest == 0.0, 0.0, group / largest)
    trials = k.scratch(torch.float32, len(format.trials))
    trials[Lanes(0, len(format.trials))] = (
        constant(format.trials, torch.float32) * format.integers[0]
    )

    best_scale, best_fit = Var(0.0), Var(0.0)
    with k.loop(len(format.trials)) as trial:
        levels = _nearest(relative * trials[trial], format.integers, format.integers, torch.float32)
        overlap = (levels * relative).sum()
        scale = overlap / maximum((levels * levels).sum(), 1.0)
        best_scale.value = where(overlap * scale > best_fit.value, scale, best_scale.value)
        best_fit.value = maximum(best_fit.value, overlap * scale)
    return best_scale.value * largest
