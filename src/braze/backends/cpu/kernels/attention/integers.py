"""The core's tile, with both of its products on integer dot products.

Queries are rounded as the keys are. Softmax weights, times their values' scales, are rounded to
bytes. Integer sums are exact, so a row's result does not depend on the shape of its tile.
"""

from collections.abc import Sequence

import torch

from braze.backends.base import kv_codes
from braze.backends.base.kv_codes import GROUP
from braze.backends.cpu.kernels.attention.codes import WEIGHT_BLOCK, IntegerKeys, quantize
from braze.backends.cpu.kernels.attention.core import Heads, ScoreTile, States
from braze.backends.cpu.kernels.attention.keys import PIECE
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    maximum,
    where,
)
from braze.backends.cpu.language.maths import polynomial

_BLOCKS = PIECE // WEIGHT_BLOCK
# A weight is rounded up from a threshold that varies with its key's position. Plain rounding would
# drop every small weight beside a large one, however much they add up to.
_DITHER = [(key * 7 % 16 + 0.5) / 16 for key in range(WEIGHT_BLOCK)]
# Within 1.1e-4 of 2**x between -0.5 and 0.5, and exact at 0.
_EXP2_TERMS = (1.0, 0.6932829, 0.2422110, 0.0550089)
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves a float32's biased exponent in the low bits.


def _rough_exp2(x: Value) -> Value:
    """`exp2_nonpositive`, to the precision that a byte needs."""
    x = maximum(x, -127.0)
    shifted = x + _ROUNDER
    power = (shifted.view(torch.int32) << 23).view(torch.float32)
    return polynomial(x - (shifted - _ROUNDER), _EXP2_TERMS) * power


class IntegerTile(ScoreTile[IntegerKeys]):
    """A staged query is its words of codes, its scale, and what its sums start from."""

    @staticmethod
    def query_width(heads: Heads) -> int:
        return heads.format.key_words + 2

    @staticmethod
    def stage_query(k: Kernel, heads: Heads, query: Array, scale: Value, staged: Array) -> None:
        (size, _, dtype), words, dot = heads.format, heads.format.key_words, k.target.dot
        codes, largest = staged.view(dtype, size), kv_codes.largest_code(dtype, size)
        if dtype == torch.int8 and dot.narrow:
            largest = 63  # A pair of products must fit int16.
        staged[words] = quantize(k, query, size, codes, largest) * scale
        surplus: Value | int = 0
        if dtype == torch.int8:
            zero = constant(0, torch.int32)
            total = k.reduce(size, lambda i: codes[i].to(torch.int32), Value.__add__, zero)
            surplus = total * dot.weight_offset
        staged.view(torch.int32, words + 2)[words + 1] = -surplus

    def _shape(self) -> tuple[int, int]:
        return self.k.target.tile_vectors, WEIGHT_BLOCK

    def run(self, queries: Array, states: States) -> None:
        k = self.k
        self._weights = k.scratch(torch.uint8, self.height, PIECE)
        self._peaks = k.scratch(torch.float32, self.height, _BLOCKS * k.lanes)
        self._units = k.scratch(torch.float32, self.height, 2, _BLOCKS)
        super().run(queries, states)

    def _ahead(self, key: Value) -> Value:
        """The key to prefetch while `key` is in use: its like in the next piece, or itself.

        The block's tiles share that piece out, so that memory streams all the time.
        """
        row = ((key >> 4) * 7 & 15) * self.block.count >> 4
        return where((row >= self.top) & (row < self.top + self.height), key + PIECE, key)

    def _score(self, queries: Array) -> None:
        k, format = self.k, self.keys.format
        has_bytes, words = format.key_dtype == torch.int8, format.key_words
        step = k.target.dot.widening.step if has_bytes else k.target.short_dot.step
        codes, i = queries.view(torch.int32, self.height, words + 2), Lanes(0, k.lanes)
        with k.loop(*self.scored, self.vectors * k.lanes) as key:
            starts = [key + vector * k.lanes for vector in range(self.vectors)]
            columns = [self.keys.key_columns(start) for start in starts]
            upcoming = [self.keys.key_columns(self._ahead(x)) for x in starts[:: GROUP // k.lanes]]
            for each in upcoming:
                each.prefetch(words, level=2)
            sums = [
                [Var(codes[row, words + 1].broadcast(k.lanes)) for _ in starts]
                for row in range(self.height)
            ]
            with k.loop(0, words, 2) as first:
                for word in range(2):
                    for each in upcoming:
                        each.offset(first).prefetch(word, level=2)
                    vectors = [each.offset(first)[word, i] for each in columns]
                    if has_bytes and k.target.dot.weight_offset:
                        vectors = [each ^ 0x80808080 - 2**32 for each in vectors]
                    for row, totals in enumerate(sums):
                        query = codes.offset(0, first)[row, word].broadcast(k.lanes)
                        for total, vector in zip(totals, vectors, strict=True):
                            total.value = step(total.value, vector, query)
            for place, start in enumerate(starts):
                scales = self.keys.key_scales[i + start]
                for row, totals in enumerate(sums):
                    score = totals[place].value.to(torch.float32) * scales
                    self.scores[row, i + start] = score * queries[row, words]

    def _exponentiate(self, row: Value) -> None:
        """Turn scores into weights of the values' codes, and find the largest of each block."""
        k, size = self.k, self.block.heads.value_size
        peak, total = self.results[row, size], Var(constant(0, torch.float32, k.lanes))
        with k.loop(*self.scored, WEIGHT_BLOCK) as block:
            largest = constant(kv_codes.SMALLEST_SCALE, torch.float32, k.lanes)
            for i in (Lanes(block + at, k.lanes) for at in range(0, WEIGHT_BLOCK, k.lanes)):
                weights = _rough_exp2(self.scores[row, i] - peak)
                total.value += weights
                self.scores[row, i] = scaled = weights * self.keys.value_scales[i]
                if k.target.dot.narrow:  # A pair of products fits int16 if its weights fit a byte.
                    scaled += scaled.shuffle(lane ^ 1 for lane in range(k.lanes))
                largest = maximum(largest, scaled)
            self._peaks[row, Lanes(block // WEIGHT_BLOCK * k.lanes, k.lanes)] = largest
        self.results[row, size + 1] = total.value.sum()

    def _round_weights(self) -> None:
        k = self.k
        largest = 255.0 if k.target.dot.weight_offset else 127.0  # Arm's bytes are signed.
        with k.loop(self.rows) as row:
            peaks = self._peaks[row, Lanes(0, _BLOCKS * k.lanes)].fold(maximum, k.lanes)
            self._units[row, 0, Lanes(0, _BLOCKS)] = peaks * (1 / largest)
            self._units[row, 1, Lanes(0, _BLOCKS)] = largest / peaks
        dither = constant(_DITHER, torch.float32)
        with k.loop(self.rows) as row:
            with k.loop(*self.scored, WEIGHT_BLOCK) as block:
                i, inverse = Lanes(block, WEIGHT_BLOCK), self._units[row, 1, block // WEIGHT_BLOCK]
                self._weights[row, i] = fma(self.scores[row, i], inverse, dither).to(torch.int32)
            for i in k.vectors(self.block.heads.value_size):
                self.results[row, i] = 0.0

    def _weigh_values(self) -> None:
        k, size = self.k, self.block.heads.value_size
        self._round_weights()
        with k.loop(*self.scored, WEIGHT_BLOCK) as block:
            for span in k.vectors(size, self.vectors * k.lanes):
                used = span.count if span.stop is None else size % span.count
                parts = [Lanes(span.start + at, k.lanes) for at in range(0, used, k.lanes)]
                self._weigh_block(block, parts)

    def _weigh_block(self, block: Value, parts: Sequence[Lanes]) -> None:
        k, step = self.k, self.k.target.dot.widening.step
        zero, width = constant(0, torch.int32, k.lanes), len(parts) * k.lanes
        sums = [[Var(zero) for _ in parts] for _ in range(self.height)]
        with k.loop(block, block + WEIGHT_BLOCK, GROUP) as key:
            values, upcoming = map(self.keys.value_words, (key, self._ahead(key)))
            upcoming.prefetch(4, level=2)
            weights = self._weights.offset(0, key).view(torch.int32, self.height, PIECE // 4)
            for word in range(GROUP // 4):
                for line in range(word * width, (word + 1) * width, 16):  # In memory's order.
                    upcoming.offset(0, 4 * parts[0].start).prefetch(0, line, level=2)
                vectors = [values[word, i] for i in parts]
                for row, totals in enumerate(sums):
                    weight = weights[row, word].broadcast(k.lanes)
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = step(total.value, weight, vector)
        for row, totals in enumerate(sums):
            unit = self._units[row, 0, block // WEIGHT_BLOCK]
            for total, i in zip(totals, parts, strict=True):
                self.results[row, i] = fma(
                    total.value.to(torch.float32), unit, self.results[row, i]
                )
