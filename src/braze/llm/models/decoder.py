"""The decoder that every family is a variation of."""

from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch

from braze import ops
from braze.llm.cache.spec import CacheSpec
from braze.llm.cache.storage import LayerCache
from braze.llm.images import Vision
from braze.llm.layers.attention import Attention
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.blocks import GatedMlp, Mixer, Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.rope import Rope, RopeTables
from braze.llm.sources.config import ModelConfig
from braze.ops.scaling import scaled_sum

Config = TypeVar("Config", bound=ModelConfig)


class Layer(NamedTuple):
    mixer: Mixer
    mlp: Mlp


class Decoder(Generic[Config]):
    """As it stands, this is Llama. A family overrides the `load_` methods where it differs."""

    architectures: ClassVar[tuple[str, ...]]  # as config.json names them
    config_type: ClassVar[type[ModelConfig]] = ModelConfig
    unused_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of their names

    def __init__(self, config: Config, weights: WeightLoader, max_model_len: int) -> None:
        self.config, self.buffers = config, weights.buffers
        self.projections = weights.projections
        self.hidden = self.buffers.get("hidden", config.hidden_size)  # the residual stream
        self.ropes = self.load_ropes(weights.device, max_model_len)
        # The largest tensors go first, while there is most room to unpack them in.
        shape = config.vocab_size, config.hidden_size
        self.embedding, self.head = weights.tables(*shape, tied=config.tie_word_embeddings)
        self.norm = self.load_norm(weights, "model.norm")
        self.layers = [
            Layer(self.load_mixer(weights, index), self.load_mlp(weights, index))
            for index in weights.layers(config.num_hidden_layers)
        ]

    @property
    def weight_bytes(self) -> int:
        """The packed bytes that one decode step reads."""
        return self.head.nbytes + sum(each.weight_bytes for layer in self.layers for each in layer)

    @property
    def cache_specs(self) -> list[CacheSpec | None]:
        return [layer.mixer.cache_spec for layer in self.layers]

    def prepare(self, spans: Sequence[Span]) -> None:
        """Runs before each step, outside its graph."""
        self.embedding.prepare(spans)
        for rope in self.ropes:
            rope.prepare(spans)

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None:
        """Extend the caches, and write the logits of `batch.output_rows`."""
        hidden = self.hidden[: len(batch.token_ids)]
        self.embed(batch, hidden)
        self.head(self.run_layers(hidden, batch, caches), logits, norm=self.norm)

    def embed(self, batch: Batch, hidden: torch.Tensor) -> None:
        self.embedding(batch.token_ids, hidden)
        if self.config.embedding_scale != 1:
            scaled_sum(hidden, self.config.embedding_scale, out=hidden)

    def run_layers(
        self, hidden: torch.Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> torch.Tensor:
        """The residual stream of `batch.output_rows`, after the last layer."""
        for layer, cache in zip(self.layers, caches, strict=True):
            mixed = layer.mixer.mix(hidden, batch, cache)
            if layer is self.layers[-1] and batch.output_rows is not None:
                # From here on, no token depends on another.
                hidden = self._keep("kept hidden", hidden, batch.output_rows)
                mixed = self._keep("kept mixed", mixed, batch.output_rows)
            layer.mixer.output(mixed, hidden)
            layer.mlp(hidden)
        return hidden

    def _keep(self, buffer: str, x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return ops.embedding(rows, x, out=self.buffers.get(buffer, x.shape[1])[: len(rows)])

    @classmethod
    def load_vision(cls, config: Config, weights: WeightLoader) -> Vision | None:
        """What turns images into embeddings. It runs where requests are made, not in a step."""
        return None

    def load_ropes(self, device: torch.device, length: int) -> list[Rope]:
        """Layers use the first, unless the family says otherwise."""
        return [RopeTables(self.config.rope, self.config.head_dim, length, device)]

    def load_norm(self, weights: WeightLoader, name: str, width: int = 0) -> ops.RmsNorm:
        return weights.norm(name, width or self.config.hidden_size, self.config.rms_norm_eps)

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        return self.load_attention(weights, index)

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        return self.load_gated_mlp(weights, index, "post_attention_layernorm")

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        config, name = self.config, f"model.layers.{index}.self_attn"
        hidden, size = config.hidden_size, config.head_dim
        query_heads, key_heads = weights.heads(
            config.num_attention_heads, config.num_key_value_heads
        )
        queries, keys = query_heads.times(size), key_heads.times(size)
        qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        head_norms = ("q_norm", "k_norm") if config.has_head_norms else ()
        return Attention(
            norm=self.load_norm(weights, f"model.layers.{index}.input_layernorm"),
            qkv=weights.projection(qkv, hidden, bias=config.qkv_bias),
            head_norms=[self.load_norm(weights, f"{name}.{each}", size) for each in head_norms],
            output=weights.output(f"{name}.o_proj", hidden, queries, bias=config.output_bias),
            rope=self.ropes[0],
            query_heads=query_heads.size,
            key_heads=key_heads.size,
            head_dim=size,
            window=config.window(index),
            buffers=self.buffers,
        )

    def load_gated_mlp(self, weights: WeightLoader, index: int, norm: str) -> GatedMlp:
        config, name = self.config, f"model.layers.{index}.mlp"
        hidden, bias = config.hidden_size, config.mlp_bias
        inner = weights.columns(config.intermediate_size)
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return GatedMlp(
            norm=self.load_norm(weights, f"model.layers.{index}.{norm}"),
            gate_up=weights.projection(gate_up, hidden, bias=bias, gated=True),
            down=weights.output(f"{name}.down_proj", hidden, inner, bias=bias),
            activation=config.hidden_act,
            inner=self.buffers.get("inner", inner.size),
        )
