"""Writes a bfloat16 Llama checkpoint as GGUF, for llama.cpp to quantise."""

import sys
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.llm.models import checkpoint, head_size, read_config


def write_gguf(model: str, path: Path) -> None:
    config = read_config(model)
    writer = gguf.GGUFWriter(path, "llama")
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
    writer.add_tokenizer_model("none")  # It is only ever given token ids.

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(checkpoint(model) / "model.safetensors").items():
        target = names.get_name(name, try_suffixes=(".weight",))
        is_rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        tensor = pair_rotary_rows(stored, head_size(config)) if is_rotated else stored
        if tensor.ndim == 1:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            raw = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def pair_rotary_rows(weight: torch.Tensor, size: int) -> torch.Tensor:
    """The checkpoint rotates the two halves of a head together; llama.cpp rotates neighbours."""
    halves = weight.unflatten(0, (-1, 2, size // 2))
    return halves.transpose(1, 2).reshape(weight.shape)


if __name__ == "__main__":
    write_gguf(sys.argv[1], Path(sys.argv[2]))
