"""Prefill and decode of the newer families beside llama.cpp, on random weights at real widths.

Each has the first layers of a released model. All have SmolLM2's vocabulary: beside so few layers,
a head of the real size would hide what the layers cost.
"""

import argparse
import functools
import importlib
import json
import shutil
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import describe_machine, interleave, positive, table
from benchmarks.llm.engines import braze_with, llama_cpp_with
from benchmarks.llm.models import cached, checkpoint, gguf_name
from benchmarks.llm.speed import limit, tokens_per_second
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import WARM_UP, WORKLOADS, Workload

SHARED = {"vocab_size": 49152, "max_position_embeddings": 131072}
CONFIGS = {
    "qwen3_5_text": {  # Qwen3.5-4B
        "num_hidden_layers": 4,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "gemma4_text": {  # Gemma 4 E4B
        "num_hidden_layers": 6,
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_key_value_heads": 2,
        "vocab_size_per_layer_input": SHARED["vocab_size"],
        "final_logit_softcapping": 30.0,
    },
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 32},  # gpt-oss-20b
    "granitemoehybrid": {  # Granite 4.0 H Tiny
        "num_hidden_layers": 6,
        "layer_types": ["mamba"] * 5 + ["attention"],
        "hidden_size": 1536,
        "intermediate_size": 512,
        "shared_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "position_embedding_type": "nope",
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}
PREFILL, DECODE = WORKLOADS["prefill"], Workload("Decode", 8, steps=48)


class Maker:
    """Writes the files, in a process that gives its memory back."""

    def checkpoint(self, family: str, folder: Path) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SHARED, **CONFIGS[family])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint("135m") / name, folder / name)
        if family == "gpt_oss":
            store_experts_as_mxfp4(folder)
        if family == "granitemoehybrid":  # The converter knows only the released names of layers.
            update_config(folder, layer_types=CONFIGS[family]["layer_types"])

    def gguf(self, source: Path, folder: Path, path: Path) -> None:
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
        [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
        kind = conversion.get_model_class(architecture)
        kind.set_vocab, kind.no_mtp = write_no_vocabulary, True
        kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, path, eager=True).write()


def write_no_vocabulary(converter: object) -> None:
    """Prompts are token ids, and each family's converter insists on that family's tokenizer."""
    converter.gguf_writer.add_tokenizer_model("none")
    converter.gguf_writer.add_vocab_size(SHARED["vocab_size"])


def store_experts_as_mxfp4(folder: Path) -> None:
    """As gpt-oss is released. Both engines keep these codes."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = folder / "model.safetensors"
    tensors = load_file(weights)
    for name in [each for each in tensors if ".experts." in each and each.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 121, blocks, dtype=torch.uint8)
    weights.unlink()
    save_file(tensors, weights)
    update_config(folder, quantization_config={"quant_method": "mxfp4"})


def update_config(folder: Path, **fields: object) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def make_files(family: str, source: Path) -> None:
    def make(method: str, *arguments: object) -> None:
        with Worker(f"{__spec__.name}:Maker") as maker:
            maker.call(method, *arguments)

    folder = cached(family, "checkpoint", functools.partial(make, "checkpoint", family))
    cached(family, gguf_name("Q8_0"), functools.partial(make, "gguf", source, folder))


def measure(family: str, rounds: int) -> list[str]:
    peer = llama_cpp_with("Q8_0", 8)
    with ExitStack() as stack:
        ours = stack.enter_context(braze_with("auto", 8).start(family))
        workers = {name: stack.enter_context(peer.start(family, name)) for name in peer.settings}
        workers["Braze"] = ours
        for worker in workers.values():
            tokens_per_second(family, worker, WARM_UP, 0)
        cells = [f"`{family}`"]
        for workload in (PREFILL, DECODE):
            runs = {
                name: functools.partial(tokens_per_second, family, worker, workload)
                for name, worker in workers.items()
            }
            if workload is DECODE:
                runs["limit"] = functools.partial(limit, family, ours, workload)
            speeds = {k: statistics.median(v) for k, v in interleave(runs, rounds).items()}
            best = max(speeds[name] for name in peer.settings)
            cells += [f"{speeds['Braze']:.1f}", f"{speeds['Braze'] / best:.2f}"]
    return [*cells, f"{speeds['Braze'] / speeds['limit']:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.families", description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("--families", nargs="+", choices=list(CONFIGS), default=list(CONFIGS))
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    arguments = parser.parse_args()
    for family in arguments.families:
        make_files(family, arguments.source)
    rows = [measure(family, arguments.rounds) for family in arguments.families]
    machine = describe_machine(["braze", "torch", "llama-cpp-python"])
    print(f"{machine} Medians of {arguments.rounds} interleaved rounds.\n")
    header = ["Family", "Prefill", "Over llama.cpp", "Decode", "Over llama.cpp", "Of the limit"]
    print(table("Tokens per second", header, rows))


if __name__ == "__main__":
    main()
