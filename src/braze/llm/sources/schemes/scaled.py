"""Layers with a row for each output: those of compressed-tensors, FP8 and MXFP4."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from braze import ops
from braze.llm.sources.schemes.layer import INDICES, Layer, read_packed, read_scales, word_count
from braze.llm.sources.schemes.stored import FLOATS, StoredTensor
from braze.runtime.arithmetic import cdiv

MX_GROUP = 32
_MX_BYTES = MX_GROUP // 2
_EXPONENTS = ("U8", "F8_E8M0")
_NAN_EXPONENT = 255


class _Gridded(Layer):
    def _claim_grid(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        """A tensor with an item for each block. Its trailing ones may be left out."""
        grid = self.grid
        shapes = [grid[:ndim] for ndim in (2, 1, 0) if math.prod(grid[ndim:]) == 1]
        return self._claim(name, dtypes, *shapes).reshaped(*grid)

    def _bands(self, rows: range) -> tuple[range, Tensor]:
        """The rows of the grid that `rows` are in, and which of those each is in."""
        height = self.block[0]
        bands = range(rows.start // height, cdiv(rows.stop, height))
        return bands, torch.arange(rows.start, rows.stop) // height - bands.start


class Integers(_Gridded):
    """Signed codes, one a byte."""

    def _claim_parts(self) -> StoredTensor:
        codes = self._claim_codes()
        self._scales = self._claim_grid("scale", FLOATS)
        has_zeros = self._has("zero_point") or not self.layout.symmetric
        self._zeros = self._claim_zero_points() if has_zeros else None
        self._claim_order()
        return codes

    def _claim_codes(self) -> StoredTensor:
        codes = self._claim_matrix("weight", ["I8"])
        self.rows, self.columns = codes.shape
        return codes

    def _claim_zero_points(self) -> StoredTensor:
        return self._claim_grid("zero_point", ["I8"])

    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix:
        (bands, band), (groups, index) = self._bands(rows), self._groups(columns)
        zeros = None if self._zeros is None else self._signed(self._zeros, bands, groups, 0)[band]
        return ops.matrix_from_codes(
            self._signed(self.codes, rows, columns, 1),
            read_scales(self._scales, bands, groups)[band],
            bits=self.layout.bits,
            zero_points=zeros,
            group_index=index,
        )

    def _signed(self, stored: StoredTensor, rows: range, columns: range, dim: int) -> Tensor:
        """Part of a matrix that holds bytes, or else words that are packed along `dim`."""
        if stored.dtype == "I8":
            return stored.read(rows, columns)
        bits = self.layout.bits
        run, across = (columns, rows) if dim else (rows, columns)
        codes = (read_packed(stored, bits, run, across, dim) - (1 << bits - 1)).view(torch.int8)
        return codes if dim else codes.T


class PackedIntegers(Integers):
    """Codes are packed along the inputs. Zero points may be, along the outputs."""

    def _claim_codes(self) -> StoredTensor:
        shape = self._claim("shape", INDICES, (2,))
        self.rows, self.columns = shape.read().tolist()
        return self._claim("packed", ["I32"], (self.rows, self._words(self.columns)))

    def _claim_zero_points(self) -> StoredTensor:
        if self._has("zero_point") and self._parts["zero_point"].dtype == "I32":
            return self._claim("zero_point", ["I32"], (self._words(self.grid[0]), self.grid[1]))
        return super()._claim_zero_points()

    def _words(self, codes: int) -> int:
        return word_count(codes, self.layout.bits)


class Fp8(_Gridded):
    def _claim_parts(self) -> StoredTensor:
        codes = self._claim_matrix("weight", ["F8_E4M3"])
        self.rows, self.columns = codes.shape
        # Despite its name, `scale_inv` multiplies too.
        name = "scale_inv" if self._has("scale_inv") else "scale"
        self._scales = self._claim_grid(name, FLOATS + _EXPONENTS)
        if self._has("zero_point"):
            zeros = self._claim_grid("zero_point", (*FLOATS, "F8_E4M3", "I8"))
            if zeros.read().float().any():
                raise zeros.error("is not zero, and Braze reads only symmetric FP8")
        return codes

    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix:
        (bands, band), (groups, index) = self._bands(rows), self._groups(columns)
        scales = read_scales(self._scales, bands, groups)[band]
        values = self.codes.read(rows, columns)
        if len(groups) == 1:
            return ops.matrix_from_fp8(values, scales)
        width = math.gcd(self.block[1], columns.start)  # The columns may start inside a block.
        return ops.matrix_from_fp8(values, scales[:, index[::width]], block=(1, width))


class Mxfp4(_Gridded):
    """`blocks` and `scales` as gpt-oss has them, or compressed-tensors' `packed` and `scale`."""

    def _claim_parts(self) -> StoredTensor:
        is_blocked = self._has("blocks")
        codes = self._claim("blocks" if is_blocked else "packed", ["U8"])
        rows, *rest = codes.shape or (1,)
        groups = cdiv(math.prod(rest), _MX_BYTES)
        blocks = rows, groups, _MX_BYTES
        codes.expect(["U8"], blocks if is_blocked else (rows, groups * _MX_BYTES))
        self.rows, self.columns = rows, groups * MX_GROUP
        self._scales = self._claim_grid("scales" if is_blocked else "scale", _EXPONENTS)
        return codes.reshaped(*blocks)

    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix:
        groups = range(columns.start // MX_GROUP, columns.stop // MX_GROUP)
        exponents = self._scales.read(rows, groups).view(torch.uint8)
        if (exponents == _NAN_EXPONENT).any():
            raise self._scales.error("holds a scale that is not finite")
        return ops.matrix_from_mxfp4(self.codes.read(rows, groups), exponents)
