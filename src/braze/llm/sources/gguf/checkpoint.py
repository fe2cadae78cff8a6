"""The tensors of a GGUF file, under transformers' names and in its layout."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from braze import ops
from braze.errors import warn_once
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.gguf.architectures import architecture_of, stored_names
from braze.llm.sources.gguf.header import Header, StoredTensor
from braze.llm.sources.gguf.tensors import as_floats, read_rows
from braze.llm.sources.gguf.types import MIXES
from braze.runtime.arithmetic import cdiv

_ROTATED = ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias")


class GgufCheckpoint(Checkpoint):
    def __init__(self, header: Header, head_dim: int) -> None:
        self._header, self._head_dim = header, head_dim
        self._architecture = architecture_of(header)
        self._stored_names = stored_names(header)
        self._tensors = {name: header.tensors[each] for name, each in self._stored_names.items()}
        super().__init__(header.path, header.stamps, self._tensors)

        weights: Counter[str] = Counter()
        for tensor in self._tensors.values():
            if tensor.type.is_quantized:
                weights[tensor.type.name] += math.prod(tensor.shape)
        if weights:
            mix = MIXES.get(header.get("general.file_type", int, 0))
            self.scheme = mix or weights.most_common(1)[0][0]
        kept, widened = weights.keys() & ops.GGUF_FORMATS, weights.keys() - ops.GGUF_FORMATS
        self.column_multiple = math.lcm(*(ops.GGUF_FORMATS[each].column_multiple for each in kept))
        self.widened = frozenset(
            n for n, each in self._tensors.items() if each.type.name in widened
        )
        if widened:
            warn_once(
                f"Braze has no kernel for {', '.join(sorted(widened))}, so those weights of "
                f"{header.path} are widened to int8 (to floats, with quantization='none'), "
                "which takes more memory and time"
            )

    def sizes(self) -> dict[str, tuple[int, int]]:
        return {name: (math.prod(each.shape), each.nbytes) for name, each in self._tensors.items()}

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        tensor = self._take(name, shape)
        values = as_floats(tensor, self._read_rows(name, runs[:-1]))
        if len(shape) == 1 and self._is_interleaved(name):
            values = self._halves(values.flatten())
        if name.endswith("norm.weight") and self._architecture.norm_offset:
            values = values.float() - self._architecture.norm_offset
        part = values[..., runs[-1].start : runs[-1].stop]
        return part.reshape(*map(len, runs)).contiguous()

    def read_matrix(
        self, name: str, shape: tuple[int, ...], runs: Sequence[range]
    ) -> torch.Tensor | ops.QuantizedMatrix:
        kind = self._take(name, shape).type
        if kind.name not in ops.GGUF_FORMATS:
            return self.read(name, shape, runs)
        columns = slice(kind.nbytes(runs[-1].start), kind.nbytes(runs[-1].stop))
        return ops.matrix_from_gguf(kind.name, self._read_rows(name, runs[:-1])[:, columns])

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self._tensors:
            raise self._header.error(f"the model needs {name}, which the file does not hold")
        if (tensor := self._tensors[name]).shape != shape:
            raise self._header.error(
                f"{self._stored_names[name]} has shape {list(tensor.shape)}, but the metadata "
                f"implies {list(shape)}"
            )
        self.unread.discard(name)
        return tensor

    def _is_interleaved(self, name: str) -> bool:
        return self._architecture.interleaves_rope and name.endswith(_ROTATED)

    def _read_rows(self, name: str, runs: Sequence[range]) -> torch.Tensor:
        if not runs or not self._is_interleaved(name):
            return read_rows(self._tensors[name], runs)
        [rows], size = runs, self._head_dim
        heads = range(rows.start // size * size, cdiv(rows.stop, size) * size)
        whole = self._halves(read_rows(self._tensors[name], [heads]))
        return whole[rows.start - heads.start : rows.stop - heads.start]

    def _halves(self, rows: torch.Tensor) -> torch.Tensor:
        """Each head's even rows, then its odd ones."""
        pairs = rows.reshape(-1, self._head_dim // 2, 2, *rows.shape[1:])
        return pairs.transpose(1, 2).reshape(rows.shape)
