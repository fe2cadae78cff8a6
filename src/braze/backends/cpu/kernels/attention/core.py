"""The attention core: online softmax for a block of queries that share one head of keys.

A row is one query head of one token, so the heads of a group share each read of a key. A row's
state is its weighted sum of values, then its largest score and its total weight.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from braze.backends.base import kv_codes
from braze.backends.cpu.kernels.attention.codes import Format, rotate
from braze.backends.cpu.kernels.attention.keys import PIECE, FloatKeys, Keys
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import (
    Array,
    Int,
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
from braze.backends.cpu.language.maths import LOG2_E, exp2_nonpositive, tanh
from braze.runtime.arithmetic import cdiv

BLOCK_ROWS = 192
"""The most rows in a block."""

# The largest score of a row that has seen no key. It is finite, so differences are never NaN.
_NO_SCORE = -1e37
_UNROLL = 4
_FEW_TILES = 3

KeysT = TypeVar("KeysT", bound=Keys)


@dataclass(frozen=True)
class Heads:
    """What attention is compiled for. `group` query heads share a key head."""

    group: int
    key_size: int
    value_size: int
    causal: bool
    capped: bool
    key_codes: torch.dtype | None = None  # With these, values are codes too, and both are rotated.

    @property
    def format(self) -> Format:
        assert self.key_codes is not None
        return Format(self.key_size, self.value_size, self.key_codes)

    @property
    def state_size(self) -> int:
        return self.value_size + 16


class Scoring(NamedTuple):
    """What attention reads at run time. With no window, `window` is longer than any sequence."""

    scale: Value
    window: Value
    soft_cap: Value


class Block:
    """`count` rows from `first_row` on, of a sequence with `queries` tokens and `keys` keys."""

    def __init__(
        self,
        heads: Heads,
        scoring: Scoring,
        first_row: Value,
        count: Value,
        queries: Value,
        keys: Value,
    ) -> None:
        self.heads, self.scoring, self.first_row, self.count = heads, scoring, first_row, count
        self._lag, self._keys = keys - queries, keys

    def locate(self, row: Value) -> tuple[Value, Value]:
        """A row's token within the sequence, and its head within the group."""
        number = self.first_row + row
        return number // self.heads.group, number % self.heads.group

    def visible(self, first: Int, last: Int) -> tuple[Value, Value]:
        """The range of keys that rows `first` to `last` see between them."""
        earliest, latest = (
            (self.first_row + row) // self.heads.group + self._lag for row in (first, last)
        )
        reach = 1 if self.heads.causal else self.scoring.window
        start = maximum(earliest - self.scoring.window + 1, 0)
        return start, maximum(minimum(latest + reach, self._keys), start)

    def pieces(self) -> tuple[Value, Value]:
        """The range of pieces that the block sees."""
        start, stop = self.visible(0, self.count - 1)
        return start // PIECE, where(start < stop, (stop + PIECE - 1) // PIECE, 0)


class States:
    """The running results of a block's rows."""

    def __init__(self, k: Kernel, heads: Heads) -> None:
        self._k, self._size, self._is_rotated = k, heads.value_size, heads.key_codes is not None
        self.rows = k.scratch(torch.float32, BLOCK_ROWS, heads.state_size)

    def clear(self, row: Value) -> None:
        for i in self._k.vectors(self._size):
            self.rows[row, i] = 0.0
        self.rows[row, self._size], self.rows[row, self._size + 1] = _NO_SCORE, 0.0

    def merge(self, row: Value, piece: Array) -> None:
        """Take in a row's state over one more piece. Into a clear state, that is an exact copy."""
        k, state, peak, total = self._k, self.rows.at(row), self._size, self._size + 1
        highest = maximum(state[peak], piece[peak])
        old, new = (exp2_nonpositive(each[peak] - highest) for each in (state, piece))
        for i in k.vectors(self._size):
            state[i] = fma(piece[i], new, state[i] * old)
        state[peak], state[total] = highest, fma(piece[total], new, state[total] * old)

    def write(self, row: Value, out: Array, sink: Value | None = None) -> None:
        """Write a finished row's result. A `sink` is one more score, whose value is zero."""
        peak, total = self.rows[row, self._size], self.rows[row, self._size + 1]
        if sink is None:
            scale = where(total == 0.0, 0.0, 1.0 / total)
        else:
            highest = maximum(peak, sink * LOG2_E)
            kept, sunk = (exp2_nonpositive(each - highest) for each in (peak, sink * LOG2_E))
            scale = where(total == 0.0, 0.0, kept / fma(total, kept, sunk))
        block = kv_codes.rotation_block(self._size) if self._is_rotated else None
        for i in self._k.vectors(self._size, block):
            result = self.rows[row, i] * scale
            out[i] = rotate(result) if block else result


def _within_piece(key: Value, base: Value) -> Value:
    return minimum(maximum(key - base, 0), PIECE)


class ScoreTile(ABC, Generic[KeysT]):
    """`height` rows from row `top` on, against the piece of keys at `base`.

    A subclass gives the two products, in the arithmetic that suits its keys.
    """

    def __init__(
        self, k: Kernel, block: Block, keys: KeysT, base: Value, top: Value, height: int
    ) -> None:
        self.k, self.block, self.keys = k, block, keys
        self.base, self.top, self.height = base, top, height
        self.rows = minimum(block.count - top, height)
        self.vectors, width = self._shape()
        self.first, self.stop = self._visible(top, top + self.rows - 1)
        # Scores are made for whole tiles of keys: this range, rounded outward.
        self.scored = self.first - self.first % width, (self.stop + width - 1) // width * width
        self.scores = k.scratch(torch.float32, height, PIECE + 16)
        self.results = k.scratch(torch.float32, height, block.heads.state_size)

    @staticmethod
    @abstractmethod
    def query_width(heads: Heads) -> int:
        """The 32-bit words of a staged query. Zeros must be a valid one."""

    @staticmethod
    @abstractmethod
    def stage_query(k: Kernel, heads: Heads, query: Array, scale: Value, staged: Array) -> None:
        """Write `query * scale` in the form that `_score` reads."""

    @abstractmethod
    def _shape(self) -> tuple[int, int]:
        """The vectors of sums that a row holds, and the multiple of keys that is scored."""

    @abstractmethod
    def _score(self, queries: Array) -> None:
        """Fill `scores`, over the range `scored`."""

    @abstractmethod
    def _exponentiate(self, row: Value) -> None:
        """Turn scores into weights, and write their total to `results`."""

    @abstractmethod
    def _weigh_values(self) -> None:
        """Write the weighted sums of values to `results`."""

    def _visible(self, first_row: Value, last_row: Value) -> tuple[Value, Value]:
        start, stop = self.block.visible(first_row, last_row)
        return _within_piece(start, self.base), _within_piece(stop, self.base)

    def run(self, queries: Array, states: States) -> None:
        k = self.k
        with k.when(self.first < self.stop):
            self._score(queries.offset(self.top))
            last = self.top + self.rows - 1
            first, stop = self._visible(last, last)[0], self._visible(self.top, self.top)[1]
            with k.loop(self.rows) as row:
                if self.block.heads.capped:
                    self._cap(row)
                with k.when(stop - first < PIECE):  # Some row does not see the whole piece.
                    self._mask(row)
                self._find_peak(row)
            with k.loop(self.rows) as row:
                self._exponentiate(row)
            self._weigh_values()
            with k.loop(self.rows) as row:
                states.merge(self.top + row, self.results.at(row))

    def _cap(self, row: Value) -> None:
        with self.k.loop(*self.scored, self.k.lanes) as key:
            i = Lanes(key, self.k.lanes)
            self.scores[row, i] = tanh(self.scores[row, i]) * (self.block.scoring.soft_cap * LOG2_E)

    def _mask(self, row: Value) -> None:
        """Hide the scores of keys that the row does not see."""
        k, scores = self.k, self.scores.at(row)
        first, stop = self._visible(self.top + row, self.top + row)
        for edge in ((self.scored[0], first), (stop - stop % k.lanes, self.scored[1])):
            with k.loop(*edge, k.lanes) as key:
                i = Lanes(key, k.lanes)
                seen = (i.indices >= first.to(torch.int32)) & (i.indices < stop.to(torch.int32))
                scores[i] = where(seen, scores[i], -math.inf)

    def _find_peak(self, row: Value) -> None:
        k, width = self.k, self.vectors * self.k.lanes
        peak = Var(constant(_NO_SCORE, torch.float32, width))
        with k.loop(*self.scored, width) as key:
            peak.value = maximum(peak.value, self.scores[row, Lanes(key, width)])
        self.results[row, self.block.heads.value_size] = peak.value.max()


class FloatTile(ScoreTile[FloatKeys]):
    """Both products in float32."""

    @staticmethod
    def query_width(heads: Heads) -> int:
        return heads.key_size

    @staticmethod
    def stage_query(k: Kernel, heads: Heads, query: Array, scale: Value, staged: Array) -> None:
        for i in k.vectors(heads.key_size):
            staged[i] = query[i] * scale

    def _shape(self) -> tuple[int, int]:
        # A short tile leaves registers for more columns, and needs them to keep the adders busy.
        target = self.k.target
        vectors = target.tile_vectors * (2 if 2 * self.height <= target.tile_rows else 1)
        return vectors, vectors * target.lanes

    def _score(self, queries: Array) -> None:
        k, heads = self.k, self.block.heads
        with k.loop(*self.scored, self.vectors * k.lanes) as key:
            starts = [key + vector * k.lanes for vector in range(self.vectors)]
            columns = [self.keys.key_columns(start) for start in starts]
            upcoming = self.keys.upcoming(key)
            tile = Tile(k, self.height, self.vectors)
            unroll = math.gcd(heads.key_size, _UNROLL)
            with k.loop(0, heads.key_size, unroll) as first:
                for offset in range(unroll):
                    for memory in upcoming:
                        memory.offset(first).prefetch(offset)
                    tile.add(
                        [queries.offset(0, first)[row, offset] for row in range(self.height)],
                        [each.offset(first)[offset, Lanes(0, k.lanes)] for each in columns],
                    )
            for row in range(self.height):
                for vector, start in enumerate(starts):
                    self.scores[row, Lanes(start, k.lanes)] = tile[row, vector]

    def _exponentiate(self, row: Value) -> None:
        """Each lane sums the same keys whatever the tile's shape."""
        k, size, width = (
            self.k,
            self.block.heads.value_size,
            self.k.target.tile_vectors * self.k.lanes,
        )
        peak, total = self.results[row, size], Var(constant(0, torch.float32, width))
        with k.loop(*self.scored, width) as key:
            i = Lanes(key, width)
            self.scores[row, i] = weights = exp2_nonpositive(self.scores[row, i] - peak)
            total.value += weights
        self.results[row, size + 1] = total.value.sum()

    def _weigh_values(self) -> None:
        k = self.k
        for span in k.vectors(self.block.heads.value_size, self.vectors * k.lanes):
            used = span.count if span.stop is None else self.block.heads.value_size % span.count
            parts = [Lanes(span.start + at, k.lanes, span.stop) for at in range(0, used, k.lanes)]
            tile = Tile(k, self.height, len(parts))
            with self.keys.value_runs(self.first, self.stop) as run:
                whole = run.length & -_UNROLL
                for first, stop, step in ((0, whole, _UNROLL), (whole, run.length, 1)):
                    with k.loop(first, stop, step) as key:
                        weights, values = (
                            self.scores.offset(0, run.first + key),
                            run.values.offset(key),
                        )
                        for offset in range(step):
                            tile.add(
                                [weights[row, offset] for row in range(self.height)],
                                [values[offset, i] for i in parts],
                            )
            for row in range(self.height):
                for vector, i in enumerate(parts):
                    self.results[row, i] = tile[row, vector]


def attend(
    k: Kernel,
    block: Block,
    query_at: Callable[[Value, Value], Array],
    keys: Keys,
    first_piece: Value,
    stop_piece: Value,
    states: States,
    tile: type[ScoreTile[Any]] = FloatTile,
    after_piece: Callable[[Value], None] = lambda _: None,
) -> None:
    """Set `states` to the block's results over a range of pieces.

    `query_at(token, head)` gives a query, by the numbers of `Block.locate`. `tile` must suit the
    `keys`. `after_piece(piece)` may take the states away, and clear them.
    """
    heads, tallest = block.heads, k.target.tile_rows
    queries = k.scratch(torch.float32, BLOCK_ROWS + tallest, tile.query_width(heads))
    scale = block.scoring.scale * (1.0 / block.scoring.soft_cap if heads.capped else LOG2_E)
    with k.loop(block.count) as row:
        tile.stage_query(k, heads, query_at(*block.locate(row)), scale, queries.at(row))
        states.clear(row)
    # The last tile may hang over the block. Its extra rows are computed and dropped.
    with k.loop(block.count, block.count + tallest - 1) as row:
        for i in k.vectors(tile.query_width(heads)):
            queries[row, i] = 0.0

    # Decoding has one token's rows, so the short tile is made to fit a group.
    shortest = cdiv(heads.group, cdiv(heads.group, tallest))
    has_many, wide = block.count > max(heads.group, _FEW_TILES * shortest), keys.widened()
    start, stop = block.visible(0, block.count - 1)
    with k.loop(first_piece * PIECE, stop_piece * PIECE, PIECE) as base:
        used = base, _within_piece(start, base), _within_piece(stop, base)
        keys.open(*used)
        done = Var(0)
        with k.when(has_many):
            if wide is not keys:
                wide.open(*used)
            with k.repeat(lambda: block.count - done.value > shortest % tallest):
                tile(k, block, wide, base, done.value, tallest).run(queries, states)
                done.value += tallest
        with k.loop(done.value, block.count, shortest) as top:
            tile(k, block, keys, base, top, shortest).run(queries, states)
        after_piece(base // PIECE)
