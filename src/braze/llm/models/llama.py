"""Llama, and the models that share its architecture."""

from typing import ClassVar

import torch

from braze import ops
from braze.llm.batch import Batch
from braze.llm.config import ModelConfig
from braze.llm.kv_cache import LayerCache
from braze.llm.models.layers import Activations, Attention, GatedMlp
from braze.llm.rope import RopeTables
from braze.llm.weights import WeightLoader


class Llama:
    architecture: ClassVar[str] = "LlamaForCausalLM"
    config_type: ClassVar[type[ModelConfig]] = ModelConfig

    def __init__(self, config: ModelConfig, weights: WeightLoader, max_model_len: int) -> None:
        self.config = config
        self.rope = RopeTables(config.rope, config.head_dim, max_model_len, weights.device)
        self.activations = Activations.allocate(config, weights.device)
        # The largest tensors go first, while there is most room to unpack them in.
        self.embedding, self.head = _load_tables(config, weights)
        self.norm = weights.norm("model.norm", config.hidden_size, config.rms_norm_eps)
        self.layers = [
            (_load_attention(config, weights, name, self.rope), _load_mlp(config, weights, name))
            for name in (f"model.layers.{index}" for index in range(config.num_hidden_layers))
        ]
        self.weight_bytes = self.head.nbytes + sum(
            attention.weight_bytes + mlp.weight_bytes for attention, mlp in self.layers
        )

    def cover(self, length: int) -> None:
        self.rope.cover(length)

    def forward(self, batch: Batch, cache: list[LayerCache], logits: torch.Tensor) -> None:
        x = self.activations.first(len(batch.token_ids))
        ops.embedding(batch.token_ids, self.embedding, out=x.hidden)
        for (attention, mlp), layer_cache in zip(self.layers, cache, strict=True):
            attention.attend(x, batch, layer_cache)
            if layer_cache is cache[-1] and batch.output_rows is not None:
                x = x.keep(batch.output_rows)  # From here on, no token depends on another.
            attention.project(x)
            mlp(x)
        ops.linear(x.hidden, self.head, norm=self.norm, out=logits)


def _load_tables(
    config: ModelConfig, weights: WeightLoader
) -> tuple[ops.PackedWeight, ops.PackedWeight]:
    shape = config.vocab_size, config.hidden_size
    if not config.tie_word_embeddings:
        return weights.table("model.embed_tokens", *shape), weights.table("lm_head", *shape)
    # A tied pair is stored under either name, or both.
    only_head = "model.embed_tokens.weight" not in weights.checkpoint
    table = weights.table("lm_head" if only_head else "model.embed_tokens", *shape)
    return table, table


def _load_attention(
    config: ModelConfig, weights: WeightLoader, layer: str, rope: RopeTables
) -> Attention:
    hidden, bias, name = config.hidden_size, config.attention_bias, f"{layer}.self_attn"
    qkv = {
        f"{name}.q_proj": config.query_width,
        f"{name}.k_proj": config.key_width,
        f"{name}.v_proj": config.key_width,
    }
    return Attention(
        norm=weights.norm(f"{layer}.input_layernorm", hidden, config.rms_norm_eps),
        qkv=weights.linear(qkv, hidden, bias=bias),
        output=weights.linear({f"{name}.o_proj": hidden}, config.query_width, bias=bias),
        rope=rope,
        heads=config.num_attention_heads,
        head_dim=config.head_dim,
    )


def _load_mlp(config: ModelConfig, weights: WeightLoader, layer: str) -> GatedMlp:
    hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
    gate_up = {f"{layer}.mlp.gate_proj": inner, f"{layer}.mlp.up_proj": inner}
    return GatedMlp(
        norm=weights.norm(f"{layer}.post_attention_layernorm", hidden, config.rms_norm_eps),
        gate_up=weights.linear(gate_up, hidden, bias=bias, gated=True),
        down=weights.linear({f"{layer}.mlp.down_proj": hidden}, inner, bias=bias),
        activation=config.hidden_act,
    )
