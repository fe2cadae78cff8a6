"""Olmo 3: norms after each block, and over all of a token's queries and all of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt

from braze.llm.layers.attention import Attention, Heads, normalize
from braze.llm.layers.batch import Batch
from braze.llm.layers.blocks import Mlp
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Rows, Split
from braze.llm.models.decoder import Decoder
from braze.llm.sources.config import LocalGlobalConfig, Positive
from braze.llm.sources.rope_config import gather_ropes_by_layer_type, section


class Olmo3Config(LocalGlobalConfig):
    rms_norm_eps: Positive = 1e-5
    sliding_window: PositiveInt | None = 4096

    @classmethod
    def with_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        theta = section(fields, "rope_parameters").get("rope_theta", fields.get("rope_theta", 5e5))
        full, sliding = gather_ropes_by_layer_type(fields, default_thetas=(theta, theta))
        return fields | {"rope": full, "local_rope": sliding}

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Olmo3Attention(Attention):
    """Its norms span the heads, so each tensor rank computes all queries and keys."""

    own_queries: Split
    own_keys: Split

    def split_heads(self, heads: torch.Tensor, batch: Batch) -> Heads:
        counts = self.own_queries.whole, self.own_keys.whole
        *parts, value = heads.split_with_sizes((*counts, self.key_heads), dim=1)
        normed = self._heads_buffer("normed heads", len(heads), sum(counts))
        query, key = outs = normed.split_with_sizes(counts, dim=1)
        normalize([x.flatten(1) for x in parts], self.head_norms, [x.flatten(1) for x in outs])
        assert self.rope is not None
        self.rope.rotate(normed, batch)
        queries, keys = self.own_queries.own, self.own_keys.own
        return query[:, queries.start : queries.stop], key[:, keys.start : keys.stop], value


class Olmo3(Decoder[Olmo3Config]):
    architectures = ("Olmo3ForCausalLM",)
    config_type = Olmo3Config
    renamed: ClassVar[Mapping[str, str]] = {"post_attention_layernorm": ""}

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        config, layer = self.config, f"model.layers.{index}"
        name, hidden, size = f"{layer}.self_attn", config.hidden_size, config.head_dim
        queries, keys = weights.heads(config.num_attention_heads, config.num_key_value_heads)
        widths = {f"{name}.q": config.query_width, f"{name}.k": config.key_width}
        qkv: dict[str, Rows] = {f"{each}_proj": width for each, width in widths.items()}
        qkv[f"{name}.v_proj"] = keys.times(size)
        bias = config.attention_bias
        output = weights.output(f"{name}.o_proj", hidden, queries.times(size), bias=bias)
        after = self.load_norm(weights, f"{layer}.post_attention_layernorm")
        return Olmo3Attention(
            norm=None,
            qkv=weights.projection(qkv, hidden, bias=bias),
            head_norms=[self.load_norm(weights, f"{x}_norm", width) for x, width in widths.items()],
            output=replace(output, norm=after),
            rope=self.ropes[config.rope_index(index)],
            query_heads=queries.size,
            key_heads=keys.size,
            head_dim=size,
            window=config.window(index),
            buffers=self.buffers,
            own_queries=queries,
            own_keys=keys,
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        mlp = self.load_gated_mlp(weights, index, "post_attention_layernorm")
        after = self.load_norm(weights, f"model.layers.{index}.post_feedforward_layernorm")
        return replace(mlp, down=replace(mlp.down, norm=after))
