"""For each architecture, the family's name of each tensor, by the file's name.

Tensors that get the same name are that weight's consecutive parts, in the order given here.
"""

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
LONGROPE_FACTORS = {f"{each}_factor": f"rope_factors_{each}.weight" for each in ("short", "long")}


def _named(*suffixes: str, **names: str) -> dict[str, str]:
    return {f"{stored}.{x}": f"{plain}.{x}" for stored, plain in names.items() for x in suffixes}


def _mlp(module: str, kind: str = "") -> dict[str, str]:
    return {f"ffn_{part}{kind}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def _stacks(module: str, *parts: str) -> dict[str, str]:
    return {f"ffn_{part}_exps.weight": f"{module}.{part}_proj" for part in parts}


def _state_space(module: str) -> dict[str, str]:
    return {
        **_named("weight", "bias", ssm_conv1d=f"{module}.conv1d"),
        **_named("weight", ssm_norm=f"{module}.norm", ssm_out=f"{module}.out_proj"),
        "ssm_a": f"{module}.A_log",
        "ssm_dt.bias": f"{module}.dt_bias",
    }


OUTSIDE_LAYERS = _named(
    "weight", token_embd="model.embed_tokens", output="lm_head", output_norm="model.norm"
)
GEMMA4_OUTSIDE_LAYERS = OUTSIDE_LAYERS | _named(
    "weight",
    per_layer_token_embd="model.embed_tokens_per_layer",
    per_layer_model_proj="model.per_layer_model_projection",
    per_layer_proj_norm="model.per_layer_projection_norm",
)
LFM2_OUTSIDE_LAYERS = OUTSIDE_LAYERS | _named("weight", token_embd_norm="model.embedding_norm")

_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_ATTENTION = _QKV | {"attn_output": "self_attn.o_proj"}
_INPUT_NORM = _named("weight", attn_norm="input_layernorm")
_MLP_NORM = _named("weight", ffn_norm="post_attention_layernorm")
_POST_NORM = _named("weight", post_attention_norm="post_attention_layernorm")
_POST_NORMS = _POST_NORM | _named("weight", post_ffw_norm="post_feedforward_layernorm")
_HEAD_NORMS = _named("weight", attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_MATRICES = _named("weight", **_ATTENTION, **_mlp("mlp"))
_PLAIN = _MATRICES | _INPUT_NORM | _MLP_NORM
_EXPERTS = _named("weight", ffn_gate_inp="mlp.gate")
_EXPERTS |= _stacks("mlp.experts", "gate", "up", "gate_up", "down")
_DEEPSEEK_EXPERTS = _EXPERTS | _named("weight", **_mlp("mlp.shared_experts", "_shexp"))
_DEEPSEEK_EXPERTS["exp_probs_b.bias"] = "mlp.gate.e_score_correction_bias"

DENSE = _PLAIN | _named("bias", **_ATTENTION, **_mlp("mlp"))
MIXTURE = DENSE | _EXPERTS
QWEN2 = _PLAIN | _named("bias", **_QKV)
QWEN3 = DENSE | _HEAD_NORMS
QWEN3_MOE = QWEN3 | _EXPERTS
OLMO = _MATRICES | _HEAD_NORMS | _POST_NORMS
GEMMA3 = OLMO | _INPUT_NORM | _named("weight", ffn_norm="pre_feedforward_layernorm")
GEMMA4 = {
    **GEMMA3,
    **_stacks("experts", "gate_up", "down"),
    **_named(
        "weight",
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
        ffn_gate_inp="router.proj",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
PHI3 = _named(
    "weight",
    attn_qkv="self_attn.qkv_proj",
    attn_output="self_attn.o_proj",
    ffn_up="mlp.gate_up_proj",
    ffn_down="mlp.down_proj",
)
PHI3 |= _INPUT_NORM | _MLP_NORM
GPT_OSS = {
    **_INPUT_NORM,
    **_POST_NORM,
    **_named("weight", "bias", **_ATTENTION, ffn_gate_inp="mlp.router"),
    **_stacks("mlp.experts", "gate", "up", "down"),
    **{f"ffn_{x}_exps.bias": f"mlp.experts.{x}_proj_bias" for x in ("gate", "up", "down")},
    "attn_sinks.weight": "self_attn.sinks",
}
GLM4_MOE = _MATRICES | _named("bias", **_QKV) | _DEEPSEEK_EXPERTS
GLM4_MOE |= _INPUT_NORM | _POST_NORM | _HEAD_NORMS
DEEPSEEK = _named(
    "weight",
    **_mlp("mlp"),
    attn_q="self_attn.q_proj",
    attn_q_a="self_attn.q_a_proj",
    attn_q_a_norm="self_attn.q_a_layernorm",
    attn_q_b="self_attn.q_b_proj",
    attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
    attn_kv_a_norm="self_attn.kv_a_layernorm",
    attn_kv_b="self_attn.kv_b_proj",
    attn_k_b="self_attn.kv_b_proj.keys",
    attn_v_b="self_attn.kv_b_proj.values",
    attn_output="self_attn.o_proj",
)
DEEPSEEK |= _INPUT_NORM | _MLP_NORM | _DEEPSEEK_EXPERTS
QWEN35 = _named(
    "weight",
    attn_qkv="linear_attn.in_proj_qkv",
    attn_gate="linear_attn.in_proj_z",
    ssm_beta="linear_attn.in_proj_b",
    ssm_alpha="linear_attn.in_proj_a",
)
QWEN35 |= _state_space("linear_attn") | _MATRICES | _INPUT_NORM | _POST_NORM | _HEAD_NORMS
QWEN35_MOE = QWEN35 | _EXPERTS
QWEN35_MOE |= _named(
    "weight", **_mlp("mlp.shared_expert", "_shexp"), ffn_gate_inp_shexp="mlp.shared_expert_gate"
)
LFM2 = _named(
    "weight",
    **_QKV,
    attn_output="self_attn.out_proj",
    attn_q_norm="self_attn.q_layernorm",
    attn_k_norm="self_attn.k_layernorm",
    attn_norm="operator_norm",
    ffn_norm="ffn_norm",
    ffn_gate="feed_forward.w1",
    ffn_up="feed_forward.w3",
    ffn_down="feed_forward.w2",
    **{f"shortconv.{each}": f"conv.{each}" for each in ("conv", "in_proj", "out_proj")},
)
GRANITE_HYBRID = {
    **_INPUT_NORM,
    **_MLP_NORM,
    **_EXPERTS,
    **_state_space("mamba"),
    **_named("weight", "bias", **_ATTENTION),
    "ssm_in.weight": "mamba.in_proj.weight",
    "ssm_d": "mamba.D",
    **{
        f"ffn_{part}{kind}.weight": f"shared_mlp.{side}_linear.weight"
        for kind in ("", "_shexp")  # without routed experts, and with them
        for part, side in (("gate", "input"), ("up", "input"), ("down", "output"))
    },
}
