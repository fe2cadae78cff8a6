"""The real model's side that runs natively: its files, float32 logits, and Braze on the host."""

import torch

from braze import LLM

MODEL = "135m"  # SmolLM2-135M-Instruct
OPTIONS = {"device": "cpu", "max_model_len": 1024, "kv_cache_tokens": 1024}


def folder():
    from benchmarks.llm.models import checkpoint

    return str(checkpoint(MODEL))


def english(count):
    from benchmarks.llm.workloads import text_tokens

    return text_tokens(MODEL)[:count]


def divergences(tokens, logits):
    """The mean KL divergence from transformers in float32: of `logits`, and of the host's."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder(), dtype=torch.float32)
    with torch.no_grad(), LLM(folder(), **OPTIONS) as llm:
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        return [
            (expected.exp() * (expected - each.log_softmax(-1))).sum(-1).mean().item()
            for each in (logits, llm.logits(tokens))
        ]
