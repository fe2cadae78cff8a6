"""GPTQ and AWQ layers: `qweight`, `qzeros` and `scales`, with a column for each output."""

import torch
from torch import Tensor

from braze import ops
from braze.llm.sources.schemes.layer import WORD_BITS, Layer, read_packed, read_scales, word_count
from braze.llm.sources.schemes.stored import FLOATS, StoredTensor
from braze.runtime.arithmetic import cdiv

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where a word holds each of its eight outputs.


class GptqV2(Layer):
    """Codes are packed along the inputs, and zero points along the outputs."""

    def _claim_parts(self) -> StoredTensor:
        bits, codes = self.layout.bits, self._claim_matrix("qweight", ["I32"])
        self.rows, self.columns = codes.shape[1], codes.shape[0] * WORD_BITS // bits
        groups = self.grid[1]
        self._zeros = self._claim("qzeros", ["I32"], (groups, word_count(self.rows, bits)))
        self._scales = self._claim("scales", FLOATS, (groups, self.rows))
        self._claim_order()
        return codes

    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix:
        bits, symmetric = self.layout.bits, self.layout.symmetric
        groups, index = self._groups(columns)
        zeros = self._zero_points(groups, rows).T
        if symmetric and (zeros != 1 << bits - 1).any():
            raise self._zeros.error(
                f"holds a zero point other than {1 << bits - 1}, so either sym or "
                "checkpoint_format (gptq or gptq_v2) is wrong in the config"
            )
        return ops.matrix_from_codes(
            read_packed(self.codes, bits, columns, rows, dim=0),
            read_scales(self._scales, groups, rows).T,
            bits=bits,
            zero_points=None if symmetric else zeros,
            group_index=index,
        )

    def _zero_points(self, groups: range, rows: range) -> Tensor:
        return read_packed(self._zeros, self.layout.bits, rows, groups, dim=1)


class GptqV1(GptqV2):
    """Each zero point is stored less one, and 0 wraps around."""

    def _zero_points(self, groups: range, rows: range) -> Tensor:
        return super()._zero_points(groups, rows) + 1 & (1 << self.layout.bits) - 1


class GptqV1Borrowing(GptqV2):
    """The ones were subtracted from whole words, so a zero point of 0 borrowed from the next."""

    def _zero_points(self, groups: range, rows: range) -> Tensor:
        bits = self.layout.bits
        per_word = WORD_BITS // bits
        shifts = torch.arange(0, WORD_BITS, bits)
        words = self._zeros.read(groups, range(rows.start // per_word, cdiv(rows.stop, per_word)))
        zeros = (words.long() + (1 << shifts).sum())[..., None] >> shifts & (1 << bits) - 1
        return zeros.flatten(1)[:, rows.start % per_word :][:, : len(rows)]


class Awq(Layer):
    """The GEMM layout: codes and zero points are packed along the outputs, out of order."""

    def _claim_parts(self) -> StoredTensor:
        codes = self._claim_matrix("qweight", ["I32"])
        self.rows, self.columns = codes.shape[1] * len(_AWQ_NIBBLES), codes.shape[0]
        self._zeros = self._claim("qzeros", ["I32"], (self.grid[1], codes.shape[1]))
        self._scales = self._claim("scales", FLOATS, (self.grid[1], self.rows))
        return codes

    def read(self, rows: range, columns: range) -> ops.QuantizedMatrix:
        groups, index = self._groups(columns)
        return ops.matrix_from_codes(
            _read_awq(self.codes, rows, columns),
            read_scales(self._scales, groups, rows).T,
            bits=4,
            zero_points=_read_awq(self._zeros, rows, groups),
            group_index=index,
        )


def _read_awq(stored: StoredTensor, rows: range, across: range) -> Tensor:
    words = stored.read(across, range(rows.start // 8, cdiv(rows.stop, 8))).T.contiguous()
    codes = torch.empty(len(words), 8, len(across), dtype=torch.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = words >> 4 * nibble & 15
    return codes.flatten(0, 1)[rows.start % 8 :][: len(rows)]
