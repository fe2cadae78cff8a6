"""Attention over whole items."""

from contextlib import nullcontext

import torch
from torch import Tensor

from braze import ops, settings
from braze.errors import ArgumentError, ArgumentTypeError
from braze.sparse.attention.operands import Operand, like, rows_of, starts_of

_FORMS = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}
_HEADS = ("heads", "size")


def sparse_scaled_dot_product_attention(*args: Operand, **kwargs: Operand) -> Operand:
    """Each item's queries attend to all of its keys. Takes `(qkv)`, `(q, kv)` or `(q, k, v)`.

    A row of qkv is [3, H, D], of kv [2, H, D], and of the others [H, D]. Either side may be
    dense, [B, L, ...]. The result is arranged like the queries.
    """
    names = _FORMS.get(len(args) + len(kwargs), ())
    given = dict(zip(names, args, strict=False)) | kwargs
    if not names or given.keys() != set(names):
        raise ArgumentTypeError(
            f"attention takes (qkv), (q, kv) or (q, k, v), not {len(args)} arguments and "
            f"the keywords {list(kwargs)}"
        )
    if "qkv" in given:
        q, k, v = rows_of("qkv", given["qkv"], (3, *_HEADS)).unbind(1)
    elif "kv" in given:
        q = rows_of("q", given["q"], _HEADS)
        k, v = rows_of("kv", given["kv"], (2, *q.shape[1:])).unbind(1)
    else:
        q = rows_of("q", given["q"], _HEADS)
        k = rows_of("k", given["k"], q.shape[1:])
        v = rows_of("v", given["v"], (q.shape[1], "size"))
        if not torch.equal(starts_of(given["k"]), starts_of(given["v"])):
            raise ArgumentError("the rows of k and v do not match: their items differ in length")

    queries = given[names[0]]
    return like(queries, attend_within_items(queries, given[names[-1]], q, k, v))


def attend_within_items(
    x: Operand, source: Operand, q: Tensor, k: Tensor, v: Tensor, *, low_precision: bool = False
) -> Tensor:
    """`q` has the rows of `x`, and `k` and `v` those of `source`."""
    starts = starts_of(x), starts_of(source)
    if len(starts[0]) != len(starts[1]):
        raise ArgumentError(
            f"the queries' batch size, {x.shape[0]}, does not match the keys', {source.shape[0]}"
        )
    choice = settings.current().sparse_attention
    with nullcontext() if choice == "auto" else settings.override(varlen_attention=choice):
        return ops.varlen_attention(q, k, v, *starts, low_precision=low_precision)
