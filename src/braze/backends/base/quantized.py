"""A matrix as codes and scales, row by row: the form that is stored, and that backends pack."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from braze.backends.base.codes import pack_codes, unpack_codes, unpack_subscales
from braze.backends.base.formats import GROUPS, RUN, WeightFormat
from braze.backends.base.rotation import rotate
from braze.errors import ArgumentError, ArgumentTypeError
from braze.runtime.arithmetic import round_up

# Conversions take about this many weights at a time, which bounds their memory. Transposing
# pieces whose size is a power of two would thrash the cache.
_PIECE = 700_000
_LARGEST_REGROUPED = 128
_INDICES = torch.int32, torch.int64


def row_pieces(rows: int, columns: int) -> Iterator[slice]:
    """Cover the rows of a matrix with pieces of a bounded size."""
    size = max(_PIECE // max(columns, 1), 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def row_parts(format: WeightFormat, width: int) -> dict[str, tuple[torch.dtype, int]]:
    """The dtype and length of each part of a row that stores `width` weights."""
    spans = width // format.scale_span
    parts = {
        "codes": (torch.uint8, width * format.bits // 8),
        "scales": (format.scale_dtype, spans),
    }
    if format.offset is not None:
        parts["offsets"] = format.scale_dtype if format.offset == "minimum" else torch.int8, spans
    if format.subgroups > 1:
        parts["subscales"] = torch.int32, spans * format.subscale_words
    return parts


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """An [out, in] matrix as codes and scales, which `pack_weight` keeps as they are.

    `matrix[rows]` takes a slice or a tensor of indices. `matrix[rows, columns]` also cuts the
    columns, at multiples of the format's `column_multiple`.

    Rows are stored padded to that multiple. With an `order`, stored column `j` is the matrix's
    column `order[j]`, or padding where that is `columns`. Only rotated formats have a `balance`.
    """

    format: WeightFormat
    columns: int
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    subscales: Tensor | None = None
    balance: Tensor | None = None
    order: Tensor | None = None

    def __post_init__(self) -> None:
        format, found = self.format, self.tensors()
        if not format.is_quantized or "codes" not in found or self.codes.ndim != 2:
            raise ArgumentError("codes must be a matrix, in a quantised format")
        if format.rotated and self.scales.dtype == torch.float32:
            format = replace(format, scale_dtype=torch.float32)  # As the reference rounds them.
        expected: dict[str, tuple[torch.dtype, list[int]]] = {
            name: (dtype, [len(self.codes), size])
            for name, (dtype, size) in row_parts(format, self.width).items()
        }
        if format.rotated:
            expected["balance"] = torch.float32, [self.columns]
        elif self.order is not None and format.subgroups == 1:
            expected["order"] = torch.int32, [round_up(self.width, format.column_multiple)]
        actual = {name: (part.dtype, list(part.shape)) for name, part in found.items()}
        if actual != expected or any(part.device != self.device for part in found.values()):
            raise ArgumentError(f"this {format} matrix needs {expected} on a device, not {actual}")

    @staticmethod
    def empty(format: WeightFormat, rows: int, columns: int, like: Tensor) -> "QuantizedMatrix":
        """An unrotated matrix on the device of `like`, whose parts are yet to be filled."""
        sizes = row_parts(format, round_up(columns, format.column_multiple))
        parts = {name: like.new_empty((rows, n), dtype=dtype) for name, (dtype, n) in sizes.items()}
        return QuantizedMatrix(format, columns, **parts)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.codes), self.columns

    @property
    def width(self) -> int:
        """How many weights a row stores, with its padding."""
        if self.order is not None:
            return self.order.numel()
        return round_up(self.columns, self.format.column_multiple)

    @property
    def device(self) -> torch.device:
        """Where the parts are."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The memory that the parts take."""
        return sum(part.nbytes for part in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """The parts that the matrix has, by name."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def to(self, device: torch.device | str) -> "QuantizedMatrix":
        """The same matrix on a device."""
        moved: dict[str, Any] = {name: part.to(device) for name, part in self.tensors().items()}
        return replace(self, **moved)

    def matches(self, other: "QuantizedMatrix") -> bool:
        """Whether the rows of the two can be rows of one matrix."""
        facts = [(each.format, each.columns, each.device) for each in (self, other)]
        return facts[0] == facts[1] and all(
            ours is theirs or (ours is not None and theirs is not None and ours.equal(theirs))
            for ours, theirs in ((self.balance, other.balance), (self.order, other.order))
        )

    @staticmethod
    def cat(matrices: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """The rows of all the matrices, in turn. Each must match the first."""
        if not matrices or not all(isinstance(each, QuantizedMatrix) for each in matrices):
            raise ArgumentTypeError("cat takes one or more of QuantizedMatrix")
        first = matrices[0]
        for other in matrices:
            if not first.matches(other):
                raise ArgumentError(
                    f"cannot join a {first.format} matrix of {first.columns} columns to a "
                    f"{other.format} matrix of {other.columns}: they must agree in format, "
                    "columns, activation order and device"
                )
        return first._rebuilt(lambda name: torch.cat([getattr(each, name) for each in matrices]))

    def __getitem__(
        self, index: slice | Tensor | tuple[slice | Tensor, slice]
    ) -> "QuantizedMatrix":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        is_list = isinstance(rows, Tensor) and rows.ndim == 1 and rows.dtype in _INDICES
        if not (is_list or isinstance(rows, slice)) or not isinstance(columns, slice):
            raise ArgumentTypeError("take rows by a slice or 1-D indices, and columns by a slice")
        if isinstance(rows, slice):
            matrix = self._rebuilt(lambda name: getattr(self, name)[rows])
        elif ((rows < 0) | (rows >= len(self.codes))).any():
            raise ArgumentError(f"some of these are not rows of a matrix with {len(self.codes)}")
        else:
            ids = rows.to(self.device)
            matrix = self._rebuilt(lambda name: getattr(self, name).index_select(0, ids))
        taken = range(self.columns)[columns]
        return matrix if taken == range(self.columns) else matrix._take_columns(taken)

    def dequantize(self) -> Tensor:
        """The float32 matrix that this stands for."""
        pieces = row_pieces(len(self.codes), self.width)
        matrix = torch.empty(self.shape, dtype=torch.float32, device=self.device)
        for rows in pieces:
            values = self[rows]._stored_values()
            if self.balance is not None:
                matrix[rows] = rotate(values)[:, : self.columns] * self.balance
            else:
                matrix[rows] = values[:, self._places()]
        return matrix

    def _stored_values(self) -> Tensor:
        format, codes = self.format, unpack_codes(self.codes, self.format)
        if isinstance(format.levels, torch.dtype):
            levels = codes.view(format.levels).float()
        elif isinstance(format.levels, range):
            levels = codes.float() + format.levels[0]
        else:  # Codes that the table lacks stand for its first level.
            table = [*format.integers, *[format.integers[0]] * (16 - len(format.integers))]
            levels = torch.tensor(table, dtype=torch.float32, device=self.device)[codes.int()]
        shape = *self.scales.shape, format.subgroups, format.group
        scales = self.scales.float()[:, :, None, None]
        if not format.scale_dtype.is_floating_point:
            scales = torch.exp2(scales.double() - 128).float()
        offsets = None if self.offsets is None else self.offsets.float()[:, :, None, None]
        if self.subscales is not None:
            words = self.subscales.reshape(*shape[:2], format.subscale_words)
            subscales = unpack_subscales(words, format)[..., None]
            scales = scales * subscales[:, :, : format.subgroups]
            offsets = None if offsets is None else offsets * subscales[:, :, format.subgroups :]
        levels = levels.reshape(shape)
        if offsets is None:
            return (levels * scales).flatten(1)
        is_minimum = format.offset == "minimum"
        return (levels * scales + offsets if is_minimum else (levels - offsets) * scales).flatten(1)

    def _rebuilt(self, part: Callable[[str], Tensor], **changes: Any) -> "QuantizedMatrix":
        parts: dict[str, Any] = {name: part(name) for name in row_parts(self.format, 0)}
        return replace(self, **parts, **changes)

    def _places(self) -> Tensor | slice:
        """Where each of the matrix's columns is stored."""
        return slice(self.columns) if self.order is None else self.order.argsort()[: self.columns]

    def _take_columns(self, taken: range) -> "QuantizedMatrix":
        multiple, start, stop = self.format.column_multiple, taken.start, taken.start + len(taken)
        if taken.step != 1 or start % multiple or (stop % multiple and stop != self.columns):
            raise ArgumentError(
                f"a {self.format} matrix splits at multiples of {multiple} columns, so it cannot "
                f"give columns {start} to {stop}"
            )
        if isinstance(places := self._places(), Tensor):
            return self._regrouped(places[start:stop])

        def part(name: str) -> Tensor:
            first, last = (row_parts(self.format, round_up(x, multiple)) for x in (start, stop))
            return self.tensors()[name][:, first[name][1] : last[name][1]]

        balance = None if self.balance is None else self.balance[start:stop]
        return self._rebuilt(part, columns=len(taken), balance=balance)

    def _regrouped(self, places: Tensor) -> "QuantizedMatrix":
        return grouped(
            self.format,
            lambda rows: unpack_codes(self.codes[rows], self.format)[:, places],
            places // self.format.group,
            self.scales,
            self.offsets,
        )


def grouped(
    format: WeightFormat,
    codes: Callable[[slice], Tensor],
    group_index: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
) -> QuantizedMatrix:
    """The matrix whose column `j` takes the scale and offset in column `group_index[j]` of those.

    `codes(rows)` gives one a byte. Columns are sorted by group, and groups are cut or padded to a
    size that kernels take, which replaces the format's own.
    """
    columns, counts = len(group_index), torch.bincount(group_index)
    size = math.gcd(_LARGEST_REGROUPED, *counts.tolist())
    format = replace(format, group=size if size in GROUPS else RUN)
    lengths = counts + -counts % format.group
    width = round_up(int(lengths.sum()), format.column_multiple)
    ranked, by_group = group_index.sort(stable=True)
    padding_before = (lengths - counts).cumsum(0) - (lengths - counts)
    places = torch.arange(columns, device=counts.device) + padding_before[ranked]
    order = places.new_full((width,), columns).index_copy_(0, places, by_group)
    sources = places.new_zeros(width // format.group).index_copy_(0, places // format.group, ranked)
    is_in_order = order[:columns].equal(torch.arange(columns, device=order.device))

    matrix = QuantizedMatrix.empty(format, len(scales), width, scales)
    for rows in row_pieces(len(scales), width):
        piece = torch.nn.functional.pad(codes(rows), (0, width - columns if is_in_order else 1))
        matrix.codes[rows] = pack_codes(
            piece if is_in_order else piece.gather(1, order.expand(len(piece), -1)), format
        )
        matrix.scales[rows] = scales[rows][:, sources]
        if offsets is not None and matrix.offsets is not None:
            matrix.offsets[rows] = offsets[rows][:, sources]
    return replace(matrix, columns=columns, order=None if is_in_order else order.int())
