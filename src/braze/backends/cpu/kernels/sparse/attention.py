"""Attention within windows that list their rows, so that nothing is gathered first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.base.calls import Scoring as CallScoring
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.core import Heads, Scoring, States, attend
from braze.backends.cpu.kernels.attention.keys import StagedKeys
from braze.backends.cpu.language import Array, Kernel, Value, constant
from braze.backends.cpu.launch import kernel


def launch(call: calls.IndexedAttention, outs: Sequence[Tensor]) -> None:
    rows, heads, size = call.query.shape
    scoring = CallScoring(scale=size**-0.5, causal=False, window=None, soft_cap=None)
    indexed_attention(
        *call.tensors(),
        outs[0],
        schedule.launch_with(scoring),
        schedule.block_rows(rows, heads),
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
    *,
    heads: Heads,
) -> None:
    """The queries that each window lists attend to the keys that it lists."""

    def spans_of(window: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, window, query_rows.size(0))
        return schedule.Spans(*queries, *schedule.span(k, key_starts, window, key_rows.size(0)))

    windows = query_starts.size(0) - 1
    work = schedule.Schedule(heads, scoring, windows, key.size(1), block_rows, spans_of)
    states = States(k, heads)
    with work.tasks(k, split=constant(False, torch.bool)) as task:

        def by_query(array: Array, position: Value) -> Array:
            row = query_rows[task.spans.first_query + position]
            return array.at(k.checked(row, 0, query.size(0) - 1), task.head)

        def by_key(array: Array, position: Value) -> Array:
            row = key_rows[task.spans.first_key + position]
            return array.at(k.checked(row, 0, key.size(0) - 1), task.head)

        keys = StagedKeys(
            k,
            lambda position: by_key(key, position),
            lambda position: by_key(value, position),
            heads.key_size,
            heads.value_size,
        )
        pieces = task.first_piece, task.stop_piece
        attend(k, task.block, lambda position, _: by_query(query, position), keys, *pieces, states)
        with k.loop(task.block.count) as row:
            states.write(row, by_query(out, task.block.first_row + row))
