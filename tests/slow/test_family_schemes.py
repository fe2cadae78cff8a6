"""Families whose projections are fused or mixed, in the FP8 that their makers publish."""

import re
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from braze import LLM
from tests.llm.checkpoints import edit_json, mean_kl, oracle_logits, random_tokens
from tests.llm.families import write_family
from tests.llm.families_dense import DENSE, MINISTRAL, PIXTRAL
from tests.llm.families_hybrid import HYBRIDS, QWEN_MOE, QWEN_VISION, remember

TOKENS = random_tokens(70)
CASES = {
    "ministral": (
        "mistral3",
        {"text_config": MINISTRAL | {"model_type": "ministral3"}, "vision_config": PIXTRAL},
    ),
    # Every expert is chosen, so that no rounding chooses another.
    "qwen": (
        "qwen3_5_moe",
        {"text_config": QWEN_MOE | {"num_experts_per_tok": 5}, "vision_config": QWEN_VISION},
        remember,
    ),
    "granite": HYBRIDS["granitemoehybrid, dense"],
    "phi": DENSE["phi3"],
    "gemma": DENSE["gemma4, per-layer inputs"],
}
QUANTIZED = re.compile(r"(?!.*(vision|visual)).*layers.*(_proj(_qkv|_z)?|_linear)\.weight")


def write_fp8(folder, name, block):
    """With a scale for each square `block`, or else for each tensor and for its inputs."""
    write_family(folder, name, CASES)
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(0)
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stored = dict(floats)
    for weight in filter(QUANTIZED.fullmatch, stored.copy()):
        rows, columns = (torch.arange(n) // (block or n) for n in floats[weight].shape)
        scales = (0.5 + torch.rand(rows[-1] + 1, columns[-1] + 1, generator=generator)) / 40
        stored[weight] = (floats[weight] * 40).to(torch.float8_e4m3fn)
        stored[f"{weight}_scale_inv"] = scales if block else scales.squeeze()
        floats[weight] = stored[weight].float() * scales[rows][:, columns]
        if not block:
            stored[weight.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    save_file(floats, path, {"format": "pt"})
    has_vision = "vision_config" in CASES[name][1]
    kind = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    expected = oracle_logits(kind.from_pretrained(folder).requires_grad_(False), TOKENS)

    path.unlink()  # The oracle may have mapped it.
    save_file(stored, path)
    scheme = {"quant_method": "fp8", "modules_to_not_convert": ["lm_head"], "dequantize": False}
    scheme |= {"weight_block_size": block and [block, block], "weight_per_tensor": False}
    scheme |= {"activation_scheme": "dynamic" if block else "static"}
    edit_json(folder / "config.json", quantization_config=scheme)
    return expected


@pytest.mark.parametrize(
    ("name", "block"),
    [("ministral", None), ("qwen", 32), ("granite", 32), ("phi", 32), ("gemma", 32)],
)
def test_it_keeps_its_codes_and_agrees_with_transformers(tmp_path, name, block):
    expected = write_fp8(tmp_path, name, block)
    with warnings.catch_warnings(action="error"), LLM(tmp_path, device="cpu") as llm:
        assert llm.quantization == "fp8"
        assert mean_kl(expected, llm.logits(TOKENS)) < 0.005  # Activations are rounded to int8.
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        torch.testing.assert_close(llm.logits(TOKENS), expected, atol=0.02, rtol=0)
