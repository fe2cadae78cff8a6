"""Products of int8 inputs with integer codes that are not rotated, such as GGUF's and AWQ's.

Inputs take a scale for each run of 32. A unit is what shares both scales: a run, or a group of 16.
Its dot product is exact, and goes into the row's float sums in order of depth. Offsets come in as
one more product, with the sum of the unit's inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from braze.backends.base.codes import EACH_BYTE
from braze.backends.base.formats import RUN
from braze.backends.base.quantized import QuantizedMatrix, row_parts
from braze.backends.cpu.kernels.matmul.codes import RUN_WORDS, widen_scale
from braze.backends.cpu.kernels.matmul.integers import Bytes, IntegerScheme, Sums
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record
from braze.backends.cpu.language import (
    Array,
    Int,
    Kernel,
    Lanes,
    Value,
    concat,
    constant,
    fma,
    maximum,
)
from braze.backends.cpu.language.maths import nearest_int

# Keeps the inverse of a scale finite.
_SMALLEST_SCALE = 2.0**-120
# A staged run: its words, its scale, each unit's sum of inputs, and each unit's first dot sum.
_SCALE = RUN_WORDS
# The most that a pair of inputs adds to an int16 sum for each unit of a weight's byte.
_PAIR = 2 * 127
_INT16_MAX = 2**15 - 1


@dataclass(frozen=True)
class GroupedScheme(IntegerScheme):
    """A step is the runs that share a float scale.

    A wide step's factors are each unit's scale, and its offset if the format has any.
    """

    @property
    def runs(self) -> int:
        return 1

    @property
    def step_size(self) -> int:
        return self.format.column_multiple

    @property
    def row_step(self) -> Record:
        return Record(torch.int32, self.step_runs * self._staged_words)

    @property
    def planes(self) -> tuple[Record, ...]:
        if self.is_wide:
            factors = self.step_runs * self._units * self._kinds * self.width
            return self.wide_plane, Record(torch.float32, factors)
        codes = (Record(each.dtype, each.size * self.step_runs) for each in self.code_planes)
        return *codes, *(Record(dtype, n * self.width) for dtype, n in self._scale_parts.values())

    @property
    def unit_words(self) -> int:
        return RUN_WORDS // self._units

    @property
    def _units(self) -> int:
        """How many units a run has."""
        return max(RUN // self.format.group, 1)

    @property
    def _kinds(self) -> int:
        """How many factors a unit has."""
        return 1 + (self.format.offset is not None)

    @property
    def _largest_byte(self) -> int:
        levels = self.format.integers
        return (1 << self.format.bits) - 1 if isinstance(levels, range) else max(levels) + self.zero

    @property
    def _sums_fit_int16(self) -> bool:
        """Whether a target without VNNI can sum a whole unit in int16, wrapping on the way."""
        largest_level = max(abs(self.zero), abs(self._largest_byte - self.zero))
        words = RUN_WORDS // self._units
        return self.target.dot.narrow and largest_level * _PAIR * words <= _INT16_MAX

    @property
    def _staged_words(self) -> int:
        return RUN_WORDS + 1 + 2 * self._units

    @property
    def _scale_parts(self) -> dict[str, tuple[torch.dtype, int]]:
        parts = row_parts(self.format, self.step_size)
        return {name: part for name, part in parts.items() if name != "codes"}

    def to_planes(self, matrix: QuantizedMatrix) -> list[Tensor]:
        return [*self.deal(matrix.codes), *(matrix.tensors()[name] for name in self._scale_parts)]

    def from_planes(self, planes: Sequence[Tensor]) -> dict[str, Tensor]:
        others = zip(self._scale_parts, planes[len(self.code_planes) :], strict=True)
        return {"codes": self.gather(planes), **dict(others)}

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        runs = row.view(torch.int32, self.stored_depth // RUN, self._staged_words)
        for i in k.vectors(self.stored_depth, RUN):
            values, run = read(i), runs.at(i.start // RUN)
            # Adding 0 times the values makes the scale NaN if any of them is not finite.
            scale = maximum(abs(values).max() * (1 / 127), _SMALLEST_SCALE) + (values * 0.0).sum()
            codes = nearest_int(values * (1.0 / scale))
            totals = codes.fold(Value.__add__, RUN // self._units)
            run[Lanes(0, RUN_WORDS)] = codes.to(torch.int8).view(torch.int32)
            run[_SCALE] = scale.view(torch.int32)
            run[Lanes(_SCALE + 1, self._units)] = (totals.to(torch.float32) * scale).view(
                torch.int32
            )
            if self._sums_fit_int16:  # Each half of a word sums every other pair of inputs.
                totals = codes.fold(Value.__add__, 2)
                while totals.lanes > 2 * self._units:
                    totals = Value.__add__(*totals.halves(totals.lanes // self._units))
            starts = totals * -self.zero
            starts = starts.to(torch.int16).view(torch.int32) if self._sums_fit_int16 else starts
            run[Lanes(_SCALE + 1 + self._units, self._units)] = starts

    def widen(self, k: Kernel, panel: Panel, steps: Int, wide: Panel) -> None:
        with k.loop(steps) as step:
            planes, wide_planes = panel.at(step), wide.at(step)
            self._widen_factors(k, planes, wide_planes[1])
            self.widen_codes(k, planes, wide_planes)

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
            planes = panel.at(step)
            factors = (
                planes[1] if self.is_wide else k.scratch(*replace(self, is_wide=True).planes[1])
            )
            if not self.is_wide:
                self._widen_factors(k, planes, factors)
            with k.loop(self.step_runs) as run:
                inputs = [row.at(step).offset(run * self._staged_words) for row in rows]
                for unit in range(self._units):
                    products = self._dot(k, inputs, planes, run, unit, ahead)
                    own = self._by_unit(factors).at(run * self._units + unit)
                    self._add(products, inputs, unit, own, sums)

    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        factors = k.scratch(torch.float32, self.step_runs * self._units, self._kinds)
        with k.loop(self.steps) as step:
            planes = panel.at(step)
            for unit, kinds in enumerate(self._factors(planes, Lanes(column, 1))):
                for kind, value in enumerate(kinds):
                    factors[unit, kind] = value[0]
            with k.loop(self.step_runs) as run:
                own, units = factors.offset(run * self._units), range(self._units)
                scale, *offset = (
                    concat([own[unit, kind].broadcast(RUN // self._units) for unit in units])
                    for kind in range(self._kinds)
                )
                levels = self.column_levels(self.run_planes(planes, run), column)
                values = levels.to(torch.float32) * scale
                i = Lanes(step * self.step_size + run * RUN, RUN)
                write(i, values + offset[0] if offset else values)

    def _by_unit(self, factors: Array) -> Array:
        return factors.view(torch.float32, self.step_runs * self._units, self._kinds, self.width)

    def _widen_factors(self, k: Kernel, planes: Sequence[Array], factors: Array) -> None:
        with k.loop(0, self.width, k.lanes * self.strips) as first:
            i = Lanes(first, k.lanes)
            for unit, values in enumerate(self._factors(planes, i)):
                for kind, value in enumerate(values):
                    self._by_unit(factors)[unit, kind, i] = value

    def _factors(self, planes: Sequence[Array], columns: Lanes) -> list[list[Value]]:
        """For each unit of a step, the scale and any offset of some columns."""
        format, parts = self.format, {}
        for (name, (_, count)), plane in zip(
            self._scale_parts.items(), planes[len(self.code_planes) :], strict=True
        ):
            parts[name] = [plane[columns + index * self.width] for index in range(count)]
        groups = []
        for span, stored in enumerate(parts["scales"]):
            floats = [widen_scale(stored)]
            if format.offset == "minimum":
                floats.append(parts["offsets"][span])
            elif format.offset == "zero_point":
                floats.append(-floats[0] * parts["offsets"][span].to(torch.float32))
            if format.subgroups == 1:
                groups.append(floats)
                continue
            for group in range(format.subgroups):
                numbers = (group + kind * format.subgroups for kind in range(self._kinds))
                subscales = (self._subscale(parts["subscales"], number) for number in numbers)
                groups.append([a * b for a, b in zip(floats, subscales, strict=True)])
        return [group for group in groups for _ in range(max(format.group // RUN, 1))]

    def _subscale(self, words: Sequence[Value], number: int) -> Value:
        bits = self.format.subscale_bits
        word, shift = divmod(number * bits, 32)
        field = words[word]
        if shift + bits > 32:
            field, shift = field >> shift & (1 << 32 - shift) - 1 | words[word + 1] << 32 - shift, 0
        if self.format.offset is None:
            return (field << 32 - shift - bits >> 32 - bits).to(torch.float32)
        return (field >> shift & (1 << bits) - 1).to(torch.float32)

    def _dot(
        self,
        k: Kernel,
        inputs: Sequence[Array],
        planes: Sequence[Array],
        run: Value,
        unit: int,
        ahead: Prefetcher,
    ) -> Sums:
        """A unit's exact int32 products."""
        dot, size = self.target.dot, self.unit_words
        zero, words = constant(0, torch.int32, k.lanes), range(unit * size, (unit + 1) * size)
        starts = [row[_SCALE + 1 + self._units + unit] if self.zero else 0 for row in inputs]
        if self.matrix_unit is not None:
            own = [row.offset(words[0]) for row in inputs]
            return self.unit_products(k, own, planes, run * RUN_WORDS + words[0], starts, ahead)
        totals = [[zero + start] * len(self.vectors) for start in starts]
        weights = self.run_bytes(planes, run)
        if not dot.narrow or self._sums_fit_int16:
            tile = self.add_words(k, dot, inputs, weights, words, totals, ahead)
            return [[*map(dot.total, sums)] for sums in tile]
        for shift, largest, load in self._digits(weights):
            span = min(size, 1 << (_INT16_MAX // (_PAIR * largest)).bit_length() - 1)
            for first in words[::span]:
                tile = [[zero] * len(self.vectors) for _ in inputs]
                part = range(first, first + span)
                tile = self.add_words(k, dot, inputs, load, part, tile, None if shift else ahead)
                for total, sums in zip(totals, tile, strict=True):
                    total[:] = (
                        a + (dot.total(b) << shift) for a, b in zip(total, sums, strict=True)
                    )
        return totals

    def _digits(self, weights: Bytes) -> list[tuple[int, int, Bytes]]:
        """Bytes whose pairs of products would saturate int16 are multiplied a nibble at a time.

        Each digit has its shift, its largest value, and what loads it.
        """
        if self._largest_byte * _PAIR <= _INT16_MAX:
            return [(0, max(self._largest_byte, 1), weights)]
        return [
            (0, 15, lambda word, i: weights(word, i) & 15 * EACH_BYTE),
            (4, 15, lambda word, i: weights(word, i) >> 4 & 15 * EACH_BYTE),
        ]

    def _add(
        self,
        products: Sums,
        inputs: Sequence[Array],
        unit: int,
        factors: Array,
        sums: Sequence[Array],
    ) -> None:
        scales = [factors[0, i] for i in self.vectors]
        for row, wholes, total in zip(inputs, products, sums, strict=True):
            input_scale, input_sum = (
                row[n].view(torch.float32) for n in (_SCALE, _SCALE + 1 + unit)
            )
            for i, whole, scale in zip(self.vectors, wholes, scales, strict=True):
                value = fma(whole.to(torch.float32), scale * input_scale, total[i])
                total[i] = fma(factors[1, i], input_sum, value) if self._kinds == 2 else value
