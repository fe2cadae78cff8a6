"""The paged KV cache: writing to it, and attention over it."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import calls
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.core import Heads, Scoring, States, attend
from braze.backends.cpu.kernels.attention.keys import PIECE, Keys, LatentKeys, PagedKeys, Pages
from braze.backends.cpu.language import Array, Kernel, Value, constant, where
from braze.backends.cpu.language.storage import narrow, rounded
from braze.backends.cpu.launch import kernel
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

_MOST_PARTIAL_BYTES = 32 << 20
# All heads share a latent, so only splitting the context gives many threads work.
_MOST_LATENT_PARTIAL_BYTES = 256 << 20


def launch_write(call: calls.WriteKv, outs: Sequence[Tensor]) -> None:
    key_size, page_size = call.key_cache.shape[2:]
    write_kv(
        *call.tensors(), key_size=key_size, value_size=call.value.shape[2], page_size=page_size
    )


def launch(call: calls.PagedAttention, outs: Sequence[Tensor]) -> None:
    tokens, query_heads, size = call.query.shape
    _, key_heads, _, page_size = call.key_cache.shape
    sequences, table_width = call.page_table.shape
    heads = schedule.compile_for(call.scoring, query_heads // key_heads, size, call.value_size)
    block_rows = schedule.block_rows(tokens, query_heads)

    choice, threads = settings.current().paged_attention, compute_units()
    blocks = max(sequences * key_heads, tokens * query_heads // block_rows)
    is_scarce = threads > 1 and blocks < schedule.TASKS_PER_THREAD * threads
    pieces = cdiv(table_width * page_size, PIECE)
    room = _MOST_LATENT_PARTIAL_BYTES if call.value_cache is None else _MOST_PARTIAL_BYTES
    fits = pieces * tokens * query_heads * heads.state_size * 4 <= room
    split = is_scarce and fits if choice == "auto" else choice == "split"
    paged_attention(
        *(call.query, call.key_cache, call.value_cache),
        *(call.page_table, call.query_starts, call.context_lengths, call.sinks),
        outs[0],
        schedule.launch_with(call.scoring),
        block_rows,
        # Pieces come first, so the room for those that no context reaches is never touched.
        Workspace(torch.float32, (pieces if split else 0, tokens, query_heads, heads.state_size)),
        heads=heads,
        page_size=page_size,
    )


@kernel
def write_kv(
    k: Kernel,
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slots: Array,
    *,
    key_size: int,
    value_size: int,
    page_size: int,
) -> None:
    """Store each token's key as a column of its page, and its value as a row."""
    tokens = slots.size(0)
    # Neighbouring tokens share the cache lines of keys, so threads divide the heads first.
    with k.parallel(key.size(1) * tokens) as index:
        head, token = index // tokens, index % tokens
        slot = k.checked(slots[token], -1, key_cache.size(0) * page_size - 1)
        with k.when(slot >= 0):
            page, offset = slot // page_size, slot % page_size
            for i in k.vectors(key_size):
                number = key[token, head, i]
                overflows = abs(rounded(number, key_cache.dtype)) == math.inf
                bits = narrow(where(overflows, math.nan, number), key_cache.dtype)
                columns = key_cache.at(page, head).view(bits.dtype, key_size, page_size)
                for lane in range(i.count if i.stop is None else key_size % i.count):
                    columns[i.start + lane, offset] = bits[lane]
            for i in k.vectors(value_size):
                value_cache[page, head, offset, i] = value[token, head, i]


@kernel
def paged_attention(
    k: Kernel,
    query: Array,
    key_cache: Array,
    value_cache: Array | None,
    page_table: Array,
    query_starts: Array,
    context_lengths: Array,
    sinks: Array | None,
    out: Array,
    scoring: Scoring,
    block_rows: Value,
    partials: Array,
    *,
    heads: Heads,
    page_size: int,
) -> None:
    """Each sequence's queries attend to its pages.

    If `partials` has room for pieces, threads split each context between them and merge their
    states afterwards. The result is the same, to the bit.
    """
    capacity = where(key_cache.size(0) > 0, page_table.size(1) * page_size, 0)

    def spans_of(sequence: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, sequence, query.size(0))
        length = k.checked(context_lengths[sequence], 0, capacity)
        return schedule.Spans(*queries, constant(0, torch.int64), length)

    sequences, key_heads = page_table.size(0), key_cache.size(1)
    work = schedule.Schedule(heads, scoring, sequences, key_heads, block_rows, spans_of)
    states, split = States(k, heads), partials.size(0) > 0
    with work.tasks(k, split) as task:
        pages = Pages(k, page_table.at(task.sequence), task.spans.keys, task.head, page_size)
        if value_cache is None:
            keys: Keys = LatentKeys(k, pages, key_cache, heads.key_size, heads.value_size)
        else:
            keys = PagedKeys(k, pages, key_cache, value_cache, heads.key_size, heads.value_size)
        query_at = partial(task.row_of, query)
        attend(k, task.block, query_at, keys, task.first_piece, task.stop_piece, states)
        with k.loop(task.block.count) as row:
            place = task.block.locate(row)
            with k.when(~split):
                task.write(states, row, out, sinks)
            with k.when(split & (task.first_piece < task.stop_piece)):
                for i in k.vectors(heads.state_size):
                    task.row_of(partials.at(task.first_piece), *place)[i] = states.rows[row, i]

    with k.when(split):
        k.barrier()
        with work.tasks(k, split=constant(False, torch.bool)) as task:
            with k.loop(task.block.count) as row:
                place = task.block.locate(row)
                states.clear(row)
                with k.loop(task.first_piece, task.stop_piece) as piece:
                    states.merge(row, task.row_of(partials.at(piece), *place))
                task.write(states, row, out, sinks)
