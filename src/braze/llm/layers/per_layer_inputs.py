"""Per-layer embeddings: each token brings a small vector for every layer, which a gate lets in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from braze import ops
from braze.expr import Constant, Expr
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Output, Projection, Split
from braze.llm.sources.config import ModelConfig
from braze.ops import formulas

# The table is larger than the rest of the model, so it is read and packed in runs of columns.
_MOST_COLUMNS = 1024


@formulas.Formula
def _blend(projected: Expr, embedded: Expr, gain: Expr, eps: Expr, width: Expr, by: Expr) -> Expr:
    return (formulas.unit_rms(projected, eps, width) * gain + embedded * by) * Constant(0.5**0.5)


class _Block(NamedTuple):
    gate: Projection
    output: Output


class PerLayerInputs:
    """Each is `width` wide. Every tensor rank holds all of the weights."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, rows: int, width: int) -> None:
        hidden, eps, total = (
            config.hidden_size,
            config.rms_norm_eps,
            config.num_hidden_layers * width,
        )
        self._width, self._activation, self._buffers = width, config.hidden_act, weights.buffers
        runs = [range(total)[at : at + _MOST_COLUMNS] for at in range(0, total, _MOST_COLUMNS)]
        table = "model.embed_tokens_per_layer.weight"
        self._tables = [weights.table(table, rows, Split(run, total)) for run in runs]
        self._projection = weights.projection({"model.per_layer_model_projection": total}, hidden)
        # The projection is to be divided by sqrt(hidden), which its norm undoes but for the eps.
        self._norm = weights.norm("model.per_layer_projection_norm", width, eps * hidden)

        def load_block(layer: str) -> _Block:
            gate = weights.projection({f"{layer}.per_layer_input_gate": width}, hidden)
            output = weights.output(f"{layer}.per_layer_projection", hidden, width)
            norm = weights.norm(f"{layer}.post_per_layer_input_norm", hidden, eps)
            return _Block(gate, replace(output, norm=norm))

        self._blocks: Sequence[_Block] = [
            load_block(f"model.layers.{index}") for index in range(config.num_hidden_layers)
        ]

    @property
    def weight_bytes(self) -> int:
        blocks = sum(gate.nbytes + output.projection.nbytes for gate, output in self._blocks)
        return self._projection.nbytes + blocks

    def compute(self, token_ids: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        """For each token, the inputs of all layers side by side."""
        rows, width, total = len(token_ids), self._width, self._projection.out_features
        embedded, inputs = (
            self._buffers.get(name, total)[:rows] for name in ("layer embeddings", "layer inputs")
        )
        for table, out in zip(self._tables, torch.split(embedded, _MOST_COLUMNS, 1), strict=True):
            ops.embedding(token_ids, table, out=out)
        projected = self._projection(embeddings, inputs).view(rows, -1, width)
        _blend(
            projected, embedded.view_as(projected), *self._norm, width, width**0.5, out=projected
        )
        return inputs

    def add(self, layer: int, inputs: torch.Tensor, hidden: torch.Tensor) -> None:
        """Add that layer's part of `inputs` to the residual stream."""
        (gate, output), width = self._blocks[layer], self._width
        gated = self._buffers.get("layer gate", width)[: len(hidden)]
        gate(hidden, gated, activation=self._activation)
        output(formulas.multiply(gated, inputs.narrow(1, layer * width, width), out=gated), hidden)
