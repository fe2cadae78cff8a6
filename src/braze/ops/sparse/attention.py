"""Attention within windows that list their rows."""

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import sparse_calls as calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.ops.sparse import shared


def indexed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rows: Tensor,
    key_rows: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Attention over [rows, heads, size], within windows. The result is in the queries' order.

    Window `w` has the queries `query_rows[cu_seqlens_q[w]:cu_seqlens_q[w + 1]]`, and likewise its
    keys. Each query is in one window, and a key in any number. With no key, a query gives zeros.
    """
    checks.floats("query", query, ("rows", "heads", "size"))
    checks.floats("key", key, ("rows", *query.shape[1:]))
    checks.floats("value", value, (*key.shape[:2], "size"))
    if not query.shape[2]:
        raise ArgumentError("query and key must have a head size of at least 1")
    checks.indices("query_rows", query_rows, (len(query),))
    checks.within("query_rows", query_rows, 0, len(query) - 1)
    if not torch.bincount(query_rows, minlength=len(query)).all():
        raise ArgumentError("query_rows must name each row of query exactly once")
    checks.indices("key_rows", key_rows, ("keys",))
    checks.within("key_rows", key_rows, 0, len(key) - 1)
    shared.check_starts("cu_seqlens_q", cu_seqlens_q, "windows + 1", len(query_rows))
    shared.check_starts("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q), len(key_rows))

    tensors = query, key, value, query_rows, key_rows, cu_seqlens_q, cu_seqlens_k
    call = calls.IndexedAttention(*map(layout.dense, tensors))
    shape = (*query.shape[:2], value.shape[2])
    output = dispatch.Output("out", out, shape, query.dtype, shape)
    return shared.run(call, output, in_pytorch=settings.current().sparse_attention == "sdpa")
