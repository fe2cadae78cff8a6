"""Turns a checkpoint's tensors into packed layers as they are read."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from braze import ops
from braze.errors import ArgumentError, ModelError, OutOfMemoryError
from braze.llm.layers import matrices
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.composite import GateAndUp, PaddedInputs, SideBySide
from braze.llm.layers.expert_loader import StoredExperts
from braze.llm.layers.mixture import Mixture, Routed, Router
from braze.llm.layers.packed import PackedWeights
from braze.llm.layers.projection import (
    Dimension,
    Embedding,
    Output,
    Projection,
    Projections,
    Rows,
    Split,
    as_split,
    runs_of,
)
from braze.llm.sources.checkpoint import Checkpoint, Matrix
from braze.llm.sources.config import Activation, ModelConfig
from braze.ops.experts import pack_heads
from braze.runtime.arithmetic import round_up
from braze.runtime.devices import free_bytes

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"  # It is never read whole.
_MLP = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.\w*(?:mlp|ffn|feed_forward|moe|experts)")
_COMPARED_ELEMENTS = 1 << 20
PADDING_ROOM = 1.08  # Packed matrices are padded, and bring their columns' balance.


def float_format(quantization: str) -> ops.WeightFormat:
    """The format that a value of the `quantization` setting gives to matrices of floats."""
    return ops.weight_format("int8" if quantization == "auto" else quantization)


def layer_format(format: ops.WeightFormat, name: str, layer_count: int) -> ops.WeightFormat:
    """The format of the matrix `name` in a model that is quantised to `format`."""
    found = _MLP.search(name)
    is_last_mlp = found is not None and int(found[1]) == layer_count - 1
    return ops.weight_format(format.last_mlp_format or format) if is_last_mlp else format


def require_memory(needed: float, quantization: str, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise OutOfMemoryError(
            f"the model needs {needed / 1e6:,.1f} MB with quantization={quantization!r}, "
            f"but {device} has {free / 1e6:,.1f} MB free"
        )


class WeightLoader:
    """Loads the whole of every layer. Families ask it which part of each `Split` to work with."""

    _uses_tables = True, True  # the embedding, and the head
    _layer_count = 0  # of the whole model, once `layers` has been told it

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantization: str,
        device: torch.device,
        packed: PackedWeights | None = None,
        on_read: Callable[[int], None] = lambda _elements: None,
    ) -> None:
        self.checkpoint, self.format, self.device = checkpoint, float_format(quantization), device
        scheme = checkpoint.scheme
        if scheme is not None and quantization not in ("auto", "none"):
            raise ArgumentError(
                f"{checkpoint.path} is already quantised as {scheme}, and rounding it again to "
                f'{quantization} would only add error; use quantization="auto" to keep its codes, '
                'or "none" to widen them'
            )
        self.quantization = scheme if scheme and quantization == "auto" else self.format.name
        self.buffers = Buffers(device)
        self.projections = Projections()
        self._packed, self._on_read = packed or PackedWeights(checkpoint), on_read

    def check_fits(self, config: ModelConfig, share: float = 1.0) -> None:
        """Refuse a model that would not fit, before any of it is read. We hold `share` of it."""
        packed, largest, widest = 0.0, 0.0, 0.0
        for name, (count, stored) in self.checkpoint.sizes().items():
            format = layer_format(self.format, name, config.num_hidden_layers)
            if name in (_EMBEDDING, _HEAD, _LAYER_EMBEDDING):
                format = ops.weight_format(self.format.table_format)
            has_codes = self.checkpoint.scheme is not None and stored < 2 * count
            keeps_codes = has_codes and format.is_quantized and name not in self.checkpoint.widened
            read = 4 * count if has_codes and not keeps_codes else stored
            if name.startswith("visual."):  # A vision tower runs in float32.
                packed += 4 * count
            elif keeps_codes or format.bits_per_weight is None:
                packed += read
            else:
                packed += count * format.bits_per_weight / 8 * PADDING_ROOM
            if read > largest and name != _LAYER_EMBEDDING:
                largest, widest = read, read / count
        # The largest tensor is held whole while it is packed, and a layer's experts twice over.
        needed = (packed + max(largest, 2 * config.stacked_weights * widest)) * share
        require_memory(needed, self.quantization, self.device)

    def layers(self, count: int) -> range:
        """Which of a model's `count` layers to load."""
        self._layer_count = count
        return self._held_layers(count)

    def columns(self, width: int) -> Split:
        """A dimension whose items do not depend on each other, such as an MLP's inner one."""
        return Split(range(width), width)

    def heads(self, count: int, groups: int) -> tuple[Split, Split]:
        """`count` heads, and the `groups` of keys that they share. A head stays with its group."""
        return Split(range(count), count), Split(range(groups), groups)

    @property
    def sum_over_ranks(self) -> Callable[[torch.Tensor, torch.Tensor], None] | None:
        """Writes the tensor ranks' sum of one matrix to another. None where nothing is split."""
        return None

    def read(self, name: str, rows: Rows, *rest: Dimension) -> torch.Tensor:
        """The tensor `name`, cut to our part of each `Split`."""
        parts = [self.checkpoint.read(name, *self._request([run, *rest])) for run in runs_of(rows)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.device)

    def norm(self, name: str, width: int, eps: float) -> ops.RmsNorm:
        return ops.RmsNorm(self.read(f"{name}.weight", width).float(), eps)

    def projection(
        self,
        outputs: Mapping[str, Rows],
        inputs: Dimension,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> Projection:
        """One layer that computes all of `outputs` (name: width) side by side."""
        columns = as_split(inputs)
        blocks = self._whole_blocks(columns)
        if blocks != columns:
            whole = self.projection(outputs, blocks, bias=bias, gated=gated)
            start = columns.own.start - blocks.own.start
            own = slice(start, start + columns.size)
            padded = self.buffers.get(f"inputs at {own}", blocks.size).zero_()
            return PaddedInputs(whole.weight, blocks=whole, columns=own, padded=padded)

        parts, unclaimed = [], list(outputs.items())
        pack = partial(self._pack_rows, outputs, inputs, gated)
        for weight in self._packed.get((dict(outputs), inputs, gated), pack):
            held: dict[str, Rows] = {}
            while sum(x.size for rows in held.values() for x in runs_of(rows)) < weight.shape[0]:
                held.update([unclaimed.pop(0)])
            biases = [self.read(f"{name}.bias", n).float() for name, n in held.items() if bias]
            parts.append(self._part(weight, torch.cat(biases) if bias else None, held, inputs))
        if len(parts) == 1:
            return parts[0]
        if not gated:
            return SideBySide(parts[0].weight, parts=tuple(parts))
        ups = self.buffers.get("ups", parts[1].out_features)
        return GateAndUp(parts[0].weight, parts=tuple(parts), ups=ups)

    def output(self, name: str, hidden: int, inputs: Dimension, *, bias: bool = False) -> Output:
        """A block's last projection."""
        projection = self.projection({name: hidden}, inputs, bias=bias)
        return Output(projection, self.buffers.get("update", hidden))

    def tables(self, rows: int, width: int, *, tied: bool) -> tuple[Embedding, Projection]:
        """The embedding and the output head."""
        table, head = self._tables(as_split(rows), width, tied=tied)
        return Embedding(table), Projection(head)

    def table(self, name: str, rows: int, columns: Dimension) -> ops.PackedWeight:
        """Some columns of a further embedding, with all of its rows."""

        def pack() -> list[ops.PackedWeight]:
            return [matrices.pack(self._matrix(name, rows, columns), self.format.table_format)]

        return self._packed.get((name, rows, columns), pack)[0]

    def router(self, name: str, experts: int, hidden: int) -> ops.PackedWeight:
        """Kept as floats: a small error here would choose another expert."""

        def pack() -> list[ops.PackedWeight]:
            return [ops.pack_weight(matrices.floats(self._matrix(name, experts, hidden)), "none")]

        return self._packed.get((name, experts, hidden), pack)[0]

    def mixture(
        self,
        layer: int,
        names: Sequence[str],
        width: int,
        norm: ops.RmsNorm,
        router: Router,
        activation: Activation | ops.ClampedSwiglu,
        *,
        interleaved: bool = False,
        bias: bool = False,
    ) -> Routed:
        """A mixture of experts that are each `width` wide. See `StoredExperts` for the rest."""
        count, hidden = router.weight.shape
        held, inner = self._held_experts(count), self.columns(width)
        if self._whole_blocks(inner) != inner:
            raise ArgumentError(
                f"an expert's {inner.whole} columns are in blocks of "
                f"{self.checkpoint.column_multiple} ({self.checkpoint.scheme}), which is too few "
                "blocks for this tensor_parallel_size; use fewer tensor ranks, or pipeline stages"
            )
        stored = StoredExperts(tuple(names), held, hidden, inner, interleaved)
        format = layer_format(self.format, names[0], self._layer_count)
        pack = partial(stored.pack, self.checkpoint, self._matrix, format, self._packed.warn)
        gate_up, down = self._packed.get(stored, pack)
        experts = ops.Experts(gate_up, down, routed=held.size, shared=0)
        biases = stored.biases(self.read) if bias else (None, None)
        return self._place(layer, Mixture(norm, router, experts, activation, self.buffers, *biases))

    def latent_maps(
        self, name: str, heads: Split, key_size: int, value_size: int, rank: int
    ) -> tuple[ops.PackedWeight, ops.PackedWeight]:
        """For `head_linear`, from MLA's `kv_b_proj`: queries to latents, and latents to values."""
        rows = heads.times(key_size + value_size)

        def read(name: str, *dimensions: Dimension) -> tuple[torch.Tensor, str | ops.WeightFormat]:
            matrix, format = self._matrix(name, *dimensions), self.format.table_format
            if not isinstance(matrix, torch.Tensor):  # Codes cannot be transposed.
                matrix, format = matrix.dequantize().bfloat16(), "none"
            return matrix.view(heads.size, -1, matrix.shape[1]), format

        def pack() -> list[ops.PackedWeight]:
            if f"{name}.keys.weight" in self.checkpoint:  # GGUF holds the two maps themselves.
                shapes = {"keys": (rank, key_size), "values": (value_size, rank)}
                return [pack_heads(*read(f"{name}.{x}.weight", heads, *shapes[x])) for x in shapes]
            matrix, format = read(f"{name}.weight", rows, rank)
            keys, values = matrix.tensor_split((key_size,), dim=1)
            return [pack_heads(each, format) for each in (keys.mT, values)]

        absorb, expand = self._packed.get((name, rows, key_size, rank), pack)
        return absorb, expand

    def _held_layers(self, count: int) -> range:
        return range(count)

    def _held_experts(self, count: int) -> Split:
        return as_split(count)

    def _place(self, layer: int, mixture: Mixture) -> Routed:
        """The whole block, given the part of it that is held here."""
        return mixture

    def _request(self, dimensions: Sequence[Dimension]) -> tuple[tuple[int, ...], list[range]]:
        """The shape and the runs to ask the checkpoint for."""
        splits = [as_split(each) for each in dimensions]
        self._on_read(math.prod(each.size for each in splits))
        return tuple(each.whole for each in splits), [each.own for each in splits]

    def _matrix(self, name: str, *dimensions: Dimension) -> Matrix:
        """Our part of a matrix, or of a stack of them as one matrix."""
        matrix = self.checkpoint.read_matrix(name, *self._request(dimensions)).to(self.device)
        if isinstance(matrix, torch.Tensor):
            return matrix.flatten(0, -2)
        return matrix if self.format.is_quantized else matrix.dequantize()

    def _whole_blocks(self, columns: Split) -> Split:
        """The fewest columns that cover `columns`, and that the checkpoint can give."""
        (own, whole), block = columns, self.checkpoint.column_multiple
        return Split(
            range(own.start // block * block, min(round_up(own.stop, block), whole)), whole
        )

    def _part(
        self,
        weight: ops.PackedWeight,
        bias: torch.Tensor | None,
        outputs: Mapping[str, Rows],
        inputs: Dimension,
    ) -> Projection:
        """The projection by one packed weight."""
        return self.projections.add(weight, bias, outputs, inputs)

    def _pack_rows(
        self, outputs: Mapping[str, Rows], inputs: Dimension, gated: bool
    ) -> list[ops.PackedWeight]:
        """The rows of `outputs`, in one weight if they agree in format."""
        runs = [(name, run) for name, rows in outputs.items() for run in runs_of(rows)]
        joined = matrices.join_neighbours(
            [self._matrix(f"{name}.weight", run, inputs) for name, run in runs]
        )
        is_whole = len(joined) == 1
        format = layer_format(self.format, runs[0][0], self._layer_count)
        return [matrices.pack(each, format, gated=gated and is_whole) for each in joined]

    def _tables(
        self,
        rows: Split,
        width: int,
        *,
        tied: bool,
        zero_row: bool = False,
    ) -> tuple[ops.PackedWeight, ops.PackedWeight]:
        """The embedding and the head. One that is not used here is empty."""
        names, used = self._table_names(tied=tied), self._uses_tables

        def read(index: int) -> Matrix:
            if not used[index]:
                return torch.empty(0, width, device=self.device)
            return self._matrix(names[index], rows, width)

        def pack(matrix: Matrix) -> ops.PackedWeight:
            padded = matrices.with_zero_row(matrix) if zero_row else matrix
            return matrices.pack(padded, self.format.table_format)

        def pack_distinct() -> list[ops.PackedWeight]:
            matrix = read(0)
            table = pack(matrix)
            may_share = tied and all(used)
            if may_share and (names[0] == names[1] or self._holds_copy(names[1], rows, matrix)):
                return [table]
            if may_share:
                self._packed.warn(
                    f"tie_word_embeddings is true, but {self.checkpoint.path} holds an {_HEAD} "
                    "that differs from the embedding; using that head"
                )
            del matrix
            return [table, pack(read(1))]

        tables = self._packed.get((names, rows, width, tied, used, zero_row), pack_distinct)
        return tables[0], tables[-1]

    def _holds_copy(self, name: str, rows: Split, matrix: Matrix) -> bool:
        """Whether those rows of the tensor `name` equal `matrix`. It is read a piece at a time."""
        width = matrix.shape[1]
        step = max(_COMPARED_ELEMENTS // width, 1)
        for first in range(0, rows.size, step):
            piece = slice(first, first + step)
            ours = matrices.floats(matrix[piece])
            theirs = self._matrix(name, Split(rows.own[piece], rows.whole), width)
            if not matrices.floats(theirs).to(ours).equal(ours):
                return False
        return True

    def _table_names(self, *, tied: bool) -> tuple[str, str]:
        """Of the embedding and the head. A tied pair is stored under either name, or both."""
        if _HEAD in self.checkpoint:
            return _HEAD if tied and _EMBEDDING not in self.checkpoint else _EMBEDDING, _HEAD
        if not tied:
            raise ModelError(
                f"{self.checkpoint.path} holds no {_HEAD}, but tie_word_embeddings is not true "
                "in config.json"
            )
        return _EMBEDDING, _EMBEDDING
