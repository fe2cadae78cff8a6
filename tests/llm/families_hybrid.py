"""The families with recurrent layers, as cases for `write_family`."""

import torch

from tests.llm.families import EXPERTS, QWEN_EXPERTS, ROPE, text


def remember(model):
    """Heads range from one that keeps a token for hundreds of steps to one that forgets at once."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-5, 1, len(weight)))


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


# Three key heads, so that two ranks get unequal shares.
QWEN = text(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    rope_parameters=ROPE
    | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    linear_num_key_heads=3,
    linear_num_value_heads=6,
    linear_key_head_dim=12,
    linear_value_head_dim=16,
)
QWEN_MOE = without(QWEN, "intermediate_size") | QWEN_EXPERTS
QWEN_MOE |= {"shared_expert_intermediate_size": 168}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 96,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# The MLP is 168 wide: two thirds of 160, times 1.5, up to a multiple of 24.
LFM2 = without(text(), "rms_norm_eps") | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "intermediate_size": 160,
    "block_ffn_dim_multiplier": 1.5,
    "block_multiple_of": 24,
    "norm_eps": 0.01,
    "conv_bias": True,
}
GRANITE = text(
    **EXPERTS,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    shared_intermediate_size=168,
    mamba_expand=1,
    mamba_n_heads=6,
    mamba_d_state=12,
    embedding_multiplier=12.0,
    attention_multiplier=0.1,
    residual_multiplier=0.6,
    logits_scaling=2.0,
    tie_word_embeddings=True,
)
GRANITE_DENSE = GRANITE | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 7,  # unused
    "position_embedding_type": "rope",
    "mamba_n_groups": 3,
    "mamba_proj_bias": True,
    "mamba_conv_bias": False,
    "time_step_limit": [0.4, 1.2],
}

HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", QWEN, remember),
    "qwen3_5, multimodal": (
        "qwen3_5",
        {"text_config": QWEN, "vision_config": QWEN_VISION},
        remember,
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_MOE, remember),
    "qwen3_5_moe, multimodal": (
        "qwen3_5_moe",
        {"text_config": QWEN_MOE, "vision_config": QWEN_VISION},
        remember,
    ),
    "lfm2": ("lfm2", LFM2),
    "granitemoehybrid": ("granitemoehybrid", GRANITE, remember),
    "granitemoehybrid, dense": ("granitemoehybrid", GRANITE_DENSE, remember),
}
