"""Attention over at most one piece of keys, which is what most windows hold.

With so few keys, the core would spend much of its time on each row's masks, reductions and
merges. Here queries lie across the lanes, so softmax needs none of them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from braze.backends.cpu.kernels.attention.core import Heads
from braze.backends.cpu.kernels.attention.keys import PIECE
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    maximum,
    minimum,
    transpose,
)
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.language.maths import LOG2_E, exp2_nonpositive
from braze.runtime.arithmetic import cdiv

_UNROLL = 4


class Rows(NamedTuple):
    """For each position in a window, the [heads, size] row there, from the current head on."""

    query: Callable[[Value], Array]
    key: Callable[[Value], Array]
    value: Callable[[Value], Array]
    out: Callable[[Value], Array]


class ShortWindow:
    """One head of `queries` queries, over 1 to `PIECE` keys."""

    def __init__(self, k: Kernel, heads: Heads, rows: Rows, queries: Value, keys: Value) -> None:
        self.k, self.heads, self.rows, self.queries, self.keys = k, heads, rows, queries, keys
        self.height, self.width = k.target.tile_rows, k.target.tile_vectors * k.lanes
        # Both products take whole tiles from a band of this many queries.
        self.band = math.lcm(self.height, self.width)
        self.tallest = self.height * k.target.tile_vectors
        self._keys = k.scratch(torch.float32, PIECE + self.tallest, heads.key_size)
        self._values = k.scratch(
            torch.float32, cdiv(heads.value_size, self.width), PIECE, self.width
        )
        self._columns = k.scratch(torch.float32, heads.key_size + k.lanes, self.width)
        self._weights = k.scratch(torch.float32, PIECE + self.tallest, self.band)
        self._scales = k.scratch(torch.float32, self.band)

    def attend(self, scale: Value) -> None:
        k = self.k
        self._stage()
        with k.loop(0, self.queries, self.band) as top:
            count, done = minimum(self.queries - top, self.band), Var(0)
            for vectors in (k.target.tile_vectors, 1):
                spare = (vectors - 1) * k.lanes
                with k.repeat(lambda spare=spare: count - done.value > spare):  # type: ignore[misc]
                    self._transpose_queries(top + done.value, vectors, scale * LOG2_E)
                    self._exponentiate(done.value, self._score(done.value, vectors))
                    done.value += vectors * k.lanes
            self._weigh_values(top, count)

    def _stage(self) -> None:
        """Values are laid out a tile's width at a time. The last key is repeated to fill a tile."""
        k = self.k
        with k.loop(self.keys) as position:
            key, value = self.rows.key(position), self.rows.value(position)
            for i in k.vectors(self.heads.key_size, 8 * k.lanes):
                self._keys[position, i] = key[0, i]
            for span, start in enumerate(range(0, self.heads.value_size, self.width)):
                i = Lanes(start, self.width, self.heads.value_size)
                self._values[span, position, Lanes(0, self.width)] = value[0, i]
        with k.loop(self.keys, self.keys + self.tallest - 1) as position:
            for i in k.vectors(self.heads.key_size, 8 * k.lanes):
                self._keys[position, i] = self._keys[self.keys - 1, i]

    def _transpose_queries(self, first: Value, vectors: int, scale: Value) -> None:
        k = self.k
        with k.loop(0, vectors * k.lanes, k.lanes) as column:
            positions = (
                minimum(first + column + lane, self.queries - 1) for lane in range(k.lanes)
            )
            rows = [self.rows.query(position) for position in positions]
            for i in k.vectors(self.heads.key_size):
                for lane, component in enumerate(transpose([row[0, i] for row in rows])):
                    self._columns[i.start + lane, Lanes(column, k.lanes)] = component * scale

    def _score(self, column: Value, vectors: int) -> Value:
        """Score every key against the transposed queries; return each query's largest score."""
        k, height = self.k, self.tallest // vectors
        parts = [Lanes(vector * k.lanes, k.lanes) for vector in range(vectors)]
        unroll = math.gcd(self.heads.key_size, _UNROLL)
        with k.loop(0, self.keys, height) as key:
            tile = Tile(k, height, vectors)
            with k.loop(0, self.heads.key_size, unroll) as first:
                keys, columns = self._keys.offset(key, first), self._columns.offset(first)
                for step in range(unroll):
                    tile.add(
                        [keys[row, step] for row in range(height)],
                        [columns[step, i] for i in parts],
                    )
            for row in range(height):
                for vector, i in enumerate(parts):
                    self._weights.offset(key, column)[row, i] = tile[row, vector]
        i = Lanes(column, vectors * k.lanes)
        peak = Var(constant(-math.inf, torch.float32, i.count))
        with k.loop(0, self.keys, 2) as key:
            pair = self._weights[key, i], self._weights[minimum(key + 1, self.keys - 1), i]
            peak.value = maximum(peak.value, maximum(*pair))
        return peak.value

    def _exponentiate(self, column: Value, peak: Value) -> None:
        i = Lanes(column, peak.lanes)
        total = Var(constant(0, torch.float32, peak.lanes))
        with self.k.loop(self.keys) as key:
            self._weights[key, i] = weights = exp2_nonpositive(self._weights[key, i] - peak)
            total.value += weights
        self._scales[i] = 1.0 / total.value

    def _weigh_values(self, top: Value, count: Value) -> None:
        """The last tile may hang over the queries. Its extra rows are computed and dropped."""
        k = self.k
        for span in k.vectors(self.heads.value_size, self.width):
            with k.loop(0, count, self.height) as first:
                self._prefetch_next_head(top + first, span)
                tile = self._weighted_sums(first, self._values.at(span.start // self.width))
                for row in range(self.height):
                    with k.when(first + row < count):
                        out, scale = self.rows.out(top + first + row), self._scales[first + row]
                        for vector, at in enumerate(range(0, self.width, k.lanes)):
                            i = Lanes(span.start + at, k.lanes, span.stop)
                            out[0, i] = tile[row, vector] * scale

    def _weighted_sums(self, first: Value, values: Array) -> Tile:
        k, whole = self.k, self.keys - self.keys % _UNROLL
        parts = [Lanes(at, k.lanes) for at in range(0, self.width, k.lanes)]
        tile = Tile(k, self.height, len(parts))
        for start, stop, unroll in ((0, whole, _UNROLL), (whole, self.keys, 1)):
            with k.loop(start, stop, unroll) as key:
                for step in range(unroll):
                    weights, value = self._weights.offset(key, first), values.offset(key)
                    scalars = [weights[step, row] for row in range(self.height)]
                    tile.add(scalars, [value[step, i] for i in parts])
        return tile

    def _prefetch_next_head(self, first: Value, span: Lanes) -> None:
        """Rows lie too far apart for the processor to foresee them."""
        with self.k.loop(first, minimum(first + self.height, self.queries)) as position:
            key = minimum(position, self.keys - 1)
            rows = self.rows
            for row in (rows.query(position), rows.key(key), rows.value(key)):
                for offset in range(0, self.width, CACHE_LINE // row.dtype.itemsize):
                    row.prefetch(1, span.start + offset, level=2)
