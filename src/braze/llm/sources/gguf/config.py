"""A GGUF file's metadata as the fields of config.json. A key is obeyed, harmless, or refused."""

from typing import Any

import numpy as np

from braze.llm.sources.gguf.architectures import (
    EMBEDDING,
    HEAD,
    ROPE_DIVISORS,
    architecture_of,
    stored_names,
)
from braze.llm.sources.gguf.header import Header, Value, describe
from braze.llm.sources.gguf.tensors import as_floats, read_rows

# How keys start that have no bearing on the logits of text.
_HARMLESS = (
    "attention.layer_norm_epsilon",
    "classifier.",
    "mm.",
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vision.",
    "vocab_size",  # The embedding says it.
)
# The values with which a key that a family does not read changes nothing.
_NEUTRAL: dict[str, tuple[int, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_GEMMA_27B_LAYERS = 62
_MAX_COUNT = 1 << 24  # The largest is the context, whose length no tensor bears out.


class _Keys:
    """The keys under the architecture's name, and which of them nothing has read."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, header.get("general.architecture", str) + "."
        self._unread = {key for key in header.metadata if key.startswith(self.prefix)}

    def get(self, key: str, kind: type[Value], *default: Value) -> Value:
        self._unread.discard(self.prefix + key)
        return self.header.get(self.prefix + key, kind, *default)

    def count(self, key: str, *default: int) -> int:
        if not 1 <= (value := self.get(key, int, *default)) <= _MAX_COUNT:
            raise self.header.error(f"{self.prefix}{key} is {value}, not from 1 to {_MAX_COUNT:,}")
        return value

    def per_layer(self, key: str, layers: int) -> list[Any] | None:
        """None unless the key is an array."""
        if not isinstance(self.header.metadata.get(self.prefix + key), np.ndarray):
            return None
        self._unread.discard(self.prefix + key)
        return self.header.numbers(self.prefix + key, layers)

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            name, value = key.removeprefix(self.prefix), self.header.metadata[key]
            is_number = not isinstance(value, str | list)
            is_neutral = is_number and name in _NEUTRAL and np.isin(value, _NEUTRAL[name]).all()
            if not is_neutral and not name.startswith(_HARMLESS):
                raise self.header.error(
                    f"{key:.80} is {describe(value)}, a setting that Braze cannot obey"
                )


def config_fields(header: Header) -> dict[str, Any]:
    model_type, names, keys = (
        architecture_of(header).model_type,
        stored_names(header),
        _Keys(header),
    )
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if (size := keys.get(key, int, head_dim)) != head_dim:
            raise header.error(f"{keys.prefix}{key} is {size}; Braze needs a head's {head_dim}")
    # Buffers are sized by these before any tensor is read.
    vocabulary = _rows(header, EMBEDDING, hidden)
    if (rows := _rows(header, "blk.0.attn_q.weight", hidden)) != heads * head_dim:
        raise header.error(f"blk.0.attn_q.weight has {rows} rows, not {heads} heads of {head_dim}")
    biases = [name for name in names if name.endswith(".bias")]
    fields: dict[str, Any] = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": any(".self_attn." in name for name in biases),
        "mlp_bias": any(".mlp." in name for name in biases),
        "tie_word_embeddings": HEAD not in header.tensors,
        "rope_parameters": _rope(keys, head_dim),
    }
    if family_fields := _FAMILY_FIELDS.get(model_type):
        fields |= family_fields(keys, fields)
    keys.refuse_unread()
    return fields


def _rows(header: Header, name: str, width: int) -> int:
    if (tensor := header.tensors.get(name)) is None:
        raise header.error(f"the tensor {name} is missing")
    if tensor.shape[1:] != (width,):
        raise header.error(f"{name} has shape {list(tensor.shape)}, not rows of {width}")
    return tensor.shape[0]


def _rope(keys: _Keys, head_dim: int) -> dict[str, Any]:
    theta = keys.get("rope.global.freq_base", float, 10_000.0)  # as Ollama names it for Gemma
    rope: dict[str, Any] = {"rope_theta": keys.get("rope.freq_base", float, theta)}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise keys.header.error(
            f"{keys.prefix}rope.scaling.type is {kind!r:.80}; Braze has none, linear and yarn"
        )
    if kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= {
            "original_max_position_embeddings": keys.count(
                "rope.scaling.original_context_length", keys.count("context_length")
            ),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
    if divisors := keys.header.tensors.get(ROPE_DIVISORS):  # Llama 3's scaling, worked out.
        if divisors.shape != (head_dim // 2,):
            raise keys.header.error(
                f"{ROPE_DIVISORS} has shape {list(divisors.shape)}, but heads have {head_dim}"
            )
        rope["frequency_divisors"] = as_floats(divisors, read_rows(divisors, []))[0].tolist()
    return rope


def _experts(keys: _Keys) -> dict[str, Any]:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _llama(keys: _Keys, fields: dict[str, Any]) -> dict[str, Any]:
    """Mistral and Mixtral go by this name too."""
    window = {"sliding_window": keys.get("attention.sliding_window", int, 0) or None}
    if keys.get("expert_count", int, 0):
        return {"model_type": "mixtral"} | window | _experts(keys)
    return {"model_type": "mistral"} | window if window["sliding_window"] else {}


def _qwen3_moe(keys: _Keys, fields: dict[str, Any]) -> dict[str, Any]:
    experts, layers = _experts(keys), range(fields["num_hidden_layers"])
    share = fields["intermediate_size"] // experts["num_experts_per_tok"]
    return experts | {
        "moe_intermediate_size": keys.count("expert_feed_forward_length", share),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_up.weight" in keys.header.tensors],
    }


def _granite_moe(keys: _Keys, fields: dict[str, Any]) -> dict[str, Any]:
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise keys.header.error(
            f"{keys.prefix}rope.scaling.finetuned is false, which for Granite means no rotary "
            "embedding, a setting that Braze cannot obey"
        )
    return _experts(keys) | {
        "embedding_multiplier": keys.get("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": keys.get("attention.scale", float, 0.0)
        or fields["head_dim"] ** -0.5,
        "residual_multiplier": keys.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float),
    }


def _gemma3(keys: _Keys, fields: dict[str, Any]) -> dict[str, Any]:
    layers, pattern = fields["num_hidden_layers"], "attention.sliding_window_pattern"
    window = keys.get("attention.sliding_window", int, 0)
    if (slides := keys.per_layer(pattern, layers)) is None:
        period = keys.count(pattern, 6)
        slides = [(layer + 1) % period != 0 for layer in range(layers)]
    local_theta = keys.get("rope.local.freq_base", float, 10_000.0)  # as Ollama names it
    # No key holds this scalar. As in llama.cpp, the number of layers tells the one model apart.
    is_27b, share = (
        layers == _GEMMA_27B_LAYERS,
        fields["hidden_size"] // fields["num_attention_heads"],
    )
    return {
        "query_pre_attn_scalar": share if is_27b else fields["head_dim"],
        "sliding_window": window or None,
        "layer_types": [
            "sliding_attention" if window and each else "full_attention" for each in slides
        ],
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, local_theta),
    }


_FAMILY_FIELDS = {
    "llama": _llama,
    "qwen3_moe": _qwen3_moe,
    "granitemoe": _granite_moe,
    "gemma3_text": _gemma3,
}
