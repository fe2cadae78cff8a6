"""Attention over packed sequences."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from braze.backends.base import calls, kv_codes
from braze.backends.base.kv_codes import GROUP
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.codes import Format, Group, IntegerKeys
from braze.backends.cpu.kernels.attention.core import FloatTile, Heads, Scoring, States, attend
from braze.backends.cpu.kernels.attention.integers import IntegerTile
from braze.backends.cpu.kernels.attention.keys import Keys, StagedKeys
from braze.backends.cpu.language import Array, Kernel, Value, constant, minimum
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target


def launch(call: calls.VarlenAttention, outs: Sequence[Tensor]) -> None:
    tokens, heads, size = call.query.shape
    keys, key_heads, value_size = call.value.shape
    key_codes, codes = None, None
    if (
        call.low_precision
        and current_target().short_dot.intrinsic
        and kv_codes.can_hold(size, value_size)
    ):
        key_codes, groups = torch.int16, keys // GROUP + len(call.key_starts)
        words = sum(Format(size, value_size, key_codes).group_words)
        codes = Workspace(torch.int32, (key_heads, groups, words))
    varlen_attention(
        *(call.query, call.key, call.value, call.query_starts, call.key_starts, call.sinks),
        outs[0],
        schedule.launch_with(call.scoring),
        schedule.block_rows(tokens, heads),
        codes,
        heads=schedule.compile_for(call.scoring, heads // key_heads, size, value_size, key_codes),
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
    codes: Array | None,
    *,
    heads: Heads,
) -> None:
    """Each sequence's queries attend to its keys, which are first rounded into any `codes`."""

    def spans_of(sequence: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, sequence, query.size(0))
        return schedule.Spans(*queries, *schedule.span(k, key_starts, sequence, key.size(0)))

    sequences = query_starts.size(0) - 1
    if codes is not None:
        _store_codes(k, heads.format, key, value, key_starts, codes)
        k.barrier()

    work = schedule.Schedule(heads, scoring, sequences, key.size(1), block_rows, spans_of)
    states = States(k, heads)
    with work.tasks(k, split=constant(False, torch.bool)) as task:
        first, count = task.spans.first_key, task.spans.keys
        if codes is None:
            keys: Keys = StagedKeys(
                k,
                lambda position: key.at(first + position, task.head),
                lambda position: value.at(first + position, task.head),
                heads.key_size,
                heads.value_size,
            )
        else:
            own = partial(_group_at, heads.format, codes.at(task.head), task.sequence, first)
            keys = IntegerKeys(
                k, heads.format, lambda position: own(minimum(position, count - 1)), task.stop_key
            )
        query_at, tile = partial(task.row_of, query), FloatTile if codes is None else IntegerTile
        attend(k, task.block, query_at, keys, task.first_piece, task.stop_piece, states, tile)
        with k.loop(task.block.count) as row:
            task.write(states, row, out, sinks)


def _group_at(
    format: Format, codes: Array, sequence: Value, first: Value, position: Value
) -> Group:
    """Each sequence starts a group. One spare group for each keeps them apart."""
    words = codes.at(first // GROUP + sequence + position // GROUP)
    return Group(words, words.offset(format.group_words[0]))


def _store_codes(
    k: Kernel, format: Format, key: Array, value: Array, starts: Array, codes: Array
) -> None:
    with k.loop(starts.size(0) - 1) as sequence:
        first, count = schedule.span(k, starts, sequence, key.size(0))
        with k.parallel((count + GROUP - 1) // GROUP * key.size(1)) as index:
            top, head = index // key.size(1) * GROUP, index % key.size(1)
            group = _group_at(format, codes.at(head), sequence, first, top)
            with k.loop(minimum(count - top, GROUP)) as token:
                row = first + top + token
                format.store(k, key.at(row, head), value.at(row, head), group, token)
