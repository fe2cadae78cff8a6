"""Packing a matrix into panels, and reading rows back out of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import PackedWeight, QuantizedMatrix, StoredWeight, WeightFormat
from braze.backends.base.quantized import row_parts, row_pieces
from braze.backends.base.rotation import column_balance
from braze.backends.base.weights import Facts
from braze.backends.cpu.compiler import toolchain
from braze.backends.cpu.kernels.matmul import staging
from braze.backends.cpu.kernels.matmul.codes import QuantizedScheme
from braze.backends.cpu.kernels.matmul.float8 import Float8Scheme
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.grouped import GroupedScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, PackedPanels
from braze.backends.cpu.kernels.matmul.rotated import RotatedScheme
from braze.backends.cpu.kernels.matmul.rotated_layout import has_short_runs, packs_short_runs
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.kernels.matmul.staging import ColumnMap
from braze.backends.cpu.kernels.matmul.unit_check import checked
from braze.backends.cpu.language import Array, Kernel, Value
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target
from braze.backends.reference.weights import quantize
from braze.errors import ArgumentError
from braze.runtime.arithmetic import cdiv, round_up
from braze.runtime.graph import unobserved
from braze.runtime.memory import allocate_resident


@dataclass(frozen=True, eq=False)
class PanelWeight(PackedWeight):
    """A matrix in the panels of `scheme`.

    When `sliced`, each thread packed, and so placed on its own NUMA node, the panels that it
    multiplies. Otherwise panels are handed out as threads fall free.
    """

    scheme: Scheme
    data: Tensor
    balance: Tensor | None
    order: Tensor | None
    sliced: bool

    @property
    def mapping(self) -> ColumnMap:
        return ColumnMap(self.balance, self.order)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._tensors().values())

    def unpack(self) -> Tensor:
        dtype = torch.float32 if self.format.is_quantized else self.dtype
        matrix = torch.empty(self.shape, dtype=dtype, device=self.device)
        with unobserved():
            self.read_rows(torch.arange(self.out_features, device=self.device), matrix)
        return matrix

    def quantized(self) -> QuantizedMatrix:
        scheme = self.scheme
        if not isinstance(scheme, QuantizedScheme):
            return super().quantized()
        parts = {
            name: self.data.new_empty((self.out_features, size), dtype=dtype)
            for name, (dtype, size) in row_parts(scheme.format, scheme.stored_depth).items()
        }
        for rows, places in self._pieces():
            planes = [place.permute(0, 3, 1, 2).flatten(0, 1).flatten(1) for place in places]
            for name, part in scheme.from_planes(planes).items():
                parts[name].index_copy_(0, rows, part)
        return QuantizedMatrix(self.format, self.in_features, **parts, **self.mapping._asdict())

    def stored(self, *, native: bool = False) -> StoredWeight:
        if not native:
            return super().stored()
        scheme = self.scheme
        layout: dict[str, Any] = {"kernels": _kernels(scheme.target.name)}
        if isinstance(scheme, RotatedScheme):
            layout["is_narrow"] = scheme.is_narrow
            layout["has_wide_scales"] = scheme.format != self.format
        return self._stored(layout, self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"data": self.data, **self.mapping._asdict()}
        return {name: part for name, part in parts.items() if part is not None}

    def _pieces(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Runs of panels: their columns' rows, and each plane as [panels, steps, n, width]."""
        scheme, panels = self.scheme, len(self.data)
        if not self.data.numel():
            return
        sizes = [panels * scheme.steps * plane.nbytes for plane in scheme.planes]
        planes = [
            part.view(plane.dtype).view(panels, scheme.steps, -1, scheme.width)
            for part, plane in zip(
                torch.split(self.data.view(-1), sizes), scheme.planes, strict=True
            )
        ]
        halves = 1 + self.gated
        count = self.out_features // halves
        outputs = torch.arange(panels * scheme.width // halves, device="cpu").clamp(max=count - 1)
        starts = torch.arange(halves, device="cpu")[:, None] * count
        rows = (outputs.view(panels, 1, -1) + starts).flatten(1)
        for piece in row_pieces(panels, scheme.width * self.in_features):
            yield rows[piece].flatten(), [plane[piece] for plane in planes]

    def read_rows(self, ids: Tensor, out: Tensor) -> None:
        """Launch the kernel that writes the matrix's rows `ids` to `out`."""
        unpack_rows(
            ids,
            self.data,
            self.mapping,
            self.out_features,
            out,
            target=self.scheme.target,
            scheme=self.scheme,
            halves=1 + self.gated,
        )


def pack_weight(weight: Tensor, format: WeightFormat, gated: bool) -> PanelWeight:
    """Lay a float matrix out, or quantise it."""
    if format.is_quantized and not format.rotated:
        return pack_quantized(quantize(weight, format), gated, weight.dtype)
    facts = Facts.of(weight, format, gated, weight.dtype)
    mapping = ColumnMap(column_balance(weight, format) if format.rotated else None)
    scheme = _scheme(facts, mapping, format.rotated and packs_short_runs(format))
    packed = _allocate(facts, scheme, mapping)
    inverse = None if mapping.balance is None else mapping.balance.reciprocal()
    pack_panels(weight, inverse, packed.data, target=scheme.target, scheme=scheme, halves=1 + gated)
    return packed


def pack_quantized(matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype) -> PanelWeight:
    """Lay codes and scales out as they are, which only transposes them."""
    format = matrix.format
    facts = Facts.of(matrix, format, gated, dtype)
    mapping = ColumnMap(*(x if x is None else x.clone() for x in (matrix.balance, matrix.order)))
    is_narrow = format.rotated and current_target().dot.narrow and has_short_runs(matrix)
    scheme = _scheme(facts, mapping, is_narrow, matrix.scales.dtype != format.scale_dtype)
    assert isinstance(scheme, QuantizedScheme)
    packed = _allocate(facts, scheme, mapping)
    for rows, places in packed._pieces():
        for place, part in zip(places, scheme.to_planes(matrix[rows]), strict=True):
            panels, steps, size, width = place.shape
            place.copy_(part.reshape(panels, width, steps, size).permute(0, 2, 3, 1))
    return packed


def restore(facts: Facts, layout: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> PanelWeight:
    """Take the tensors of `stored(native=True)` as they lie, if they are what kernels will read."""
    if layout["kernels"] != _kernels(current_target().name):
        raise ArgumentError("the weight was stored for another instruction set or version")
    format, mapping = facts.format, ColumnMap(tensors.get("balance"), tensors.get("order"))
    options = layout.get("is_narrow", False), layout.get("has_wide_scales", False)
    scheme = _scheme(facts, mapping, *options)
    expected: dict[str, object] = {"data": (torch.uint8, _data_shape(facts, scheme), True)}
    if format.rotated:
        expected["balance"] = torch.float32, (facts.in_features,), True
    elif mapping.order is not None and isinstance(scheme, QuantizedScheme):
        expected["order"] = torch.int32, (scheme.stored_depth,), True
    found = {name: (x.dtype, tuple(x.shape), x.is_contiguous()) for name, x in tensors.items()}
    if found != expected or tensors["data"].data_ptr() % 4:
        raise ArgumentError("the stored tensors are not the dense, aligned ones described")
    return PanelWeight(*facts, scheme, tensors["data"], *mapping, _is_sliced())


def _kernels(target: str) -> str:
    return f"{target} {toolchain()}"


def _scheme(
    facts: Facts, mapping: ColumnMap, is_short: bool, has_wide_scales: bool = False
) -> Scheme:
    target, format, depth = current_target(), facts.format, facts.in_features
    if not format.is_quantized:
        return FloatScheme(target, depth, facts.dtype)
    stored = round_up(
        depth if mapping.order is None else len(mapping.order), format.column_multiple
    )
    if not format.rotated:
        if not format.integers:
            return Float8Scheme(target, depth, format, stored)
        return checked(GroupedScheme(target, depth, format, stored))
    if has_wide_scales:  # Other backends round to a rotated format with float32 scales.
        format = replace(format, scale_dtype=torch.float32)
    return checked(RotatedScheme(target, depth, format, stored, target.dot.narrow and is_short))


def _data_shape(facts: Facts, scheme: Scheme) -> tuple[int, int]:
    return cdiv(facts.out_features, scheme.width), scheme.steps * scheme.step_bytes


def _allocate(facts: Facts, scheme: Scheme, mapping: ColumnMap) -> PanelWeight:
    panels, panel_bytes = _data_shape(facts, scheme)
    data = allocate_resident(panels * panel_bytes).view(panels, panel_bytes)
    return PanelWeight(*facts, scheme, data, *mapping, _is_sliced())


def _is_sliced() -> bool:
    return settings.current().weight_layout == "sliced"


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
            assert isinstance(scheme, RotatedScheme)
            assert factors is not None
            with k.loop(scheme.width) as column:
                row = matrix.at(columns.row_at(index, column))
                scheme.pack(k, lambda i: row[i] * factors[i], panel, column)


@kernel
def unpack_rows(
    k: Kernel,
    ids: Array,
    data: Array,
    mapping: ColumnMap,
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
        panel = PackedPanels(scheme, data).panel(index)
        staging.unpack(k, scheme, mapping, panel, column, out.at(n))
