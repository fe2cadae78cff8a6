"""The newer dense families, and Gemma 4, with settings under which each feature counts."""

import torch

from tests.llm.families import ROPE, SIGLIP, WINDOW, YARN, text

ORIGINAL = "original_max_position_embeddings"
SLIDING, FULL = "sliding_attention", "full_attention"
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 1.7, 2.0, 2.5],
    "long_factor": [1.1, 2.0, 3.0, 5.0, 7.0, 9.0],
}
PHI = text(
    rope_parameters=ROPE | LONGROPE | {"partial_rotary_factor": 0.75},
    original_max_position_embeddings=640,
    sliding_window=300,
    pad_token_id=None,
)
# Queries lengthen five times over the longest prompt.
QUERY_SCALING = {"factor": 12.8, ORIGINAL: 100, "llama_4_scaling_beta": 0.2, "mscale": 1.0}
MINISTRAL = text(rope_parameters=ROPE | YARN | QUERY_SCALING | {"mscale_all_dim": 0.5})
PIXTRAL = SIGLIP | {"head_dim": 8, "patch_size": 16}
GEMMA4 = text(
    sliding_window=WINDOW,
    layer_types=[SLIDING, FULL],
    global_head_dim=24,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=2.0,
    rope_parameters={
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 70.0},
    },
)
# As in E2B and E4B. Layers 3 and 4 attend over the caches of layers 2 and 1.
PER_LAYER = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 168,
    "hidden_size_per_layer_input": 168,
    "vocab_size_per_layer_input": 261,
}
# As in 12B, 26B-A4B and 31B.
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 168,
}
GEMMA4_VISION = {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4} | SIGLIP
GEMMA4_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "output_proj_dims": 8}


def adjust_gemma4(model):
    """Scalars that matter, and scores of an ordinary size, since the family does not scale them."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5).mul_(30 if name.endswith("router.scale") else 1)
        elif name.endswith("q_norm.weight"):
            tensor.div_(4)


def adjust_projection(model):
    """So small that the epsilon of its norm counts."""
    with torch.no_grad():
        model.model.per_layer_model_projection.weight.div_(20)


DENSE = {
    "smollm3": (
        "smollm3",
        text(
            no_rope_layer_interval=2,
            use_sliding_window=True,
            sliding_window=WINDOW,
            pad_token_id=None,
        ),
    ),
    "phi3": ("phi3", PHI),
    "granite": (
        "granite",
        text(
            embedding_multiplier=12.0,
            attention_multiplier=0.1,
            residual_multiplier=0.22,
            logits_scaling=2.0,
            attention_bias=True,
            mlp_bias=True,
        ),
    ),
    "olmo3": (
        "olmo3",
        text(
            sliding_window=WINDOW,
            layer_types=[SLIDING, FULL],
            rope_parameters={FULL: ROPE | YARN, SLIDING: ROPE},
        ),
    ),
    "ministral3": ("ministral3", MINISTRAL),
    "mistral3": (
        "mistral3",
        {
            "text_config": text(model_type="mistral", sliding_window=None),
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
    ),
    "gemma4, per-layer inputs": (
        "gemma4_text",
        GEMMA4 | PER_LAYER,
        adjust_gemma4,
        adjust_projection,
    ),
    "gemma4, experts": (
        "gemma4",
        {
            "text_config": GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS,
            "vision_config": GEMMA4_VISION,
            "audio_config": GEMMA4_AUDIO,
        },
        adjust_gemma4,
    ),
    "gemma4, unified": (
        "gemma4_unified",
        {
            "text_config": GEMMA4 | KEYS_AS_VALUES,
            "vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2},
            "audio_config": {},
        },
        adjust_gemma4,
    ),
}
