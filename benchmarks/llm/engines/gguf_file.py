"""Writes a bfloat16 Llama, SmolLM3 or Granite MoE checkpoint as GGUF, for llama.cpp to quantise."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.llm.models import checkpoint, head_size, read_config

# By model_type: llama.cpp's architecture, and its name for how the tokenizer splits text.
FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "smaug-bpe"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
}


def write_gguf(model: str, path: Path) -> None:
    config = read_config(model)
    is_mixture = config["model_type"] == "granitemoe"
    architecture, splitting = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    add_tokenizer(writer, checkpoint(model), config, splitting)
    if is_mixture:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, stored in tensors(model):
        target = names.get_name(name, try_suffixes=(".weight",))
        is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        tensor = pair_rotary_rows(stored, head_size(config)) if is_rotated else stored
        if tensor.ndim == 1 or "router" in name:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            raw = tensor.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict, splitting: str) -> None:
    """A byte-level BPE vocabulary, padded to the embedding's rows, and its chat template."""
    fields = json.loads((folder / "tokenizer.json").read_bytes())
    kind = gguf.TokenType
    entries = [(f"[PAD{index}]", kind.UNUSED) for index in range(config["vocab_size"])]
    for text, index in fields["model"]["vocab"].items():
        entries[index] = text, kind.NORMAL
    for each in fields["added_tokens"]:
        entries[each["id"]] = (
            each["content"],
            kind.CONTROL if each["special"] else kind.USER_DEFINED,
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([each for _, each in entries])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def tensors(model: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Granite stores its experts' gates and what those multiply as one; llama.cpp has two."""
    files = sorted(checkpoint(model).glob("model*.safetensors"))
    for name, tensor in (each for file in files for each in load_file(file).items()):
        if name.endswith("input_linear.weight"):
            gate, up = tensor.chunk(2, dim=1)
            yield f"blk.{name.split('.')[2]}.ffn_gate_exps.weight", gate
            yield f"blk.{name.split('.')[2]}.ffn_up_exps.weight", up
        else:
            yield name, tensor


def pair_rotary_rows(weight: torch.Tensor, size: int) -> torch.Tensor:
    """The checkpoint rotates the two halves of a head together; llama.cpp rotates neighbours."""
    halves = weight.unflatten(0, (-1, 2, size // 2))
    return halves.transpose(1, 2).reshape(weight.shape)


if __name__ == "__main__":
    write_gguf(sys.argv[1], Path(sys.argv[2]))
