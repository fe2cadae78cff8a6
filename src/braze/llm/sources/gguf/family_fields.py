"""The fields of config.json that are particular to a family, from a GGUF file's metadata."""

from collections.abc import Callable
from typing import Any

from braze.llm.sources.gguf.keys import Keys

Fields = dict[str, Any]

_GEMMA_27B_LAYERS = 62
_SIGMOID = 2  # of expert_gating_func


def _windows(keys: Keys, period: int) -> Fields:
    window = keys.count_or_zero("attention.sliding_window")
    slides = keys.pattern("attention.sliding_window_pattern", period)
    return {
        "sliding_window": window or None,
        "layer_types": [f"{'sliding' if window and x else 'full'}_attention" for x in slides],
    }


def _attention_or(keys: Keys, recurrent: str) -> list[str]:
    """A layer with no key heads is recurrent."""
    counts = keys.counts("attention.head_count_kv")
    if len({*counts, 0}) > 2:
        raise keys.refusal("attention.head_count_kv")
    return ["full_attention" if each else recurrent for each in counts]


def _with_rope(fields: Fields, **settings: object) -> Fields:
    return {"rope_parameters": fields["rope_parameters"] | settings}


def _experts(keys: Keys) -> Fields:
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _llama(keys: Keys, fields: Fields) -> Fields:
    """Mistral and Mixtral go by this name too."""
    window = {"sliding_window": keys.count_or_zero("attention.sliding_window") or None}
    if keys.count_or_zero("expert_count"):
        return {"model_type": "mixtral"} | window | _experts(keys)
    return {"model_type": "mistral"} | window if window["sliding_window"] else {}


def _qwen3_moe(keys: Keys, fields: Fields) -> Fields:
    experts, layers = _experts(keys), keys.layers
    share = fields["intermediate_size"] // experts["num_experts_per_tok"]
    return experts | {
        "moe_intermediate_size": keys.count("expert_feed_forward_length", share),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_up.weight" in keys.header.tensors],
    }


def _qwen35(keys: Keys, fields: Fields) -> Fields:
    recurrent, heads = keys.pattern("full_attention_interval", 4), keys.count("ssm.time_step_rank")
    recurrent = keys.per_layer("attention.recurrent_layers") or recurrent
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") / heads,
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
    }


def _qwen35_moe(keys: Keys, fields: Fields) -> Fields:
    keys.ignore("feed_forward_length")
    return {
        **_qwen35(keys, fields),
        **_experts(keys),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
    }


def _smollm3(keys: Keys, fields: Fields) -> Fields:
    return {"no_rope_layers": keys.per_layer("attention.rope_pattern")}


def _ministral3(keys: Keys, fields: Fields) -> Fields:
    longest = fields["max_position_embeddings"]
    return _with_rope(
        fields,
        original_max_position_embeddings=keys.count(
            "rope.scaling.original_context_length", longest
        ),
        mscale=1.0,
        mscale_all_dim=keys.get("rope.scaling.yarn_log_multiplier", float, 0.0),
        llama_4_scaling_beta=keys.get("attention.temperature_scale", float, 0.0),
    )


def _phi3(keys: Keys, fields: Fields) -> Fields:
    rope, longest = fields["rope_parameters"], fields["max_position_embeddings"]
    if rope.get("rope_type") == "yarn":  # The family would take it for LongRoPE's early name.
        raise keys.refusal("rope.scaling.type")
    return {
        "sliding_window": keys.count_or_zero("attention.sliding_window") or None,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", longest),
    }


def _olmo(keys: Keys, fields: Fields) -> Fields:
    """OLMo 2 is Olmo 3 with no window."""
    full = fields["rope_parameters"]
    if full.get("rope_type") == "yarn":
        factor = keys.get("rope.scaling.attn_factor", float, 0.0)  # as the first converter named it
        full["attention_factor"] = keys.get("rope.scaling.yarn_attn_factor", float, factor) or None
    sliding = {"rope_theta": keys.get("rope.freq_base_swa", float, full["rope_theta"])}
    ropes = {"full_attention": full, "sliding_attention": sliding}
    return _windows(keys, 4) | {"rope_parameters": ropes}


def _multipliers(keys: Keys, fields: Fields) -> Fields:
    return {
        "embedding_multiplier": keys.get("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": keys.get("attention.scale", float, 0.0)
        or fields["head_dim"] ** -0.5,
        "residual_multiplier": keys.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float),
    }


def _granite(keys: Keys, fields: Fields) -> Fields:
    """A Granite 4 with no recurrent layer goes by these names too, and keeps the hybrid's keys."""
    if not keys.get("rope.scaling.finetuned", bool, True):
        raise keys.header.error(
            f"{keys.prefix}rope.scaling.finetuned is false, which for Granite means no rotary "
            "embedding, a setting that Braze cannot obey"
        )
    keys.ignore("ssm.")
    if fields["model_type"] == "granitemoe":
        return _multipliers(keys, fields) | _experts(keys)
    width = keys.count_or_zero("expert_shared_feed_forward_length") or fields["intermediate_size"]
    return _multipliers(keys, fields) | {"intermediate_size": width}


def _granite_hybrid(keys: Keys, fields: Fields) -> Fields:
    has_rope, width = keys.get("rope.scaling.finetuned", bool, True), fields["intermediate_size"]
    return _multipliers(keys, fields) | {
        "layer_types": _attention_or(keys, "mamba"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": keys.count_or_zero("expert_count"),
        "num_experts_per_tok": keys.count_or_zero("expert_used_count"),
        "shared_intermediate_size": keys.count("expert_shared_feed_forward_length", width),
        "mamba_n_heads": keys.count("ssm.time_step_rank"),
        "mamba_n_groups": keys.count("ssm.group_count"),
        "mamba_d_state": keys.count("ssm.state_size"),
        "mamba_d_conv": keys.count("ssm.conv_kernel"),
        "mamba_expand": keys.count("ssm.inner_size") / fields["hidden_size"],
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
    }


def _lfm2(keys: Keys, fields: Fields) -> Fields:
    return {
        "layer_types": _attention_or(keys, "conv"),
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _gemma3(keys: Keys, fields: Fields) -> Fields:
    local_theta = keys.get("rope.local.freq_base", float, 10_000.0)  # as Ollama names it
    # No key holds this scalar. As in llama.cpp, the number of layers tells the one model apart.
    is_27b = len(keys.layers) == _GEMMA_27B_LAYERS
    share = fields["hidden_size"] // fields["num_attention_heads"]
    return _windows(keys, 6) | {
        "query_pre_attn_scalar": share if is_27b else fields["head_dim"],
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, local_theta),
    }


def _gemma4(keys: Keys, fields: Fields) -> Fields:
    windows, size = _windows(keys, 6), keys.count("attention.key_length_swa")
    keys.check_head_size(size)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, size, f"a head's {size}")
    key_heads = keys.counts("attention.head_count_kv", fields["num_attention_heads"])
    full = [n for n, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    if keys.layers[-1] not in full:
        raise keys.refusal("attention.sliding_window_pattern")
    local_heads = next((each for n, each in enumerate(key_heads) if n not in full), key_heads[0])
    experts = keys.count_or_zero("expert_count")
    return windows | {
        "head_dim": size,
        "num_key_value_heads": local_heads,
        "per_layer_config": {
            n: {"head_dim": fields["head_dim"], "num_key_value_heads": key_heads[n]} for n in full
        },
        "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in keys.header.tensors,
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, 10_000.0),
        "num_kv_shared_layers": keys.count_or_zero("attention.shared_kv_layers"),
        "use_double_wide_mlp": len(set(keys.counts("feed_forward_length"))) > 1,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
        "hidden_size_per_layer_input": keys.count_or_zero("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "enable_moe_block": experts > 0,
        "num_experts": experts,
        "top_k_experts": keys.count_or_zero("expert_used_count"),
        "moe_intermediate_size": keys.count_or_zero("expert_feed_forward_length"),
    }


def _gpt_oss(keys: Keys, fields: Fields) -> Fields:
    # Files from before this key are of the released models, which do not truncate.
    rope = _with_rope(fields, truncate=keys.get("rope.scaling.yarn_truncate", bool, False))
    width = {"intermediate_size": keys.count("expert_feed_forward_length")}
    return _experts(keys) | _windows(keys, 2) | rope | width


def _deepseek_experts(keys: Keys, default_gating: int) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID, f"{_SIGMOID}, the sigmoid", default_gating)
    groups = keys.count_or_zero("expert_group_count") or 1
    return _experts(keys) | {
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "n_shared_experts": keys.count_or_zero("expert_shared_count"),
        "first_k_dense_replace": keys.count_or_zero("leading_dense_block_count"),
        "n_group": groups,
        "topk_group": keys.count_or_zero("expert_group_used_count") or groups,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1.0,
    }


def _glm4_moe(keys: Keys, fields: Fields) -> Fields:
    has_norms = keys.has_tensor("attn_q_norm.weight")
    return _deepseek_experts(keys, _SIGMOID) | {"use_qk_norm": has_norms}


def _deepseek(keys: Keys, fields: Fields) -> Fields:
    """Files with `attn_kv_b` give a head's sizes. In newer ones, those keys are the latent's."""
    rank, rotary = keys.count("attention.kv_lora_rank"), keys.count("rope.dimension_count")
    key_size = keys.count("attention.key_length_mla", fields["head_dim"])
    value_size = keys.count("attention.value_length_mla", keys.count("attention.value_length"))
    keys.check_head_size(value_size)
    name = "blk.0.attn_kv_a_mqa.weight"
    if name not in keys.header.tensors or keys.header.tensors[name].shape[0] != rank + rotary:
        raise keys.header.error(f"{name} must have {rank} latent rows and {rotary} rotary ones")
    mscale = 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    return {
        **_deepseek_experts(keys, default_gating=1),
        **_with_rope(fields, mscale=mscale, mscale_all_dim=mscale),
        "q_lora_rank": keys.count_or_zero("attention.q_lora_rank"),
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": key_size - rotary,
        "v_head_dim": value_size,
    }


# By model_type. Each is given the fields that all families share.
FAMILY_FIELDS: dict[str, Callable[[Keys, Fields], Fields]] = {
    "llama": _llama,
    "ministral3": _ministral3,
    "smollm3": _smollm3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_5_text": _qwen35,
    "qwen3_5_moe_text": _qwen35_moe,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "granite": _granite,
    "granitemoe": _granite,
    "granitemoehybrid": _granite_hybrid,
    "gpt_oss": _gpt_oss,
    "phi3": _phi3,
    "lfm2": _lfm2,
    "olmo3": _olmo,
    "glm4_moe": _glm4_moe,
    "deepseek_v3": _deepseek,
}
