"""Packing a matrix into panels, and reading rows back out of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from braze import settings
from braze.backends.base import PackedWeight, QuantizedMatrix, StoredWeight, WeightFormat
from braze.backends.base.quantized import row_pieces
from braze.backends.base.rotation import column_balance
from braze.backends.base.weights import Facts
from braze.backends.cpu.compiler import toolchain
from braze.backends.cpu.kernels.matmul import rotated
from braze.backends.cpu.kernels.matmul.codes import CodeScheme
from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.panels import Columns, PackedPanels
from braze.backends.cpu.kernels.matmul.rotated import RotatedScheme
from braze.backends.cpu.kernels.matmul.scheme import Scheme
from braze.backends.cpu.language import Array, Kernel, Lanes, Value
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target
from braze.errors import ArgumentError
from braze.runtime.arithmetic import cdiv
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
    sliced: bool

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.balance is None else self.balance.nbytes)

    def unpack(self) -> Tensor:
        dtype = torch.float32 if self.format.is_quantized else self.dtype
        matrix = torch.empty(self.shape, dtype=dtype, device=self.device)
        with unobserved():
            self.read_rows(torch.arange(self.out_features, device=self.device), matrix)
        return matrix

    def quantized(self) -> QuantizedMatrix:
        scheme = self.scheme
        if not isinstance(scheme, CodeScheme):
            return super().quantized()
        matrix = QuantizedMatrix.zeros(
            scheme.format, self.out_features, self.in_features, self.balance
        )
        for rows, places in self._pieces():
            planes = [place.permute(0, 3, 1, 2).flatten(0, 1).flatten(1) for place in places]
            for name, part in scheme.from_planes(planes).items():
                getattr(matrix, name)[rows] = part
        return replace(matrix, format=self.format)

    def stored(self, *, native: bool = False) -> StoredWeight:
        if not native:
            return super().stored()
        scheme, tensors = self.scheme, {"data": self.data}
        layout: dict[str, Any] = {"kernels": _kernels(scheme.target.name)}
        if isinstance(scheme, RotatedScheme):
            layout["is_narrow"] = scheme.is_narrow
            layout["has_wide_scales"] = scheme.format != self.format
        if self.balance is not None:
            tensors["balance"] = self.balance
        return self._stored(layout, tensors)

    def _pieces(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Runs of panels: their columns' rows, and each plane as [panels, steps, n, width]."""
        scheme, panels = self.scheme, len(self.data)
        if not self.data.numel():
            return
        sizes = [panels * scheme.steps * plane.nbytes for plane in scheme.planes]
        planes = [
            part.view(plane.dtype).view(panels, scheme.steps, -1, scheme.width)
            for part, plane in zip(self.data.view(-1).split(sizes), scheme.planes, strict=True)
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
            self.balance,
            self.out_features,
            out,
            target=self.scheme.target,
            scheme=self.scheme,
            halves=1 + self.gated,
        )


def pack_weight(weight: Tensor, format: WeightFormat, gated: bool) -> PanelWeight:
    """Lay a float matrix out, or quantise it to a rotated format."""
    facts = Facts.of(weight, format, gated, weight.dtype)
    scheme = _scheme(facts, rotated.packs_short_runs(format) if format.rotated else False)
    balance = column_balance(weight, format) if format.rotated else None
    packed = _allocate(facts, scheme, balance)
    inverse = None if balance is None else balance.reciprocal()
    pack_panels(weight, inverse, packed.data, target=scheme.target, scheme=scheme, halves=1 + gated)
    return packed


def pack_quantized(matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype) -> PanelWeight:
    """Lay codes and scales out as they are."""
    facts = Facts.of(matrix, matrix.format, gated, dtype)
    is_narrow = current_target().dot.narrow and rotated.has_short_runs(matrix)
    scheme = _scheme(facts, is_narrow, matrix.scales.dtype == torch.float32)
    assert isinstance(scheme, CodeScheme)
    packed = _allocate(facts, scheme, None if matrix.balance is None else matrix.balance.clone())
    for rows, places in packed._pieces():
        for place, part in zip(places, scheme.to_planes(matrix.take_rows(rows)), strict=True):
            panels, steps, size, width = place.shape
            place.copy_(part.reshape(panels, width, steps, size).permute(0, 2, 3, 1))
    return packed


def restore(facts: Facts, layout: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> PanelWeight:
    """Take the tensors of `stored(native=True)` as they lie, if they are what kernels will read."""
    if layout["kernels"] != _kernels(current_target().name):
        raise ArgumentError("the weight was stored for another instruction set or version")
    scheme = _scheme(facts, layout.get("is_narrow", False), layout.get("has_wide_scales", False))
    expected = {"data": (torch.uint8, _data_shape(facts, scheme), True)}
    if facts.format.rotated:
        expected["balance"] = torch.float32, (facts.in_features,), True
    found = {name: (x.dtype, tuple(x.shape), x.is_contiguous()) for name, x in tensors.items()}
    if found != expected or tensors["data"].data_ptr() % 4:
        raise ArgumentError("the stored tensors are not the dense, aligned ones described")
    return PanelWeight(*facts, scheme, tensors["data"], tensors.get("balance"), _is_sliced())


def _kernels(target: str) -> str:
    return f"{target} {toolchain()}"


def _scheme(facts: Facts, has_short_runs: bool, has_wide_scales: bool = False) -> Scheme:
    target, format, depth = current_target(), facts.format, facts.in_features
    if not format.is_quantized:
        return FloatScheme(target, depth, facts.dtype)
    if has_wide_scales:  # Other backends round to a rotated format with float32 scales.
        format = replace(format, scale_dtype=torch.float32)
    return RotatedScheme(target, depth, format, target.dot.narrow and has_short_runs)


def _data_shape(facts: Facts, scheme: Scheme) -> tuple[int, int]:
    return cdiv(facts.out_features, scheme.width), scheme.steps * scheme.step_bytes


def _allocate(facts: Facts, scheme: Scheme, balance: Tensor | None) -> PanelWeight:
    panels, panel_bytes = _data_shape(facts, scheme)
    data = allocate_resident(panels * panel_bytes).view(panels, panel_bytes)
    return PanelWeight(*facts, scheme, data, balance, _is_sliced())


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
