"""Dividing the attention of many sequences among threads, as blocks of rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from braze.backends.base import calls
from braze.backends.cpu.kernels.attention.core import BLOCK_ROWS, Block, Heads, Scoring, States
from braze.backends.cpu.kernels.attention.keys import PIECE
from braze.backends.cpu.language import Array, Int, Kernel, Value, Var, maximum, minimum, where
from braze.runtime.processor import compute_units

TASKS_PER_THREAD = 4
"""With fewer tasks than this each, threads would finish far apart."""

_NO_WINDOW = 2**40


def compile_for(
    scoring: calls.Scoring,
    group: int,
    key_size: int,
    value_size: int,
    key_codes: torch.dtype | None = None,
) -> Heads:
    capped = scoring.soft_cap is not None
    return Heads(group, key_size, value_size, scoring.causal, capped, key_codes)


def launch_with(scoring: calls.Scoring) -> Scoring:
    """The numbers of `scoring`, as a kernel's argument."""
    return Scoring(scoring.scale, scoring.window or _NO_WINDOW, scoring.soft_cap or 0.0)  # type: ignore[arg-type]


def block_rows(tokens: int, heads: int) -> int:
    """Large blocks reuse keys best, but every thread must get some."""
    rows = tokens * heads // (TASKS_PER_THREAD * compute_units())
    return min(max(rows - rows % 24, 24), BLOCK_ROWS)


def span(k: Kernel, starts: Array, sequence: Value, rows: Value) -> tuple[Value, Value]:
    """A sequence's first row and number of rows, from cumulative lengths."""
    first = k.checked(starts[sequence], 0, rows)
    return first, k.checked(starts[sequence + 1], first, rows) - first


class Spans(NamedTuple):
    """Where one sequence's queries and keys start, and how many of each it has."""

    first_query: Value
    queries: Value
    first_key: Value
    keys: Value


class Task(NamedTuple):
    """A block of rows that share the key head `head`, and the pieces of keys to attend over."""

    sequence: Value
    spans: Spans
    head: Value
    block: Block
    first_piece: Value
    stop_piece: Value

    @property
    def stop_key(self) -> Value:
        return minimum(self.stop_piece * PIECE, self.spans.keys)

    def row_of(self, array: Array, token: Value, member: Value) -> Array:
        """The entry of `array` [tokens, heads, ...] for a token and head from `Block.locate`."""
        return array.at(self.spans.first_query + token, self._query_head(member))

    def write(self, states: States, row: Value, out: Array, sinks: Array | None) -> None:
        """Write the result of one of the block's rows to `out` [tokens, heads, size]."""
        token, member = self.block.locate(row)
        sink = None if sinks is None else sinks[self._query_head(member)]
        states.write(row, self.row_of(out, token, member), sink)

    def _query_head(self, member: Value) -> Value:
        return self.head * self.block.heads.group + member


class Schedule(NamedTuple):
    """All the attention of one launch."""

    heads: Heads
    scoring: Scoring
    sequences: Value
    key_heads: Value
    block_rows: Value
    spans_of: Callable[[Value], Spans]

    @contextmanager
    def tasks(self, k: Kernel, split: Value, most_parts: Int = 1) -> Iterator[Task]:
        """Loop over the tasks that this thread draws.

        With `split`, a block's pieces are shared out over as many as `most_parts` tasks.
        """
        ticket, passed = Var(k.ticket()), Var(0)
        with k.loop(self.sequences) as sequence:
            spans = self.spans_of(sequence)
            rows = spans.queries * self.heads.group
            blocks = (rows + self.block_rows - 1) // self.block_rows
            pieces = maximum((spans.keys + PIECE - 1) // PIECE, 1)
            parts = where(split, minimum(pieces, most_parts), 1)
            count = self.key_heads * blocks * parts
            with k.repeat(lambda: ticket.value < passed.value + count):
                number = ticket.value - passed.value
                part, head = number % parts, number // parts // blocks
                # Later rows see more keys under a causal mask, so they start first.
                top = (blocks - 1 - number // parts % blocks) * self.block_rows
                size = minimum(rows - top, self.block_rows)
                block = Block(self.heads, self.scoring, top, size, spans.queries, spans.keys)
                first, stop = block.pieces()
                seen = maximum(stop - first, 0)
                first, stop = (first + seen * each // parts for each in (part, part + 1))
                yield Task(sequence, spans, head, block, first, stop)
                ticket.value = k.ticket()
            passed.value += count
