"""A GGUF file's metadata as the fields of config.json."""

from typing import Any

from braze.llm.sources.gguf.architectures import architecture_of, stored_weights
from braze.llm.sources.gguf.family_fields import FAMILY_FIELDS
from braze.llm.sources.gguf.header import Header
from braze.llm.sources.gguf.keys import Keys
from braze.llm.sources.gguf.tensor_names import EMBEDDING, HEAD, LONGROPE_FACTORS, ROPE_DIVISORS

# Families whose layers differ in key heads or MLP width. Their own fields take account of that.
_UNEVEN = ("gemma4_text", "granitemoehybrid", "lfm2")
_PARTLY_ROTATED = ("glm4_moe", "phi3", "qwen3_5_moe_text", "qwen3_5_text")


def config_fields(header: Header) -> dict[str, Any]:
    model_type, weights = architecture_of(header).model_type, stored_weights(header)
    keys = Keys(header)

    def size(key: str, *default: int) -> int:
        if model_type in _UNEVEN:
            return next(filter(None, keys.counts(key, *default)))
        return keys.count(key, *default)

    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", hidden // heads)
    rotary_dim = keys.count("rope.dimension_count", head_dim)
    biases = [name for name in weights if name.endswith(".bias")]
    fields: dict[str, Any] = {
        "model_type": model_type,
        "vocab_size": _rows(header, EMBEDDING, hidden),
        "hidden_size": hidden,
        "num_hidden_layers": len(keys.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": any(".self_attn." in name for name in biases),
        "mlp_bias": any(".mlp." in name for name in biases),
        "tie_word_embeddings": HEAD not in header.tensors,
        "rope_parameters": _rope(keys, rotary_dim),
    }
    if model_type != "qwen3_5_moe_text":  # It has only experts.
        fields["intermediate_size"] = size("feed_forward_length")
    if model_type != "deepseek_v3":  # Its heads' sizes have keys of their own.
        keys.check_head_size(head_dim)
        keys.expect("attention.value_length", head_dim, f"a head's {head_dim}")
        if model_type in _PARTLY_ROTATED and rotary_dim <= head_dim:
            # The half keeps the product with `head_dim` from rounding down.
            fields["partial_rotary_factor"] = min((rotary_dim + 0.5) / head_dim, 1.0)
        else:
            keys.expect("rope.dimension_count", head_dim, f"a head's {head_dim}")
    if family_fields := FAMILY_FIELDS.get(model_type):
        fields |= family_fields(keys, fields)
    keys.refuse_unread()
    return fields


def _rows(header: Header, name: str, width: int) -> int:
    if (tensor := header.tensors.get(name)) is None:
        raise header.error(f"the tensor {name} is missing")
    if tensor.shape[1:] != (width,):
        raise header.error(f"{name} has shape {list(tensor.shape)}, not rows of {width}")
    return tensor.shape[0]


def _rope(keys: Keys, rotary_dim: int) -> dict[str, Any]:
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
    if ROPE_DIVISORS in keys.header.tensors:  # Llama 3's scaling or Gemma 4's, worked out.
        rope["frequency_divisors"] = keys.floats(ROPE_DIVISORS, rotary_dim // 2)
    if keys.header.tensors.keys() & LONGROPE_FACTORS.values():
        rope |= {name: keys.floats(x, rotary_dim // 2) for name, x in LONGROPE_FACTORS.items()}
        if "rope_type" in rope:
            raise keys.refusal("rope.scaling.factor")
        rope |= {
            "rope_type": "longrope",
            "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
            "attention_factor": keys.get("rope.scaling.attn_factor", float, 1.0),
        }
    return rope
