"""Operators that look rows up by index: embeddings and rotary position angles."""

from torch import Tensor

from braze.backends.base import PackedWeight, calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout


def embedding(ids: Tensor, table: Tensor | PackedWeight, *, out: Tensor | None = None) -> Tensor:
    """The rows of `table` that `ids` name. A packed output head serves as its own table."""
    checks.indices("ids", ids)
    checks.matrix("table", table)
    rows, width = table.shape
    checks.within("ids", ids, 0, rows - 1)
    if isinstance(table, Tensor):
        table = layout.dense(table)
    elif table.gated:
        raise ArgumentError("table was packed with gated=True, so it cannot be an embedding")

    call = calls.Embedding(layout.dense(ids, (ids.numel(),)), table)
    output = dispatch.Output("out", out, (*ids.shape, width), table.dtype, (ids.numel(), width))
    return dispatch.run(call, [output])[0]


def rotary(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Rotate `x` [tokens, heads, size] by rows `positions` of `cos` and `sin` [positions, pairs].

    Pair `i` is values `i` and `pairs + i` of a head, or `2i` and `2i + 1` if `interleaved`.
    Values past `2 * pairs` are left as they are.
    """
    checks.floats("x", x, ("tokens", "heads", "size"))
    checks.indices("positions", positions, x.shape[:1])
    checks.floats("cos", cos, ("positions", "pairs"))
    checks.floats("sin", sin, cos.shape)
    if 2 * cos.shape[1] > x.shape[2]:
        raise ArgumentError(f"cos has {cos.shape[1]} pairs, too many for heads of {x.shape[2]}")
    checks.within("positions", positions, 0, len(cos) - 1)

    x, positions, cos, sin = map(layout.dense, (x, positions, cos, sin))
    call = calls.Rotary(x, positions, cos, sin, bool(interleaved))
    return dispatch.run(call, [dispatch.Output("out", out, x.shape, x.dtype, x.shape)], [x])[0]
