"""A small checkpoint of each family, with random weights, written by transformers itself."""

import base64
import io
import json

import numpy as np
import torch
from PIL import Image

from tests.llm.checkpoints import CONFIG, TEMPLATE, byte_tokenizer

WINDOW = 11
IMAGE_TOKEN = 258
# The widths of CONFIG throughout, so that the families share their kernels.
SIZES = {
    name: CONFIG[name] for name in CONFIG.keys() - {"architectures", "model_type", "rope_theta"}
} | {"head_dim": 16}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 320}
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 168}
GEMMA = {
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
SIGLIP = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
VISION = {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 96, "patch_size": 2}
VISION_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{{ '(<|image_pad|>)' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{% endfor %}[assistant]"
)


def text(**fields):
    return SIZES | {"rope_parameters": ROPE} | fields


# Each has its model_type, and the fields of its config.
FAMILIES = {
    "llama": ("llama", text()),
    "mistral": ("mistral", text(sliding_window=WINDOW)),
    "mistral, no window": ("mistral", text(sliding_window=None)),
    "qwen2": ("qwen2", text(**WINDOWED, max_window_layers=1, tie_word_embeddings=True)),
    "qwen3": (
        "qwen3",
        text(**WINDOWED, head_dim=24, max_window_layers=1, rope_parameters=ROPE | YARN),
    ),
    "gemma3": ("gemma3_text", text(**GEMMA)),
    "gemma3, multimodal": ("gemma3", {"text_config": text(**GEMMA), "vision_config": SIGLIP}),
    "granitemoe": (
        "granitemoe",
        text(
            **EXPERTS,
            embedding_multiplier=12.0,
            attention_multiplier=0.1,
            residual_multiplier=0.22,
            logits_scaling=2.0,
            tie_word_embeddings=True,
        ),
    ),
    "mixtral": ("mixtral", text(**EXPERTS, sliding_window=WINDOW)),
    "qwen3_moe": ("qwen3_moe", text(**QWEN_EXPERTS, **WINDOWED, norm_topk_prob=True)),
    "qwen3_moe, part dense": ("qwen3_moe", text(**QWEN_EXPERTS, mlp_only_layers=[0])),
    "qwen2_vl": (
        "qwen2_vl",
        {
            "text_config": text(
                **WINDOWED, max_window_layers=1, rope_parameters=ROPE | {"mrope_section": [2, 3, 3]}
            ),
            "vision_config": VISION,
            "image_token_id": IMAGE_TOKEN,
        },
    ),
}


def write_family(folder, name, cases=FAMILIES, **saving):
    """Write the checkpoint, and return transformers' model of it.

    A case may end with a function that adjusts the model's random weights.
    """
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    model_type, fields, *adjustments = cases[name]
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
    kind = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for label, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
        else:
            weight.copy_(noise / 4 + (weight if "norm" in label else 0))
    for adjust in adjustments:
        adjust(model)
    model.save_pretrained(folder, **saving)

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    if model_type == "qwen2_vl":
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": VISION_TEMPLATE}))
        sizes = {"patch_size": 2, "min_pixels": 16, "max_pixels": 30_000}
        (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    return model


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def image_part(image, format="PNG"):
    file = io.BytesIO()
    image.save(file, format)
    url = f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*parts):
    """A conversation of one message; strings become text parts."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
