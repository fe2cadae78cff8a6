"""Codes in a panel, and integer ones as the bytes that a target's dot product reads.

A panel holds each column's words as `braze.backends.base.codes` packs them, with the same word of
all its columns side by side.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from braze.backends.base.codes import EACH_BYTE, as_dtype
from braze.backends.base.formats import RUN, WeightFormat
from braze.backends.base.quantized import QuantizedMatrix
from braze.backends.cpu.kernels.matmul.scheme import Record, Scheme
from braze.backends.cpu.language import Array, Lanes, Value, concat, constant, where

RUN_WORDS = RUN // 4
"""A run of codes, or of inputs, fills this many int32 when each takes a byte."""

_MOST_PLANES = 5


def widen_scale(scale: Value) -> Value:
    """A loaded scale as float32. The lowest two exponents stand for subnormal numbers."""
    if scale.dtype.is_floating_point:
        return scale
    exponent = scale.to(torch.int32)
    subnormal = constant(1 << 21, torch.int32) << (exponent & 1)
    return where(exponent < 2, subnormal, exponent - 1 << 23).view(torch.float32)


@dataclass(frozen=True)
class QuantizedScheme(Scheme):
    """A format's codes and scales, of which each row stores `stored_depth` with its padding."""

    format: WeightFormat
    stored_depth: int

    @property
    @abstractmethod
    def step_size(self) -> int:
        """How many weights of a row a step holds."""

    @property
    def steps(self) -> int:
        return self.stored_depth // self.step_size

    @abstractmethod
    def to_planes(self, matrix: QuantizedMatrix) -> list[Tensor]:
        """What each plane holds of each row of `matrix`, as [rows, values]."""

    @abstractmethod
    def from_planes(self, planes: Sequence[Tensor]) -> dict[str, Tensor]:
        """The inverse of `to_planes`: the rows' parts, by name."""


@dataclass(frozen=True)
class CodeScheme(QuantizedScheme):
    """What the schemes of integer codes share. A step's first planes hold its codes."""

    @property
    @abstractmethod
    def runs(self) -> int:
        """How many runs of codes `word` can address from one place in the planes."""

    @property
    def code_planes(self) -> tuple[Record, ...]:
        """The words of `runs` runs are dealt out over these planes, each run over all of them."""
        words = self.format.bits
        count = max(n for n in range(1, _MOST_PLANES + 1) if words % n == 0)
        return (Record(torch.int32, self.runs * words // count * self.width),) * count

    @property
    def flips_sign(self) -> bool:
        """Whether codes are held with their top bit flipped, for a dot product of signed bytes."""
        return self.format.bits == 8 and not self.target.dot.weight_offset

    @property
    def zero(self) -> int:
        """What the bytes of `load_bytes` hold for a level of 0."""
        levels = self.format.integers
        if isinstance(levels, range):
            return -levels[0] - 128 * self.flips_sign
        return -min(levels) if self.target.dot.weight_offset else 0

    def deal(self, codes: Tensor) -> Sequence[Tensor]:
        """Packed codes [rows, bytes], as each of the `code_planes` holds them."""
        words = as_dtype(codes ^ 0x80 if self.flips_sign else codes, torch.int32)
        return words.view(len(words), -1, len(self.code_planes)).unbind(2)

    def gather(self, planes: Sequence[Tensor]) -> Tensor:
        """The inverse of `deal`."""
        codes = torch.stack(list(planes[: len(self.code_planes)]), 2).flatten(1).view(torch.uint8)
        return codes ^ 0x80 if self.flips_sign else codes

    def word(self, planes: Sequence[Array], number: int) -> Array:
        """One packed word of every column, [width]."""
        count = len(self.code_planes)
        return planes[number % count].offset(number // count * self.width)

    def load_codes(self, planes: Sequence[Array], word: int, columns: Lanes) -> Value:
        """Codes `4 * word` to `4 * word + 3` of some columns: an int32 each, a byte a code."""
        run, place = divmod(word, RUN_WORDS)
        fields = []
        for low, size in self.format.fields:
            packed = self.word(planes, run * self.format.bits + low + place % size)[columns]
            shift = place // size * size - low
            moved = packed >> shift if shift >= 0 else packed << -shift
            fields.append(moved if size == 8 else moved & ((1 << size) - 1 << low) * EACH_BYTE)
        return _union(fields)

    def load_bytes(self, planes: Sequence[Array], word: int, columns: Lanes) -> Value:
        """The levels of `load_codes` plus `zero`, for a vector of columns."""
        codes, levels = self.load_codes(planes, word, columns), self.format.integers
        if isinstance(levels, range):
            return codes
        return self.look_up([level + self.zero for level in levels], codes)

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """Replace each byte of a register by its entry."""
        entries = tuple(entry % 256 for entry in (*table, *[table[0]] * (16 - len(table))))
        return self.target.lookup(entries, codes.view(torch.uint8)).view(torch.int32)

    def store_codes(self, planes: Sequence[Array], words: Value, column: Value) -> None:
        """Pack one column's codes, which `words` holds a byte each."""
        words = words.view(torch.uint8)
        words = words ^ 0x80 if self.flips_sign else words
        for run in range(self.runs):
            for low, size in self.format.fields:
                field = words[run * RUN : (run + 1) * RUN] >> low & (1 << size) - 1
                starts = range(0, RUN, 4 * size)
                layers = [field[start : start + 4 * size] << start // 4 for start in starts]
                packed = _union(layers).view(torch.int32)
                for index in range(size):
                    self.word(planes, run * self.format.bits + low + index)[column] = packed[index]

    def column_levels(self, planes: Sequence[Array], column: Value) -> Value:
        """One column's levels, as int8, in the order in which its words hold them."""
        words = range(self.runs * RUN_WORDS)
        codes = concat([self.load_codes(planes, word, Lanes(column, 1))[0] for word in words])
        levels, size = self.format.integers, self.target.lanes
        if not isinstance(levels, range):
            table = [level + self.zero for level in levels]
            count = codes.lanes
            picks = (range(start, start + size) for start in range(0, count, size))
            parts = (codes.shuffle(lane % count for lane in lanes) for lanes in picks)
            codes = concat([self.look_up(table, part) for part in parts])[:count]
        return (codes.view(torch.uint8) - self.zero % 256).view(torch.int8)


def _union(parts: Sequence[Value]) -> Value:
    return parts[0] if len(parts) == 1 else parts[0] | _union(parts[1:])
