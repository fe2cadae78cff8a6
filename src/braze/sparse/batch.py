"""What `SparseTensor` and `VarLenTensor` share: items of any length, packed into one tensor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError, BrazeError

Batch = TypeVar("Batch", bound="PackedBatch")

_Operand: TypeAlias = "PackedBatch | Tensor | float"
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)  # PyTorch reads uint8 as a mask.


class ItemIndexError(BrazeError, IndexError):
    """An index is beyond the batch."""


class PackedBatch(ABC):
    """Features [N, ...], in which each item's rows follow those of the one before."""

    # NumPy's scalars must defer to our reflected operators.
    __array_ufunc__ = None

    _casts_operands: ClassVar[bool]
    """Whether arithmetic casts a per-item operand to the features' dtype, or promotes both."""

    @property
    @abstractmethod
    def feats(self) -> Tensor: ...

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """[B, ...], with no axis for the rows."""

    @property
    @abstractmethod
    def layout(self) -> list[slice]:
        """Each item's rows."""

    @property
    @abstractmethod
    def row_starts(self) -> Tensor:
        """[B + 1]: where each item's rows start, and where the last one's end. Do not edit it."""

    @property
    @abstractmethod
    def row_items(self) -> Tensor:
        """[N]: the item of each row. Do not edit it."""

    @abstractmethod
    def replace(self, feats: Tensor) -> Self:
        """Other features for the same rows."""

    @abstractmethod
    def _select(self, spans: Sequence[slice]) -> Self:
        """A batch with one item for each span of rows."""

    @property
    def dtype(self) -> torch.dtype:
        return self.feats.dtype

    @property
    def device(self) -> torch.device:
        return self.feats.device

    def dim(self) -> int:
        return len(self.shape)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to`. All else follows the features' device, and keeps its dtype."""
        if "device" in kwargs and len(args) == 1 and isinstance(args[0], torch.dtype):
            args = kwargs.pop("device"), args[0]  # TRELLIS takes this order; PyTorch does not.
        return self._moved(self.feats.to(*args, **kwargs))

    def _moved(self, feats: Tensor) -> Self:
        """As `replace`, for features that may be on another device."""
        return self.replace(feats)

    def type(self, dtype: torch.dtype) -> Self:
        return self.replace(self.feats.type(dtype))

    def half(self) -> Self:
        return self.to(torch.float16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to(self.device if self.feats.is_cuda else "cuda")

    def detach(self) -> Self:
        return self.replace(self.feats.detach())

    def reshape(self, *shape: int) -> Self:
        """Reshape each row."""
        # With no rows, the features alone could not tell what a -1 stands for.
        row = torch.empty(self.feats.shape[1:], device="meta").reshape(*shape or [()])
        return self.replace(self.feats.reshape(len(self.feats), *row.shape))

    def unbind(self, dim: int) -> list[Self]:
        """The items (`dim` 0), or the slices of the features along `dim`."""
        if dim in (0, -self.dim()):
            return [self[item] for item in range(self.shape[0])]
        return [self.replace(feats) for feats in self.feats.unbind(dim)]

    def __getitem__(self, index: int | slice | Tensor) -> Self:
        """The chosen items, numbered from 0."""
        layout = self.layout
        return self._select([layout[item] for item in self._chosen_items(index)])

    def _chosen_items(self, index: object) -> Sequence[int]:
        batch_size = self.shape[0]
        if isinstance(index, slice):
            return range(batch_size)[index]
        if isinstance(index, int):
            items = [index]
        elif not isinstance(index, Tensor):
            raise ArgumentError(f"items are chosen by an int, a slice or a tensor, not {index!r}")
        elif index.dtype == torch.bool and index.shape == (batch_size,):
            items = index.nonzero()[:, 0].tolist()
        elif index.dtype in _SIGNED and index.ndim == 1:
            items = index.tolist()
        else:
            raise ArgumentError(
                f"an index tensor must be bool [{batch_size}] or 1-D signed integers, not "
                f"{index.dtype} {list(index.shape)}"
            )
        for item in items:
            if not -batch_size <= item < batch_size:
                raise ItemIndexError(f"item {item} is out of range for a batch of {batch_size}")
        return items

    def __iter__(self) -> Iterator[Self]:
        return (self._select([rows]) for rows in self.layout)

    def __neg__(self) -> Self:
        return self.replace(-self.feats)

    def __add__(self, other: _Operand) -> Self:
        return self._combine(other, torch.add)

    def __sub__(self, other: _Operand) -> Self:
        return self._combine(other, torch.sub)

    def __mul__(self, other: _Operand) -> Self:
        return self._combine(other, torch.mul)

    def __truediv__(self, other: _Operand) -> Self:
        return self._combine(other, torch.div)

    def __rsub__(self, other: _Operand) -> Self:
        return self._combine(other, lambda feats, left: torch.sub(left, feats))

    def __rtruediv__(self, other: _Operand) -> Self:
        return self._combine(other, lambda feats, left: torch.div(left, feats))

    __radd__ = __add__
    __rmul__ = __mul__

    def _combine(self, other: object, op: Callable[[Tensor, Any], Tensor]) -> Self:
        if isinstance(other, PackedBatch):
            _check_rows([self, other])
            other = other.feats
        elif isinstance(other, Tensor) and expands_to(other.shape, self.shape):
            leading = (1,) * (self.dim() - other.ndim)
            other = spread(self, other.reshape(leading + other.shape))
        elif not isinstance(other, Tensor | Number):
            return NotImplemented  # type: ignore[no-any-return]
        if isinstance(other, Tensor) and not _broadcasts(other.shape, self.feats.shape):
            raise ArgumentError(
                f"an operand of shape {list(other.shape)} does not match the items, "
                f"{list(self.shape)}, or the rows, {list(self.feats.shape)}"
            )
        return self.replace(op(self.feats, other))


def packed(name: str, x: Batch) -> Batch:
    """`x`, where a plain tensor will not do."""
    if not isinstance(x, PackedBatch):
        raise ArgumentTypeError(
            f"{name} must be a SparseTensor or a VarLenTensor, not {type(x).__name__}"
        )
    return x


def concatenate(inputs: Sequence[Batch], dim: int, append: Callable[[Tensor], Batch]) -> Batch:
    """Join features on the first input's rows. For `dim` 0, `append` makes items of all rows."""
    if not inputs:
        raise ArgumentError("concatenation needs at least one tensor")
    feats = [packed("each input", each).feats for each in inputs]
    if dim not in (0, -inputs[0].dim()):
        _check_rows(inputs)
        return inputs[0].replace(torch.cat(feats, dim))
    return append(append_rows(feats))


def append_rows(feats: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with errors in terms of rows."""
    if not feats:
        raise ArgumentError("concatenation needs at least one tensor")
    if len({each.shape[1:] for each in feats}) > 1:
        rows = [list(each.shape[1:]) for each in feats]
        raise ArgumentError(f"the tensors' rows do not match: they have the shapes {rows}")
    return torch.cat(list(feats))


def take_rows(x: Tensor, spans: Sequence[slice]) -> Tensor:
    """A copy of these spans of `x`, one after another."""
    return torch.cat([x[:0], *(x[rows] for rows in spans)])


def spread(x: PackedBatch, per_item: Tensor) -> Tensor:
    """`per_item` [B or 1, ...], ready to broadcast against the features."""
    per_item = per_item.to(x.device, x.dtype if x._casts_operands else per_item.dtype)
    return per_item if len(per_item) == 1 else per_item.index_select(0, x.row_items)


def expands_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def bounds_of(layout: Sequence[slice]) -> list[tuple[int, int]]:
    return [(rows.start or 0, rows.stop) for rows in layout]


def _broadcasts(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs)


def _check_rows(tensors: Sequence[PackedBatch]) -> None:
    counts = [len(each.feats) for each in tensors]
    if len(set(counts)) > 1:
        raise ArgumentError(f"the tensors' rows do not match: they have {counts} rows")
