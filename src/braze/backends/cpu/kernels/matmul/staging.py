"""Between a matrix's own columns and those that a scheme stores: rows on the way in and out."""

from typing import Any, NamedTuple

import torch

from braze.backends.cpu.kernels.matmul.codes import QuantizedScheme
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Scheme
from braze.backends.cpu.kernels.norm import inverse_rms
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, maximum, minimum


class ColumnMap(NamedTuple):
    """The `balance` and `order` of a `QuantizedMatrix`: tensors at a launch, then arrays."""

    balance: Any = None
    order: Any = None


def stage(
    k: Kernel,
    scheme: Scheme,
    mapping: ColumnMap,
    x: Array,
    gain: Array | None,
    eps: Value,
    staged: Array,
) -> None:
    """Stage one row, normalised if there is a gain."""
    scale = None if gain is None else inverse_rms(k, scheme.depth, x.__getitem__, eps)

    def read(i: Lanes) -> Value:
        values = x[i] if gain is None or scale is None else x[i] * scale * gain[i]
        return values if mapping.balance is None else values * mapping.balance[i]

    scheme.stage_row(k, _stored_order(k, scheme, read, mapping.order), staged)


def unpack(
    k: Kernel, scheme: Scheme, mapping: ColumnMap, panel: Panel, column: Value, out: Array
) -> None:
    """Write the weights of one column of `panel` to `out`."""
    balance, order = mapping

    def write(i: Lanes, values: Value) -> None:
        out[i] = values if balance is None else values * balance[i]

    if not _needs_copy(scheme, order):
        scheme.unpack(k, panel, column, write)
        return
    assert isinstance(scheme, QuantizedScheme)
    stored = k.scratch(torch.float32, scheme.stored_depth)
    scheme.unpack(k, panel, column, stored.__setitem__)
    with k.loop(scheme.stored_depth) as place:
        index = place if order is None else order[place]
        with k.when((index >= 0) & (index < scheme.depth)):
            out[index] = stored[place]


def _needs_copy(scheme: Scheme, order: Array | None) -> bool:
    """Rotated and float schemes pad their own rows."""
    if not isinstance(scheme, QuantizedScheme) or scheme.format.rotated:
        return False
    return order is not None or scheme.stored_depth != scheme.depth


def _stored_order(k: Kernel, scheme: Scheme, read: Reader, order: Array | None) -> Reader:
    if not _needs_copy(scheme, order):
        return read
    assert isinstance(scheme, QuantizedScheme)
    own = k.scratch(torch.float32, scheme.depth + 1)
    stored = k.scratch(torch.float32, scheme.stored_depth)
    for i in k.vectors(scheme.depth):
        own[i] = read(i)
    own[scheme.depth] = 0.0
    with k.loop(scheme.stored_depth) as place:
        index = place if order is None else maximum(order[place], 0)
        stored[place] = own[minimum(index, scheme.depth)]
    return stored.__getitem__
