"""BERT, RoBERTa and XLM-RoBERTa, on texts that are packed end to end."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator

from braze import ops
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Projection
from braze.llm.pooling.head import Dense, Module
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.sources.config import Activation, ModelConfig, Positive
from braze.ops.scaling import scaled_sum

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")
STEP_TOKENS = 1024
"""Texts are packed up to this many tokens. A longer text runs alone."""
STEP_TEXTS = 96

_PREFIXES = ("bert.", "roberta.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_TABLE = "model.embed_tokens.weight"  # The loader's name for it.


class EncoderConfig(ModelConfig):
    model_type: Literal["bert", "roberta", "xlm-roberta"]
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: PositiveInt = 2
    pad_token_id: NonNegativeInt = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _check_sizes(self) -> "EncoderConfig":
        if self.query_width != self.hidden_size:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.longest < 1:
            raise ValueError("max_position_embeddings must be above pad_token_id + 1")
        return self

    @property
    def longest(self) -> int:
        """RoBERTa numbers its positions from the one after the padding's."""
        skipped = 0 if self.model_type == "bert" else self.pad_token_id + 1
        return self.max_position_embeddings - skipped


def encoder_name(stored: str) -> str | None:
    """The name by which `Encoder` reads a tensor. None for one that is a head's, or computed."""
    prefix = next((each for each in _PREFIXES if stored.startswith(each)), "")
    stem, _, last = stored.removeprefix(prefix).rpartition(".")
    if not stem.startswith(("embeddings.", "encoder.")):
        return None
    is_table = stem == "embeddings.word_embeddings"
    return _TABLE if is_table else f"{stem}.{_OLD_NAMES.get(last, last)}"


def read_classifier(checkpoint: Checkpoint, config: EncoderConfig) -> list[Module]:
    """What turns the first token's state into a score."""
    width, is_bert = config.hidden_size, config.model_type == "bert"
    first = "bert.pooler.dense" if is_bert else "classifier.dense"
    last = "classifier" if is_bert else "classifier.out_proj"
    return [
        Dense.read(checkpoint, first, (width, width), "Tanh"),
        Dense.read(checkpoint, last, (1, width)),
    ]


class _Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float


class _Layer(NamedTuple):
    query_key: Projection
    value: Projection
    output: Projection
    attention_norm: _Norm
    up: Projection
    down: Projection
    mlp_norm: _Norm


class Packed:
    """Texts that go through the layers together, in tensors that never move.

    Their shapes depend only on `rows`, so one graph serves every batch that rounds to it. The few
    rows left over make a text of their own, and the places for more texts are empty.
    """

    def __init__(self, config: EncoderConfig, rows: int, device: torch.device) -> None:
        self._config = config
        self._host = torch.zeros(6, rows + 1, dtype=torch.int32, device="cpu")
        self._host[5] = torch.arange(rows + 1, device="cpu")
        self._block = self._host.to(device)
        self._hidden = torch.empty(rows, config.hidden_size, dtype=torch.float32, device=device)

    def write(
        self, texts: Sequence[list[int]], second_starts: Sequence[int | None], rows: int
    ) -> None:
        """Tokens from a text's second start on have type 1."""
        self.offsets = [0, *accumulate(map(len, texts))]
        config, places = self._config, min(rows, STEP_TEXTS + 1)
        token_ids, positions, types, firsts, starts, _ = host = self._host.numpy()
        host[:4], starts[:] = 0, rows
        token_ids[: self.offsets[-1]] = np.fromiter(chain.from_iterable(texts), np.int32)
        firsts[: len(texts)], starts[: len(texts) + 1] = self.offsets[:-1], self.offsets
        for (start, end), second in zip(pairwise(self.offsets), second_starts, strict=True):
            if config.model_type == "bert":
                positions[start:end] = np.arange(end - start)
            else:
                counts = token_ids[start:end] != config.pad_token_id
                positions[start:end] = counts.cumsum() * counts + config.pad_token_id
            if second is not None:
                types[start + second : end] = 1
        if self._block is not self._host:
            self._block.copy_(self._host)
        self.token_ids, self.positions, self.types = self._block[:3, :rows]
        self.starts, self.one_each = self._block[4:, : places + 1]
        self.firsts, self.hidden = self._block[3, :places], self._hidden[:rows]


class Encoder:
    """With `first_only`, the last layer computes nothing but each text's first token."""

    def __init__(
        self, config: EncoderConfig, weights: WeightLoader, max_model_len: int, *, first_only: bool
    ) -> None:
        self.config, self.first_only = config, first_only
        width, inner = config.hidden_size, config.intermediate_size

        def norm(name: str) -> _Norm:
            gain, bias = (weights.read(f"{name}.LayerNorm.{x}", width) for x in ("weight", "bias"))
            return _Norm(gain.float(), bias.float(), config.layer_norm_eps)

        def linear(outputs: int, inputs: int, *names: str) -> Projection:
            return weights.projection(dict.fromkeys(names, outputs), inputs, bias=True)

        def table(name: str, rows: int) -> torch.Tensor:
            return weights.read(f"embeddings.{name}.weight", rows, width).float()

        def layer(name: str) -> _Layer:
            query, key, value = (f"{name}.attention.self.{x}" for x in ("query", "key", "value"))
            return _Layer(
                query_key=linear(width, width, query, key),
                # Kept as floats, like a router: a twelfth of the weights gave a third of the error.
                value=Projection(
                    weights.router(f"{value}.weight", width, width),
                    weights.read(f"{value}.bias", width).float(),
                ),
                output=linear(width, width, f"{name}.attention.output.dense"),
                attention_norm=norm(f"{name}.attention.output"),
                up=linear(inner, width, f"{name}.intermediate.dense"),
                down=linear(width, inner, f"{name}.output.dense"),
                mlp_norm=norm(f"{name}.output"),
            )

        self._words, _ = weights.tables(config.vocab_size, width, tied=True)
        self._positions = table("position_embeddings", config.max_position_embeddings)
        self._types = table("token_type_embeddings", config.type_vocab_size)
        self._norm = norm("embeddings")
        self.layers = [layer(f"encoder.layer.{n}") for n in range(config.num_hidden_layers)]
        rows = max(max_model_len, STEP_TOKENS)
        self._qkv, self._attended, self._inner = (
            weights.buffers.get(name, size, rows=rows)
            for name, size in (("qkv", 3 * width), ("attended", width), ("inner", inner))
        )
        self._first = weights.buffers.get("first", width, rows=STEP_TEXTS + 1)
        self._first_queries = weights.buffers.get("first queries", width, rows=STEP_TEXTS + 1)

    @property
    def weight_bytes(self) -> int:
        parts = chain.from_iterable(self.layers)
        return sum(each.nbytes for each in parts if isinstance(each, Projection))

    def embed(self, batch: Packed) -> None:
        hidden, added = batch.hidden, self._attended[: len(batch.hidden)]
        self._words(batch.token_ids, hidden)
        ops.embedding(batch.types, self._types, out=added)
        scaled_sum(added, 1.0, hidden, out=hidden)
        ops.embedding(batch.positions, self._positions, out=added)
        ops.layer_norm(hidden, *self._norm, residual=added, out=hidden, residual_out=added)

    def run_layer(self, index: int, batch: Packed) -> None:
        layer, hidden, config = self.layers[index], batch.hidden, self.config
        qkv, first_value = self._qkv[: len(hidden)], layer.query_key.out_features
        layer.query_key(hidden, qkv[:, :first_value])
        layer.value(hidden, qkv[:, first_value:])
        heads = config.num_attention_heads, config.head_dim
        query, key, value = qkv.view(len(qkv), 3, *heads).unbind(1)
        query_starts = batch.starts
        if self.first_only and layer is self.layers[-1]:
            firsts, query_starts = batch.firsts, batch.one_each
            hidden = ops.embedding(firsts, hidden, out=self.result(batch))
            kept = self._first_queries[: len(hidden)]
            query = ops.embedding(firsts, query.flatten(1), out=kept).view(-1, *heads)
        attended, inner = self._attended[: len(hidden)], self._inner[: len(hidden)]
        ops.varlen_attention(
            query, key, value, query_starts, batch.starts, out=attended.view(query.shape)
        )
        layer.output.multiply(attended, layer.output.bias, hidden, residual=hidden)
        ops.layer_norm(hidden, *layer.attention_norm, out=hidden)
        layer.up(hidden, inner, activation=config.hidden_act)
        layer.down.multiply(inner, layer.down.bias, hidden, residual=hidden)
        ops.layer_norm(hidden, *layer.mlp_norm, out=hidden)

    def result(self, batch: Packed) -> torch.Tensor:
        """Where the last layer leaves the states of all tokens, or of the first ones."""
        return self._first[: len(batch.firsts)] if self.first_only else batch.hidden
