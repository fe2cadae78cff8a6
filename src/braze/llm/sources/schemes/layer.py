"""What the layers of every scheme share: a grid of scales, and codes packed into words."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from braze import ops
from braze.llm.sources.schemes.stored import StoredTensor
from braze.runtime.arithmetic import cdiv

WORD_BITS = 32
INDICES = ("I32", "I64")


@dataclass(frozen=True)
class Layout:
    """One way in which a config says that layers are quantised.

    A scale serves `height` rows and `group` columns; None is all of them. `reordered` layers
    must say which group each column is in.
    """

    reader: type["Layer"]
    bits: int
    group: int | None
    height: int | None = 1
    symmetric: bool = True
    reordered: bool = False


class Layer(ABC):
    """One matrix's tensors. Making it checks their dtypes and shapes against the layout."""

    rows: int
    columns: int
    _order: StoredTensor | None = None

    def __init__(self, parts: Mapping[str, StoredTensor], layout: Layout) -> None:
        self.layout, self._parts, self._unclaimed = layout, parts, dict(parts)
        self.codes = self._claim_parts()
        for part in self._unclaimed.values():
            raise part.error("is no part of a layer in the checkpoint's quantisation scheme")

    @abstractmethod
    def _claim_parts(self) -> StoredTensor:
        """Check the parts, set `rows` and `columns`, and return the one that holds the codes."""

    @abstractmethod
    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix: ...

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        height, group = self.layout.height or self.rows, self.layout.group or self.columns
        return min(height, self.rows), min(group, self.columns)

    @property
    def grid(self) -> tuple[int, int]:
        """How many scales there are, down and across."""
        return cdiv(self.rows, self.block[0]), cdiv(self.columns, self.block[1])

    def _has(self, name: str) -> bool:
        return name in self._unclaimed

    def _claim(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        if not self._has(name):
            raise next(iter(self._parts.values())).error(f"lacks its layer's {name} tensor")
        return self._unclaimed.pop(name).expect(dtypes, *shapes)

    def _claim_matrix(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        part = self._claim(name, dtypes)
        if len(part.shape) != 2:
            raise part.error(f"has shape {list(part.shape)}, but should be a matrix")
        return part

    def _claim_order(self) -> None:
        if self._has("g_idx") or (self.layout.reordered and self.grid[1] > 1):
            self._order = self._claim("g_idx", INDICES, (self.columns,))

    def _groups(self, columns: range) -> tuple[range, Tensor]:
        """The groups that `columns` are in, and which of those each is in."""
        index = torch.arange(self.columns) // self.block[1]
        if self._order is not None:
            stored = self._order.read().long()
            is_unset = not self.layout.reordered and bool((stored == -1).all())
            if not is_unset and not stored.sort().values.equal(index):
                raise self._order.error(
                    f"does not put {self.block[1]} columns in each of {self.grid[1]} groups"
                )
            index = index if is_unset else stored
        index = index[columns.start : columns.stop]
        first, last = (int(each) for each in index.aminmax()) if columns else (0, 0)
        return range(first, last + 1), index - first


def read_scales(stored: StoredTensor, *runs: range) -> Tensor:
    scales = stored.read(*runs)
    if scales.itemsize == 1:  # An exponent.
        scales = scales.view(torch.float8_e8m0fnu).float()
    if not scales.isfinite().all():
        raise stored.error("holds a scale that is not finite")
    return scales


def word_count(codes: int, bits: int) -> int:
    return cdiv(codes * bits, WORD_BITS)


def read_packed(stored: StoredTensor, bits: int, run: range, across: range, dim: int) -> Tensor:
    """Codes `run` of a matrix of words that is packed along `dim`, as uint8 [across, run].

    Codes follow each other from the lowest bit up, and may straddle two words.
    """
    first, last = run.start // WORD_BITS, cdiv(run.stop, WORD_BITS)  # 32 codes end with a word.
    span = range(stored.shape[dim])[first * bits : last * bits]
    words = stored.read(across, span) if dim else stored.read(span, across).T
    padded = words.new_zeros(len(across), (last - first) * bits)
    padded[:, : len(span)] = words
    # Eight codes end with a byte.
    octets = padded.view(-1).view(torch.uint8).view(len(across), (last - first) * 4, bits)
    codes = octets.new_empty(*octets.shape[:2], 8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        code = octets[..., byte] >> shift
        if shift + bits > 8:
            code |= octets[..., byte + 1] << 8 - shift
        codes[..., place] = code & (1 << bits) - 1
    start = run.start % WORD_BITS
    return codes.flatten(1)[:, start : start + len(run)]
