"""LoRA adapters with random weights, written by PEFT itself."""

import copy

import torch

from braze import LoRARequest
from tests.llm.checkpoints import oracle_logits


def write_adapter(folder, base, *, seed=0, dtype=torch.float32, **options):
    """An adapter for the transformers model `base`, and the request for it."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options)
    model = get_peft_model(copy.deepcopy(base), config).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise / (2 * weight.shape[-1] ** 0.5))
    model.to(dtype).save_pretrained(folder)
    return LoRARequest("same name", 1, folder)


def peft_logits(base, request, token_ids):
    from peft import PeftModel

    model = PeftModel.from_pretrained(copy.deepcopy(base), request.lora_path)
    return oracle_logits(model.requires_grad_(False), token_ids)
