"""The decoder that every family is a variation of."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import torch

from braze import ops
from braze.llm.batch import Batch
from braze.llm.images import Vision
from braze.llm.kv_cache import LayerCache
from braze.llm.models.layers import Activations, Attention, Block, GatedMlp, Output
from braze.llm.rope import Rope, RopeTables
from braze.llm.scheduler import Chunk
from braze.llm.sources.config import ModelConfig
from braze.llm.weights import Linear, WeightLoader
from braze.ops.scaling import scaled_sum

Config = TypeVar("Config", bound=ModelConfig)


class Decoder(Generic[Config]):
    """As it stands, this is Llama. A family overrides the `load_` methods where it differs."""

    architectures: ClassVar[tuple[str, ...]]  # as config.json names them
    config_type: ClassVar[type[ModelConfig]] = ModelConfig
    unused_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of their names

    # Where ranks split the embedding table, this adds up their lookups.
    join_embeddings: Callable[[torch.Tensor], None] | None = None

    def __init__(self, config: Config, weights: WeightLoader, max_model_len: int) -> None:
        self.config = config
        self.activations = Activations.allocate(config, weights.device)
        self.ropes = self.load_ropes(weights.device, max_model_len)
        # The largest tensors go first, while there is most room to unpack them in.
        shape = config.vocab_size, config.hidden_size
        self.embedding, self.head = weights.tables(*shape, tied=config.tie_word_embeddings)
        self.norm = self.load_norm(weights, "model.norm")
        self.layers = [
            (self.load_attention(weights, index), self.load_mlp(weights, index))
            for index in weights.layers(config.num_hidden_layers)
        ]
        # The packed bytes that one decode step reads.
        self.weight_bytes = self.head.nbytes + sum(
            attention.weight_bytes + mlp.weight_bytes for attention, mlp in self.layers
        )

    def prepare(self, chunks: list[Chunk]) -> None:
        """Runs before each step, outside its graph."""
        for rope in self.ropes:
            rope.prepare(chunks)

    def forward(self, batch: Batch, cache: list[LayerCache], logits: torch.Tensor) -> None:
        """Extend the cache, and write the logits of `batch.output_rows`.

        This is recorded and replayed, so it may use only operators and views.
        """
        x = self.activations.first(len(batch.token_ids))
        self.embed(batch, x.hidden)
        ops.linear(self.run_layers(x, batch, cache), self.head, norm=self.norm, out=logits)

    def run_layers(self, x: Activations, batch: Batch, cache: list[LayerCache]) -> torch.Tensor:
        """The residual stream of `batch.output_rows`, after the last layer."""
        for (attention, mlp), layer_cache in zip(self.layers, cache, strict=True):
            attention.attend(x, batch, layer_cache)
            if layer_cache is cache[-1] and batch.output_rows is not None:
                x = x.keep(batch.output_rows)  # From here on, no token depends on another.
            attention.output(x.attended, x)
            mlp(x)
        return x.hidden

    def embed(self, batch: Batch, hidden: torch.Tensor) -> None:
        ops.embedding(batch.token_ids, self.embedding, out=hidden)
        if self.join_embeddings is not None:
            self.join_embeddings(hidden)
        if self.config.embedding_scale != 1:
            scaled_sum(hidden, self.config.embedding_scale, out=hidden)

    @classmethod
    def load_vision(cls, config: Config, weights: WeightLoader) -> Vision | None:
        """What turns images into embeddings. It runs where requests are made, not in a step."""
        return None

    def load_ropes(self, device: torch.device, length: int) -> list[Rope]:
        """Layers use the first, unless the family says otherwise."""
        return [RopeTables(self.config.rope, self.config.head_dim, length, device)]

    def load_norm(self, weights: WeightLoader, name: str, width: int = 0) -> ops.RmsNorm:
        return weights.norm(name, width or self.config.hidden_size, self.config.rms_norm_eps)

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        config, name = self.config, f"model.layers.{index}.self_attn"
        qkv = {
            f"{name}.q_proj": config.query_width,
            f"{name}.k_proj": config.key_width,
            f"{name}.v_proj": config.key_width,
        }
        output = {f"{name}.o_proj": config.hidden_size}
        head_norms = ("q_norm", "k_norm") if config.has_head_norms else ()
        return Attention(
            norm=self.load_norm(weights, f"model.layers.{index}.input_layernorm"),
            qkv=weights.linear(qkv, config.hidden_size, bias=config.qkv_bias),
            head_norms=[
                self.load_norm(weights, f"{name}.{n}", config.head_dim) for n in head_norms
            ],
            output=Output(weights.linear(output, config.query_width, bias=config.output_bias)),
            rope=self.ropes[0],
            heads=config.num_attention_heads,
            head_dim=config.head_dim,
            window=config.window(index),
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Block:
        gate_up, down = self.load_mlp_weights(weights, index)
        norm = self.load_norm(weights, f"model.layers.{index}.post_attention_layernorm")
        return GatedMlp(norm, gate_up, Output(down), self.config.hidden_act)

    def load_mlp_weights(self, weights: WeightLoader, index: int) -> tuple[Linear, Linear]:
        config, name = self.config, f"model.layers.{index}.mlp"
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        gate_up = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        return (
            weights.linear(gate_up, hidden, bias=bias, gated=True),
            weights.linear({f"{name}.down_proj": hidden}, inner, bias=bias),
        )
