"""Packing a matrix into panels, and reading rows back out of them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from braze import settings
from braze.backends.base.weights import PackedWeight, WeightFormat, column_balance
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, PackedPanels
from braze.backends.cpu.kernels.matmul.quantized import Int4Scheme, Int8Scheme, QuantizedScheme
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.language import Array, Kernel, Lanes, Value
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import Target, current_target
from braze.runtime.graph import unobserved
from braze.runtime.memory import allocate_resident


@cache
def scheme_for(target: Target, format: WeightFormat, depth: int, dtype: torch.dtype) -> Scheme:
    if format == "none":
        return FloatScheme(target, depth, dtype)
    return Int8Scheme(target, depth) if format == "int8" else Int4Scheme(target, depth)


@dataclass(frozen=True, eq=False)
class PanelWeight(PackedWeight):
    """A matrix in the panels of `scheme`.

    When `sliced`, each thread packed, and so placed on its own NUMA node, the panels that it
    multiplies. Otherwise panels are handed out as threads fall free.
    """

    scheme: Scheme
    data: Tensor
    balance: Tensor | None
    sliced: bool

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.balance is None else self.balance.nbytes)

    def unpack(self) -> Tensor:
        dtype = self.dtype if self.format == "none" else torch.float32
        matrix = torch.empty(self.shape, dtype=dtype, device=self.device)
        with unobserved():
            self.read_rows(torch.arange(self.out_features, device=self.device), matrix)
        return matrix

    def read_rows(self, ids: Tensor, out: Tensor) -> None:
        """Launch the kernel that writes the matrix's rows `ids` to `out`."""
        unpack_rows(
            ids,
            self.data,
            self.balance,
            self.out_features,
            out,
            target=self.scheme.target,
            scheme=self.scheme,
            halves=1 + self.gated,
        )


def pack_weight(weight: Tensor, format: WeightFormat, gated: bool) -> PanelWeight:
    rows, depth = weight.shape
    target, halves = current_target(), 1 + gated
    scheme = scheme_for(target, format, depth, weight.dtype)
    panels = Columns(rows // halves, scheme.width, halves).panels
    assert isinstance(panels, int)
    panel_bytes = scheme.steps * scheme.step_bytes
    data = allocate_resident(panels * panel_bytes).view(panels, panel_bytes)
    balance = None if format == "none" else column_balance(weight, format)
    inverse = None if balance is None else balance.reciprocal()
    pack_panels(weight, inverse, data, target=target, scheme=scheme, halves=halves)
    sliced = settings.current().weight_layout == "sliced"
    facts = format, rows, depth, gated, weight.dtype, weight.device
    return PanelWeight(*facts, scheme, data, balance, sliced)


@kernel
def pack_panels(
    k: Kernel, matrix: Array, factors: Array | None, data: Array, *, scheme: Scheme, halves: int
) -> None:
    """Fill `data` with the panels of `matrix`, whose columns are first multiplied by `factors`."""
    columns = Columns(matrix.size(0) // halves, scheme.width, halves)
    with k.parallel(columns.panels) as index:
        panel = PackedPanels(scheme, data).panel(index)
        if isinstance(scheme, FloatScheme):
            scheme.pack(k, lambda each: matrix.at(columns.row_at(index, each)), scheme.depth, panel)
        else:
            assert isinstance(scheme, QuantizedScheme)
            assert factors is not None
            with k.loop(scheme.width) as column:
                row = matrix.at(columns.row_at(index, column))
                scheme.pack(k, lambda i: row[i] * factors[i], panel, column)


@kernel
def unpack_rows(
    k: Kernel,
    ids: Array,
    data: Array,
    balance: Array | None,
    rows: Value,
    out: Array,
    *,
    scheme: Scheme,
    halves: int,
) -> None:
    """`out[n] = matrix[ids[n]]`, for the matrix of `rows` rows that was packed into `data`."""
    columns = Columns(rows // halves, scheme.width, halves)
    with k.parallel(ids.size(0)) as n:
        index, column = columns.place_of(k.checked(ids[n], 0, rows - 1))

        def write(i: Lanes, values: Value) -> None:
            out[n, i] = values if balance is None else values * balance[i]

        scheme.unpack(k, PackedPanels(scheme, data).panel(index), column, write)
