"""Gemma 4's language model, with per-layer inputs, shared caches, or experts beside each MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from braze import ops
from braze.errors import ArgumentError
from braze.expr import Expr
from braze.llm.cache.storage import LayerCache
from braze.llm.layers.attention import Attention
from braze.llm.layers.batch import Batch
from braze.llm.layers.blocks import GatedMlp, Mlp
from braze.llm.layers.composite import SoftCapped
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.mixture import Routed, Router
from braze.llm.layers.per_layer_inputs import PerLayerInputs
from braze.llm.models.decoder import Decoder
from braze.llm.models.gemma4_config import Gemma4Config
from braze.ops.formulas import Formula, unit_rms
from braze.ops.scaling import scaled_sum


@Formula
def _add_both(
    hidden: Expr, x: Expr, y: Expr, x_gain: Expr, y_gain: Expr, gain: Expr, eps: Expr, width: Expr
) -> Expr:
    both = unit_rms(x, eps, width) * x_gain + unit_rms(y, eps, width) * y_gain
    return hidden + unit_rms(both, eps, width) * gain


@dataclass(frozen=True, slots=True)
class MlpAndExperts:
    dense: GatedMlp
    experts: Routed
    norms: Sequence[ops.RmsNorm]  # of the dense result, of the experts', and of their sum
    results: Sequence[torch.Tensor]  # a buffer for each of the two

    @property
    def weight_bytes(self) -> int:
        return self.dense.weight_bytes + self.experts.weight_bytes

    def __call__(self, hidden: torch.Tensor) -> None:
        x, y = (each[: len(hidden)] for each in self.results)
        self.dense.down.projection(self.dense.activations(hidden), x)
        self.experts.compute(hidden, y)
        gains = (norm.weight for norm in self.norms)
        _add_both(hidden, x, y, *gains, self.norms[0].eps, hidden.shape[1], out=hidden)


class Gemma4(Decoder[Gemma4Config]):
    architectures = tuple(
        f"Gemma4{kind}For{task}"
        for kind in ("", "Unified")
        for task in ("CausalLM", "ConditionalGeneration")
    )
    config_type = Gemma4Config
    unused_weights = (
        *("vision_tower.", "model.embed_vision.", "model.vision_embedder."),
        *("model.audio_tower.", "model.embed_audio."),
    )

    def __init__(self, config: Gemma4Config, weights: WeightLoader, max_model_len: int) -> None:
        self._indices = weights.layers(config.num_hidden_layers)
        width = config.hidden_size_per_layer_input
        if len(self._indices) < config.num_hidden_layers and (width or config.num_kv_shared_layers):
            raise ArgumentError(
                "this model's layers share keys or per-layer embeddings, so they cannot be cut "
                "into pipeline stages; use tensor_parallel_size"
            )
        super().__init__(config, weights, max_model_len)
        rows = config.vocab_size_per_layer_input
        self._per_layer = PerLayerInputs(config, weights, rows, width) if width else None
        self._scalars = [
            float(weights.read(f"model.layers.{index}.layer_scalar", 1)) for index in self._indices
        ]
        if cap := config.final_logit_softcapping:
            self.head = SoftCapped(self.head.weight, uncapped=self.head, cap=cap)

    @classmethod
    def ignored_weights(cls, config: Gemma4Config) -> tuple[str, ...]:
        """Checkpoints hold key and value weights even for the layers that share another's."""
        shared = range(config.num_hidden_layers)[len(config.cached_layers) :]
        names = (f"model.layers.{index}.self_attn.{each}_" for index in shared for each in "kv")
        return *cls.unused_weights, *names

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes + (self._per_layer.weight_bytes if self._per_layer else 0)

    def run_layers(
        self, hidden: torch.Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> torch.Tensor:
        config, per_layer = self.config, self._per_layer
        inputs = per_layer.compute(batch.token_ids, hidden) if per_layer else hidden
        for index, layer, scalar in zip(self._indices, self.layers, self._scalars, strict=True):
            cache = caches[config.kv_source(index) - self._indices.start]
            mixed = layer.mixer.mix(hidden, batch, cache)
            if index == config.last_cached_layer and (rows := batch.output_rows) is not None:
                # The other tokens are done: later layers attend to them only through the cache.
                hidden = self._keep("kept hidden", hidden, rows)
                if not len(rows):
                    for later in self.layers[index - self._indices.start :]:
                        later.mlp(hidden)  # Other replicas may need its experts.
                    break
                mixed, batch = self._keep("kept mixed", mixed, rows), batch.only_outputs()
                inputs = self._keep("layer embeddings", inputs, rows) if per_layer else hidden
            layer.mixer.output(mixed, hidden)
            layer.mlp(hidden)
            if per_layer:
                per_layer.add(index, inputs, hidden)
            scaled_sum(hidden, scalar, out=hidden)
        return hidden

    def load_attention(self, weights: WeightLoader, index: int) -> Attention:
        config, layer = self.config, f"model.layers.{index}"
        name, hidden, bias = f"{layer}.self_attn", config.hidden_size, config.attention_bias
        (key_heads, size), projected = config.heads(index), config.projected(index)
        queries, keys = weights.heads(config.num_attention_heads, key_heads)
        qkv = {f"{name}.{x}_proj": (queries if x == "q" else keys).times(size) for x in projected}
        head_norms = [self.load_norm(weights, f"{name}.{x}_norm", size) for x in projected[:2]]
        if "k" in projected:  # The values' norm has no weights.
            head_norms.append(head_norms[1]._replace(weight=torch.ones_like(head_norms[1].weight)))
        output = weights.output(f"{name}.o_proj", hidden, queries.times(size), bias=bias)
        after = self.load_norm(weights, f"{layer}.post_attention_layernorm")
        return Attention(
            norm=self.load_norm(weights, f"{layer}.input_layernorm"),
            qkv=weights.projection(qkv, hidden, bias=bias),
            head_norms=head_norms,
            output=replace(output, norm=after),
            rope=self.ropes[config.rope_index(index)],
            query_heads=queries.size,
            key_heads=keys.size if "k" in projected else 0,
            head_dim=size,
            window=config.window(index),
            buffers=self.buffers,
            scale=1.0,
        )

    def load_mlp(self, weights: WeightLoader, index: int) -> Mlp:
        config, layer = self.config, f"model.layers.{index}"
        width, after = config.mlp_width(index), f"{layer}.post_feedforward_layernorm"
        mlp = self.load_gated_mlp(weights, index, "pre_feedforward_layernorm", width)
        if not config.enable_moe_block:
            return replace(mlp, down=replace(mlp.down, norm=self.load_norm(weights, after)))
        hidden, count = config.hidden_size, config.num_experts
        gain = weights.read(f"{layer}.router.scale", hidden).float() * hidden**-0.5
        router = Router(
            weights.router(f"{layer}.router.proj.weight", count, hidden),
            config.top_k_experts,
            norm=ops.RmsNorm(gain, config.rms_norm_eps),
            expert_scales=weights.read(f"{layer}.router.per_expert_scale", count).float(),
        )
        names = [f"{layer}.experts.gate_up_proj", f"{layer}.experts.down_proj"]
        if names[0] not in weights.checkpoint:  # Quantisers store each expert on its own.
            names = [f"{layer}.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down")]
        experts = weights.mixture(
            index,
            names,
            config.moe_intermediate_size,
            self.load_norm(weights, f"{layer}.pre_feedforward_layernorm_2"),
            router,
            config.hidden_act,
        )
        norms = [self.load_norm(weights, f"{after}{suffix}") for suffix in ("_1", "_2", "")]
        results = [self.buffers.get(name, hidden) for name in ("dense result", "experts' result")]
        return MlpAndExperts(mlp, experts, norms, results)
