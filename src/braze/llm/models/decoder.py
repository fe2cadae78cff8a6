"""The decoder that every family is a variation of."""

from collections.abc import Mapping, Sequence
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
from braze.llm.layers.projection import Rows, Split, fused
from braze.llm.layers.rope import Rope, RopeTables
from braze.llm.sources.config import ModelConfig
from braze.ops.scaling import scaled_sum

Config = TypeVar("Config", bound=ModelConfig)


class Layer(NamedTuple):
    mixer: Mixer
    mlp: Mlp


class MtpNames(NamedTuple):
    """What a checkpoint calls the parts of its head for multi-token prediction."""

    layer: str  # the start of its layer's names
    token_norm: str
    state_norm: str
    projection: str  # of those two, in that order
    norm: str


class Decoder(Generic[Config]):
    """As it stands, this is Llama. A family overrides the `load_` methods where it differs."""

    architectures: ClassVar[tuple[str, ...]]  # as config.json names them
    config_type: ClassVar[type[ModelConfig]] = ModelConfig
    unused_weights: ClassVar[tuple[str, ...]] = ()  # prefixes of their names
    # The family's names for "model.norm", and for Llama's modules within a layer. Modules that get
    # the same name are its consecutive parts, and a block's input norm that gets "" is absent.
    renamed: ClassVar[Mapping[str, str]] = {}

    def __init__(self, config: Config, weights: WeightLoader, max_model_len: int) -> None:
        self.config, self.buffers = config, weights.buffers
        self.projections = weights.projections
        self.hidden = self.buffers.get("hidden", config.hidden_size)  # the residual stream
        self.ropes = self.load_ropes(weights.device, max_model_len)
        # The largest tensors go first, while there is most room to unpack them in.
        shape = config.vocab_size, config.hidden_size
        self.embedding, self.head = weights.tables(*shape, tied=config.tie_word_embeddings)
        self.norm = self.load_norm(weights, self.renamed.get("model.norm", "model.norm"))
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
    def ignored_weights(cls, config: Config) -> tuple[str, ...]:
        """`unused_weights`, and any that depend on the config. None counts against memory."""
        return cls.unused_weights

    @classmethod
    def mtp_names(cls, config: Config) -> MtpNames | None:
        return None

    @classmethod
    def load_vision(cls, config: Config, weights: WeightLoader) -> Vision | None:
        """What turns images into embeddings. It runs where requests are made, not in a step."""
        return None

    def load_ropes(self, device: torch.device, length: int) -> list[Rope]:
        config = self.config
        if not any(map(config.has_rope, range(config.num_hidden_layers))):
            return []
        return [RopeTables(*each, length, device, config.rope_interleaved) for each in config.ropes]

    def module_name(self, index: int, module: str) -> str:
        """The checkpoint's name for what Llama calls `module` in layer `index`."""
        return f"model.layers.{index}.{self.renamed.get(module, module)}"

    def named_rows(self, index: int, modules: Mapping[str, Split]) -> dict[str, Rows]:
        """For `WeightLoader.projection`: the rows of `modules`, under the checkpoint's names."""
        parts: dict[str, list[Split]] = {}
        for module, rows in modules.items():
            parts.setdefault(self.module_name(index, module), []).append(rows)
        return {name: fused(*each) for name, each in parts.items()}

    def load_norm(self, weights: WeightLoader, name: str, width: int = 0) -> ops.RmsNorm:
        return weights.norm(name, width or self.config.hidden_size, self.config.rms_norm_eps)

    def load_input_norm(self, weights: WeightLoader, index: int, module: str) -> ops.RmsNorm | None:
        is_absent = self.renamed.get(module) == ""
        return None if is_absent else self.load_norm(weights, self.module_name(index, module))

    def load_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        return self.load_attention(weights, index)

    def load_mtp_mixer(self, weights: WeightLoader, index: int) -> Mixer:
        return self.load_mixer(weights, index)

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        return self.load_gated_mlp(weights, index, "post_attention_layernorm")

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        config = self.config
        hidden, size = config.hidden_size, config.head_dim
        query_heads, key_heads = weights.heads(
            config.num_attention_heads, config.num_key_value_heads
        )
        queries, keys = query_heads.times(size), key_heads.times(size)
        qkv = {
            "self_attn.q_proj": queries.times(1 + config.has_output_gate),
            "self_attn.k_proj": keys,
            "self_attn.v_proj": keys,
        }
        output, *head_norms = (
            self.module_name(index, f"self_attn.{each}") for each in ("o_proj", "q_norm", "k_norm")
        )
        return Attention(
            norm=self.load_input_norm(weights, index, "input_layernorm"),
            qkv=weights.projection(self.named_rows(index, qkv), hidden, bias=config.qkv_bias),
            head_norms=[
                self.load_norm(weights, each, size) for each in head_norms if config.has_head_norms
            ],
            output=weights.output(output, hidden, queries, bias=config.output_bias),
            rope=self.ropes[config.rope_index(index)] if config.has_rope(index) else None,
            query_heads=query_heads.size,
            key_heads=key_heads.size,
            head_dim=size,
            window=config.window(index),
            buffers=self.buffers,
            has_gate=config.has_output_gate,
        )

    def load_gated_mlp(
        self, weights: WeightLoader, index: int, norm: str, width: int = 0, module: str = "mlp"
    ) -> GatedMlp:
        config = self.config
        hidden, bias = config.hidden_size, config.mlp_bias
        inner = weights.columns(width or config.intermediate_size)
        gate_up = self.named_rows(
            index, {f"{module}.{each}_proj": inner for each in ("gate", "up")}
        )
        down = self.module_name(index, f"{module}.down_proj")
        return GatedMlp(
            norm=self.load_input_norm(weights, index, norm),
            gate_up=weights.projection(gate_up, hidden, bias=bias, gated=True),
            down=weights.output(down, hidden, inner, bias=bias),
            activation=config.hidden_act,
            inner=self.buffers.get("inner", inner.size),
        )
