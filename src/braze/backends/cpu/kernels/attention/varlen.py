"""Attention over packed sequences."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from braze.backends.base import calls
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.core import Heads, Scoring, States, attend
from braze.backends.cpu.kernels.attention.keys import StagedKeys
from braze.backends.cpu.language import Array, Kernel, Value, constant
from braze.backends.cpu.launch import kernel


def launch(call: calls.VarlenAttention, outs: Sequence[Tensor]) -> None:
    tokens, heads, size = call.query.shape
    group = heads // call.key.shape[1]
    varlen_attention(
        *(call.query, call.key, call.value, call.query_starts, call.key_starts, call.sinks),
        outs[0],
        schedule.launch_with(call.scoring),
        schedule.block_rows(tokens, heads),
        heads=schedule.compile_for(call.scoring, group, size, call.value.shape[2]),
    )


@kernel
def varlen_attention(
    k: Kernel,
    query: Array,
    key: Array,
    value: Array,
    query_starts: Array,
    key_starts: Array,
    sinks: Array | None,
    out: Array,
    scoring: Scoring,
    block_rows: Value,
    *,
    heads: Heads,
) -> None:
    """Each sequence's queries attend to its keys."""

    def spans_of(sequence: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, sequence, query.size(0))
        return schedule.Spans(*queries, *schedule.span(k, key_starts, sequence, key.size(0)))

    sequences = query_starts.size(0) - 1
    work = schedule.Schedule(heads, scoring, sequences, key.size(1), block_rows, spans_of)
    states = States(k, heads)
    with work.tasks(k, split=constant(False, torch.bool)) as task:
        keys = StagedKeys(
            k,
            lambda position: key.at(task.spans.first_key + position, task.head),
            lambda position: value.at(task.spans.first_key + position, task.head),
            heads.key_size,
            heads.value_size,
        )
        query_at = partial(task.row_of, query)
        attend(k, task.block, query_at, keys, task.first_piece, task.stop_piece, states)
        with k.loop(task.block.count) as row:
            task.write(states, row, out, sinks)
