"""The paged KV cache: writing to it, and attention over it."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import calls, kv_codes
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.attention import schedule
from braze.backends.cpu.kernels.attention.codes import Format, Group, IntegerKeys
from braze.backends.cpu.kernels.attention.core import (
    BLOCK_ROWS,
    FloatTile,
    Heads,
    Scoring,
    States,
    attend,
)
from braze.backends.cpu.kernels.attention.integers import IntegerTile
from braze.backends.cpu.kernels.attention.keys import PIECE, Keys, LatentKeys, PagedKeys, Pages
from braze.backends.cpu.language import Array, Kernel, Value, constant, where
from braze.backends.cpu.language.storage import narrow, rounded
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import Target
from braze.runtime.arithmetic import cdiv
from braze.runtime.processor import compute_units

_MOST_PARTIAL_BYTES = 32 << 20
# All heads share a latent, so only splitting the context gives many threads work.
_MOST_LATENT_PARTIAL_BYTES = 256 << 20
# A step of this many tokens of a sequence, as when drafts are verified, reads its keys once.
_FEW_TOKENS = 16


def fast_key_codes(target: Target) -> tuple[torch.dtype, ...]:
    """A narrow dot product leaves queries 7 bits, and is then little faster than int16's."""
    has_bytes = target.dot.intrinsic is not None and not target.dot.narrow
    return (torch.int8,) * has_bytes + (torch.int16,) * (target.short_dot.intrinsic is not None)


def launch_write(call: calls.WriteKv, outs: Sequence[Tensor]) -> None:
    sizes = {"key_size": call.key.shape[2], "value_size": call.value.shape[2]}
    write_kv(*call.tensors(), **sizes, page_size=call.key_cache.shape[3], target=None)


def launch(call: calls.PagedAttention, outs: Sequence[Tensor]) -> None:
    tokens, query_heads, size = call.query.shape
    _, key_heads, _, page_size = call.key_cache.shape
    sequences, table_width = call.page_table.shape
    group, dtype = query_heads // key_heads, call.key_cache.dtype
    key_codes = None if dtype.is_floating_point else dtype
    heads = schedule.compile_for(call.scoring, group, size, call.value_size, key_codes)
    block_rows = schedule.block_rows(tokens, query_heads)
    if call.value_cache is not None:
        block_rows = max(block_rows, min(_FEW_TOKENS * group, BLOCK_ROWS))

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
        cdiv(2 * schedule.TASKS_PER_THREAD * threads, max(blocks, 1)),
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
    """Store each token's key as a column of its page and its value as a row, or both as codes."""
    tokens = slots.size(0)
    # Neighbouring tokens share the cache lines of keys, so threads divide the heads first.
    with k.parallel(key.size(1) * tokens) as index:
        head, token = index // tokens, index % tokens
        slot = k.checked(slots[token], -1, key_cache.size(0) * page_size - 1)
        with k.when(slot >= 0):
            page, offset = slot // page_size, slot % page_size
            keys, values = key_cache.at(page, head), value_cache.at(page, head)
            if key_cache.dtype.is_floating_point:
                _store_column(k, key.at(token, head), key_size, keys, page_size, offset)
                for i in k.vectors(value_size):
                    values[offset, i] = value[token, head, i]
            else:
                format = Format(key_size, value_size, key_cache.dtype)
                group = format.group(keys, values, offset // kv_codes.GROUP)
                rows = key.at(token, head), value.at(token, head)
                format.store(k, *rows, group, offset % kv_codes.GROUP)


def _store_column(
    k: Kernel, key: Array, size: int, page: Array, page_size: int, offset: Value
) -> None:
    for i in k.vectors(size):
        overflows = abs(rounded(key[i], page.dtype)) == math.inf
        bits = narrow(where(overflows, math.nan, key[i]), page.dtype)
        columns = page.view(bits.dtype, size, page_size)
        for lane in range(i.count if i.stop is None else size % i.count):
            columns[i.start + lane, offset] = bits[lane]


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
    most_parts: Value,
    partials: Array,
    *,
    heads: Heads,
    page_size: int,
) -> None:
    """Each sequence's queries attend to its pages.

    If `partials` has room for pieces, threads split each context into as many as `most_parts`,
    and merge the pieces' states afterwards. The result is the same, to the bit.
    """
    capacity = where(key_cache.size(0) > 0, page_table.size(1) * page_size, 0)

    def spans_of(sequence: Value) -> schedule.Spans:
        queries = schedule.span(k, query_starts, sequence, query.size(0))
        length = k.checked(context_lengths[sequence], 0, capacity)
        return schedule.Spans(*queries, constant(0, torch.int64), length)

    sequences, key_heads = page_table.size(0), key_cache.size(1)
    work = schedule.Schedule(heads, scoring, sequences, key_heads, block_rows, spans_of)
    states, split = States(k, heads), partials.size(0) > 0
    with work.tasks(k, split, most_parts) as task:
        pages = Pages(k, page_table.at(task.sequence), task.spans.keys, task.head, page_size)
        if value_cache is None:
            keys: Keys = LatentKeys(k, pages, key_cache, heads.key_size, heads.value_size)
        elif heads.key_codes is not None:
            group_at = partial(_group_at, heads.format, pages, key_cache, value_cache)
            keys = IntegerKeys(k, heads.format, group_at, task.stop_key)
        else:
            keys = PagedKeys(k, pages, key_cache, value_cache, heads.key_size, heads.value_size)

        def set_aside(piece: Value) -> None:
            with k.when(split), k.loop(task.block.count) as row:
                state = task.row_of(partials.at(piece), *task.block.locate(row))
                for i in k.vectors(heads.state_size):
                    state[i] = states.rows[row, i]
                states.clear(row)

        query_at, pieces = partial(task.row_of, query), (task.first_piece, task.stop_piece)
        tile = FloatTile if heads.key_codes is None else IntegerTile
        attend(k, task.block, query_at, keys, *pieces, states, tile, set_aside)
        with k.when(~split), k.loop(task.block.count) as row:
            task.write(states, row, out, sinks)

    with k.when(split):
        k.barrier()
        with work.tasks(k, split=constant(False, torch.bool)) as task:
            with k.loop(task.block.count) as row:
                place = task.block.locate(row)
                states.clear(row)
                with k.loop(task.first_piece, task.stop_piece) as piece:
                    states.merge(row, task.row_of(partials.at(piece), *place))
                task.write(states, row, out, sinks)


def _group_at(format: Format, pages: Pages, keys: Array, values: Array, position: Value) -> Group:
    index = position % pages.size // kv_codes.GROUP
    return format.group(pages.at(keys, position), pages.at(values, position), index)
