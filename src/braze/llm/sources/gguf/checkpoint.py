"""The tensors of a GGUF file, under transformers' names and in its layout."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from braze import ops
from braze.errors import warn_once
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.gguf.architectures import architecture_of, stored_weights
from braze.llm.sources.gguf.header import Header, StoredTensor
from braze.llm.sources.gguf.ordering import Ordering
from braze.llm.sources.gguf.tensors import as_floats, read_columns, read_rows
from braze.llm.sources.gguf.types import MIXES


class GgufCheckpoint(Checkpoint):
    def __init__(self, header: Header, fields: dict[str, Any], ignored: tuple[str, ...]) -> None:
        self._header, self._architecture = header, architecture_of(header)
        self._ordering = Ordering(self._architecture.interleaves_rope, fields)
        self._weights = {
            self._ordering.renamed(name): parts
            for name, parts in stored_weights(header).items()
            if not name.startswith(ignored)
        }
        super().__init__(header.path, header.stamps, self._weights)

        tensors = [(name, each) for name, x in self._weights.items() for each in x.values()]
        weights: Counter[str] = Counter()
        for _, tensor in tensors:
            if tensor.type.is_quantized:
                weights[tensor.type.name] += math.prod(tensor.shape)
        if weights:
            mix = MIXES.get(header.get("general.file_type", int, 0))
            self.scheme = mix or weights.most_common(1)[0][0]
        kept, widened = weights.keys() & ops.GGUF_FORMATS, weights.keys() - ops.GGUF_FORMATS
        self.column_multiple = math.lcm(*(ops.GGUF_FORMATS[each].column_multiple for each in kept))
        self.widened = frozenset(name for name, each in tensors if each.type.name in widened)
        if widened:
            warn_once(
                f"Braze has no kernel for {', '.join(sorted(widened))}, so those weights of "
                f"{header.path} are widened to int8 (to floats, with quantization='none'), "
                "which takes more memory and time"
            )

    def sizes(self) -> dict[str, tuple[int, int]]:
        return {
            name: (
                sum(math.prod(each.shape) for each in parts.values()),
                sum(each.nbytes for each in parts.values()),
            )
            for name, parts in self._weights.items()
        }

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        tensor, runs = self._take(name, shape, runs)
        if _is_small(name, shape):
            return self._read_whole(name, tensor, shape)[
                tuple(slice(run.start, run.stop) for run in runs)
            ].contiguous()
        columns = self._ordering.columns(name, runs[-1], shape[-1])
        block = tensor.type.block_weights
        if all(run.start % block == run.stop % block == 0 for run in columns):
            values = as_floats(tensor, self._read_blocks(name, tensor, runs[:-1], columns))
        else:
            rows = as_floats(tensor, self._read_blocks(name, tensor, runs[:-1], [range(shape[-1])]))
            values = torch.cat([rows[:, run.start : run.stop] for run in columns], 1)
        return values.reshape(*map(len, runs))

    def read_matrix(
        self, name: str, shape: tuple[int, ...], runs: Sequence[range]
    ) -> torch.Tensor | ops.QuantizedMatrix:
        tensor, own = self._take(name, shape, runs)
        if tensor.type.name not in ops.GGUF_FORMATS or _is_small(name, shape):
            return self.read(name, shape, runs)
        columns = self._ordering.columns(name, own[-1], shape[-1])
        blocks = self._read_blocks(name, tensor, own[:-1], columns)
        return ops.matrix_from_gguf(tensor.type.name, blocks)

    def _take(
        self, name: str, shape: tuple[int, ...], runs: Sequence[range]
    ) -> tuple[StoredTensor, Sequence[range]]:
        """The tensor that holds `runs`, and where in it they are. None spans two of the parts."""
        if name not in self._weights:
            raise self._header.error(f"the model needs {name}, which the file does not hold")
        parts = self._weights[name]
        height = shape[0] // len(parts)
        expected = height, *shape[1:]
        for stored, tensor in parts.items():
            fits = _is_small(name, shape) and _is_reshaped(tensor.shape, shape)
            if tensor.shape != expected and not fits:
                raise self._header.error(
                    f"{stored} has shape {list(tensor.shape)}, but the metadata implies "
                    f"{list(expected)}"
                )
        self.unread.discard(name)
        part, start = divmod(runs[0].start, height)
        if start + len(runs[0]) > height:
            raise self._header.error(f"the model cannot take {' and '.join(parts)} together")
        return list(parts.values())[part], [range(start, start + len(runs[0])), *runs[1:]]

    def _read_whole(self, name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> torch.Tensor:
        flat = tensor._replace(shape=(math.prod(shape),))
        values = as_floats(flat, read_rows(flat, [])).reshape(shape)
        if (order := self._ordering.rows(name, len(values))) is not None:
            values = values[order]
        if name.endswith("A_log"):  # The file has the rate itself.
            return values.float().neg().log()
        # Qwen3.5's gated norm is the one whose gain transformers holds whole.
        is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
        offset = self._architecture.norm_offset
        return values.float() - offset if is_norm and offset else values

    def _read_blocks(
        self, name: str, tensor: StoredTensor, runs: Sequence[range], columns: Sequence[range]
    ) -> torch.Tensor:
        if (order := self._ordering.rows(name, tensor.shape[0])) is None:
            return read_columns(tensor, runs, columns)
        rows = order[runs[0].start : runs[0].stop]
        span = range(int(rows.min()), int(rows.max()) + 1)
        return read_columns(tensor, [span], columns)[rows - span.start]


def _is_small(name: str, shape: tuple[int, ...]) -> bool:
    """Vectors and convolutions, whose shapes the converter changes."""
    return len(shape) == 1 or name.endswith(("conv1d.weight", "conv.weight", "expert_gate.weight"))


def _is_reshaped(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether they differ only in dimensions of 1, or a vector is stored in rows."""
    squeezed = [[size for size in each if size > 1] for each in (stored, shape)]
    return squeezed[0] == squeezed[1] or shape == (math.prod(stored),)
