"""What LoRA adapters on all linear layers cost, against the base model in the same process."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import braze
from benchmarks.harness import describe_machine, interleave, positive, table
from benchmarks.llm.models import TITLES, checkpoint, layer_shapes, read_config

BATCH = 8


def write_adapter(folder: Path, config: dict, rank: int) -> braze.LoRARequest:
    folder.mkdir()
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in layer_shapes(config).items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs) / inputs
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank) / rank
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    return braze.LoRARequest(folder.name, 1, folder)


def speed(llm: braze.LLM, loras: list, prompt_tokens: int, new_tokens: int, _round: int) -> float:
    """Tokens a second, of the prompt and the answer together."""
    prompts = [{"prompt_token_ids": list(range(prompt_tokens))}] * len(loras)
    params = braze.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params, lora_request=loras)
    return len(loras) * (prompt_tokens + new_tokens - 1) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["135m", "360m"], default="135m")
    parser.add_argument("--rank", type=positive, default=16)
    parser.add_argument("--rounds", type=positive, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        config = read_config(options.model)
        loras = [write_adapter(Path(root, str(n)), config, options.rank) for n in range(BATCH)]
        llm = braze.LLM(
            checkpoint(options.model),
            device="cpu",
            enable_prefix_caching=False,
            speculative_config={"method": "none"},
        )
        rows = []
        for title, adapters, *tokens in (
            ("Prefill, 512 tokens", loras[:1], 512, 1),
            ("Decode, one sequence", loras[:1], 1, 32),
            (f"Decode, {BATCH} sequences, one adapter", loras[:1] * BATCH, 1, 16),
            (f"Decode, {BATCH} sequences, {BATCH} adapters", loras, 1, 16),
        ):
            sides = {"base": [None] * len(adapters), "lora": adapters}
            runs = {name: partial(speed, llm, each, *tokens) for name, each in sides.items()}
            base, lora = map(max, interleave(runs, options.rounds).values())
            rows.append([title, f"{base:,.0f}", f"{lora:,.0f}", f"{lora / base:.0%}"])
    print(describe_machine(["torch"]), end="\n\n")
    title = f"{TITLES[options.model]}, rank {options.rank}: tokens/s in the best round"
    print(table(title, ["Work", "Base", "With adapters", "Share"], rows))


if __name__ == "__main__":
    main()
