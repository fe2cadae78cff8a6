"""Attention within windows that list their rows, so that nothing is gathered first."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.base.calls import Scoring as CallScoring
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.core import Heads, Scoring, States, attend
from braze.backends.cpu.kernels.attention.keys import PIECE, StagedKeys
from braze.backends.cpu.kernels.sparse.short_windows import Rows, ShortWindow
from braze.backends.cpu.language import Array, Kernel, Value, constant
from braze.backends.cpu.launch import kernel
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

_TASKS_PER_THREAD = 16  # Windows differ a lot in size.


def launch(call: calls.IndexedAttention, outs: Sequence[Tensor]) -> None:
    rows, heads, size = call.query.shape
    scoring = CallScoring(scale=size**-0.5, causal=False, window=None, soft_cap=None)
    # A row's heads lie side by side, so a task takes as many as leaves every thread enough tasks.
    head_runs = cdiv(_TASKS_PER_THREAD * compute_units(), max(len(call.query_starts) - 1, 1))
    indexed_attention(
        *call.tensors(),
        outs[0],
        schedule.launch_with(scoring),
        schedule.block_rows(rows, heads),
        min(head_runs, heads),
        heads=schedule.compile_for(scoring, 1, size, call.value.shape[2]),
    )


@kernel
def indexed_attention(
    k: Kernel,
    query: Array,
    key: Array,
    value: Array,
    query_rows: Array,
    key_rows: Array,
    query_starts: Array,
    key_starts: Array,
    out: Array,
    scoring: Scoring,
    block_rows: Value,
    head_runs: Value,
    *,
    heads: Heads,
) -> None:
    """Each window's queries attend to its keys. The schedule's heads are runs of real ones."""

    def spans_of(window: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, window, query_rows.size(0))
        return schedule.Spans(*queries, *schedule.span(k, key_starts, window, key_rows.size(0)))

    windows = query_starts.size(0) - 1
    work = schedule.Schedule(heads, scoring, windows, head_runs, block_rows, spans_of)
    with work.tasks(k, split=constant(False, torch.bool)) as task:
        spans, block = task.spans, task.block
        queries = query_rows.offset(spans.first_query + block.first_row)
        keys = key_rows.offset(spans.first_key)
        is_short = (spans.keys > 0) & (spans.keys <= PIECE)
        first_head, stop_head = (query.size(1) * (task.head + n) // head_runs for n in (0, 1))
        with k.loop(first_head, stop_head) as head:
            lists = (query, queries), (key, keys), (value, keys), (out, queries)
            rows = Rows(*(partial(_listed_row, k, x.offset(0, head), each) for x, each in lists))
            with k.when(is_short):
                ShortWindow(k, heads, rows, block.count, spans.keys).attend(scoring.scale)
            with k.when(~is_short):
                _attend_in_pieces(k, heads, rows, task)


def _listed_row(k: Kernel, array: Array, listed: Array, position: Value) -> Array:
    return array.at(k.checked(listed[position], 0, array.size(0) - 1))


def _attend_in_pieces(k: Kernel, heads: Heads, rows: Rows, task: schedule.Task) -> None:
    block, states = task.block, States(k, heads)
    keys = StagedKeys(
        k,
        lambda position: rows.key(position).at(0),
        lambda position: rows.value(position).at(0),
        heads.key_size,
        heads.value_size,
    )

    def query_at(position: Value, _member: Value) -> Array:
        return rows.query(position - block.first_row).at(0)

    attend(k, block, query_at, keys, task.first_piece, task.stop_piece, states)
    with k.loop(block.count) as row:
        states.write(row, rows.out(row).at(0))
