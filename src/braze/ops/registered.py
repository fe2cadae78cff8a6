"""The public operators in their traceable form, with the shapes and dtypes of their results."""

from typing import Any

import torch
from torch import Tensor

from braze.backends.base import kv_codes
from braze.ops import attention, experts, matmul, norms, recurrent, sampling, sparse, tables
from braze.ops.library import Results, register


def _like_x(x: Tensor, **_: Any) -> Results:
    return [(x.shape, x.dtype)]


def _linear(x: Tensor, weight: Any, gated: bool, **_: Any) -> Results:
    return [((*x.shape[:-1], weight.shape[0] // (1 + gated)), x.dtype)]


def _embedding(ids: Tensor, table: Any, **_: Any) -> Results:
    return [((*ids.shape, table.shape[1]), table.dtype)]


def _norm(x: Tensor, residual: Tensor | None, **_: Any) -> Results:
    return _like_x(x) * (1 if residual is None else 2)


def _attention(query: Tensor, value: Tensor, **_: Any) -> Results:
    return [((*query.shape[:2], value.shape[-1]), query.dtype)]


def _paged_attention(
    query: Tensor, value_cache: Tensor | None, value_size: int, **_: Any
) -> Results:
    if value_cache is None:
        return [((*query.shape[:2], value_size), query.dtype)]
    return [((*query.shape[:2], kv_codes.head_size(value_cache, 3)), query.dtype)]


def _like_value(value: Tensor, **_: Any) -> Results:
    return _like_x(value)


def _sample(logits: Tensor, **_: Any) -> Results:
    return [(logits.shape[:1], torch.int64)]


def _route(logits: Tensor, top_k: int, **_: Any) -> Results:
    shape = logits.shape[0], top_k
    return [(shape, logits.dtype), (shape, torch.int64)]


def _neighbour_map(sites: Tensor, offsets: Tensor, **_: Any) -> Results:
    return [((offsets.shape[0], sites.shape[0]), torch.int32)]


def _sparse_conv(x: Tensor, weight: Any, neighbours: Tensor, **_: Any) -> Results:
    return [((neighbours.shape[1], weight.shape[0]), x.dtype)]


linear = register(matmul.linear, _linear, caches_launches=True)
embedding = register(tables.embedding, _embedding)
rotary = register(tables.rotary, _like_x)
rms_norm = register(norms.rms_norm, _norm, caches_launches=True)
layer_norm = register(norms.layer_norm, _norm, caches_launches=True)
write_kv = register(attention.write_kv, lambda **_: [], writes=("key_cache", "value_cache"))
paged_attention = register(attention.paged_attention, _paged_attention)
varlen_attention = register(attention.varlen_attention, _attention)
causal_conv1d = register(recurrent.causal_conv1d, _like_x, writes=("states",))
gated_delta_rule = register(recurrent.gated_delta_rule, _like_value, writes=("states",))
mamba2_scan = register(recurrent.mamba2_scan, _like_x, writes=("states",))
sample = register(sampling.sample, _sample)
route = register(experts.route, _route)
moe = register(experts.moe, _like_x)
neighbour_map = register(sparse.neighbour_map, _neighbour_map)
sparse_conv = register(sparse.sparse_conv, _sparse_conv)
indexed_attention = register(sparse.indexed_attention, _attention)
group_norm = register(sparse.group_norm, _like_x)
