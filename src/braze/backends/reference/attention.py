"""Attention, one sequence at a time, and the KV cache's writes."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.backends.base import calls
from braze.backends.reference import integer_cache
from braze.backends.reference.layers import widen
from braze.runtime.arithmetic import cdiv


def write_kv(call: calls.WriteKv) -> tuple[()]:
    """Scatter the tokens whose slot is not -1."""
    kept = call.slots >= 0
    slots = call.slots[kept]
    page_size = call.value_cache.shape[2]
    pages, offsets = slots // page_size, slots % page_size
    if not call.key_cache.is_floating_point():
        integer_cache.write(
            call.key[kept], call.value[kept], call.key_cache, call.value_cache, pages, offsets
        )
        return ()
    keys = call.key[kept].to(call.key_cache.dtype)
    call.key_cache[pages, :, :, offsets] = keys.masked_fill(keys.isinf(), torch.nan)
    call.value_cache[pages, :, offsets] = call.value[kept].to(call.value_cache.dtype)
    return ()


def paged_attention(call: calls.PagedAttention) -> Tensor:
    """Gather each sequence's pages, then attend."""
    page_size = call.key_cache.shape[3]
    spans = pairwise(call.query_starts.tolist())
    results = [call.query.new_zeros((0, call.query.shape[1], call.value_size))]
    for (start, stop), length, table in zip(
        spans, call.context_lengths.tolist(), call.page_table, strict=True
    ):
        pages = table[: cdiv(length, page_size)]
        first = max(length - (stop - start) - (call.scoring.window or length) + 1, 0)
        key, value = (each[first:length] for each in _gather(call, pages))
        results.append(_attend(call.query[start:stop], key, value, call.scoring, call.sinks))
    return torch.cat(results)


def _gather(call: calls.PagedAttention, pages: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values [tokens, heads, size] on `pages`."""
    keys = call.key_cache[pages]
    if call.value_cache is not None and not keys.is_floating_point():
        return integer_cache.read(keys, call.value_cache[pages])
    keys = keys.permute(0, 3, 1, 2).flatten(0, 1)
    if call.value_cache is None:
        return keys, keys[..., : call.value_size]
    return keys, call.value_cache[pages].transpose(1, 2).flatten(0, 1)


def varlen_attention(call: calls.VarlenAttention) -> Tensor:
    """Attend within each pair of spans."""
    query_spans = pairwise(call.query_starts.tolist())
    key_spans = pairwise(call.key_starts.tolist())
    results = [call.query.new_zeros((0, call.query.shape[1], call.value.shape[2]))]
    for query_span, key_span in zip(query_spans, key_spans, strict=True):
        queries, keys = slice(*query_span), slice(*key_span)
        arguments = call.query[queries], call.key[keys], call.value[keys]
        results.append(_attend(*arguments, call.scoring, call.sinks))
    return torch.cat(results)


def _visible(queries: int, keys: int, scoring: calls.Scoring, device: torch.device) -> Tensor:
    positions = torch.arange(keys - queries, keys, device=device)
    distance = positions[:, None] - torch.arange(keys, device=device)
    visible = distance >= 0 if scoring.causal else torch.ones_like(distance, dtype=torch.bool)
    return visible if scoring.window is None else visible & (distance.abs() < scoring.window)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scoring: calls.Scoring, sinks: Tensor | None
) -> Tensor:
    """All are [tokens, heads, size]. A query that sees no key gives zeros."""
    visible = None
    if scoring.causal or scoring.window is not None:
        visible = _visible(len(query), len(key), scoring, query.device)
    group = query.shape[1] // key.shape[1]
    query = widen(query).transpose(0, 1)[None]
    key, value = (
        tensor.to(query.dtype).transpose(0, 1).repeat_interleave(group, 0)[None]
        for tensor in (key, value)
    )
    if scoring.soft_cap is None and sinks is None and key.numel() and query.numel():
        result = F.scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale)
        return result[0].transpose(0, 1)

    scores = query @ key.mT * scoring.scale
    if scoring.soft_cap is not None:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    if visible is not None:
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat((scores, column), -1)
    weights = scores.softmax(-1)[..., : key.shape[2]]
    return ((weights if visible is None else weights * visible) @ value)[0].transpose(0, 1)
