"""Cases for gpt-oss, DeepSeek-V3 and GLM, in which each feature changes the answer."""

import torch

from tests.llm.families import ROPE, WINDOW, YARN, text

GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 168,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rms_norm_eps": 0.01,  # The latents' norms must not follow it.
}


def steady_routing(model):
    """Routers read only channels that no layer writes.

    Otherwise the rounding of the cache would now and then choose another expert.
    """
    channels = 16
    model.get_input_embeddings().weight[:, :channels] *= 10
    for name, weight in model.named_parameters():
        if name.endswith(("router.weight", "gate.weight")):
            weight.mul_(3)[:, channels:] = 0
        elif name.endswith("experts.down_proj"):
            is_transposed = model.config.model_type == "gpt_oss"
            (weight.mT if is_transposed else weight)[:, :channels] = 0
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:channels] = 0


def strong_sinks_and_biases(model):
    steady_routing(model)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.mul_(8).add_(2)
        elif name.endswith("_proj_bias"):
            weight.mul_(5)


def correction_biases(model):
    steady_routing(model)
    generator = torch.Generator().manual_seed(2)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2, generator=generator)


EXPERT_FAMILIES = {
    "gpt_oss": (
        "gpt_oss",
        text(
            num_local_experts=5,
            num_experts_per_tok=2,
            sliding_window=WINDOW,
            swiglu_limit=0.6,
            swiglu_alpha=2.5,
            rope_parameters=ROPE | YARN | {"truncate": False},
        ),
        strong_sinks_and_biases,
    ),
    "deepseek_v3": (
        "deepseek_v3",
        text(
            **GROUPED | LATENT,
            q_lora_rank=40,
            rope_parameters=ROPE | YARN | {"mscale": 1.2, "mscale_all_dim": 0.8},
        ),
        correction_biases,
    ),
    "deepseek_v3, plain queries": (
        "deepseek_v3",
        text(
            **GROUPED | LATENT,
            q_lora_rank=None,
            rope_interleave=False,
            attention_bias=True,
            norm_topk_prob=False,
            n_shared_experts=2,
        ),
        correction_biases,
    ),
    "glm4_moe": (
        "glm4_moe",
        text(**GROUPED, attention_bias=True, use_qk_norm=True),
        correction_biases,
    ),
}
