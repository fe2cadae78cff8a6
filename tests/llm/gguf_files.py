"""Small GGUF files, laid out as llama.cpp's converter does it and written by the `gguf` package."""

import json
from dataclasses import dataclass, field
from unittest import mock

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.llm import families
from tests.llm.checkpoints import BOS, CONFIG, EOS, TEMPLATE, byte_tokenizer, random_weights
from tests.llm.families import EXPERTS, GEMMA, QWEN_EXPERTS, ROPE, VISION, WINDOW, YARN, text

Type = gguf.GGMLQuantizationType
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Without what the converter leaves out: windows outside Gemma, and Gemma's attention scalar.
FAMILIES = {
    "llama": ("llama", text(attention_bias=True, mlp_bias=True, rope_parameters=ROPE | LLAMA3)),
    "mistral": ("mistral", text(sliding_window=None)),
    "mixtral": ("mixtral", text(**EXPERTS)),
    "qwen2": ("qwen2", text(tie_word_embeddings=True)),
    "qwen3": ("qwen3", text(head_dim=24, rope_parameters=ROPE | YARN)),
    "qwen3moe": ("qwen3_moe", text(**QWEN_EXPERTS, norm_topk_prob=True)),
    "gemma3": ("gemma3_text", text(**GEMMA) | {"query_pre_attn_scalar": 16}),
    "granitemoe": families.FAMILIES["granitemoe"],
    "qwen2vl": (
        "qwen2_vl",
        {
            "text_config": text(rope_parameters=ROPE | {"mrope_section": [2, 3, 3]}),
            "vision_config": VISION,
            "image_token_id": families.IMAGE_TOKEN,
        },
    ),
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_EXPERT_PARTS = {"gate": ("w1", "gate_proj"), "up": ("w3", "up_proj"), "down": ("w2", "down_proj")}


@dataclass
class Gguf:
    """A file's contents, for a test to change. A tensor with an entry in `types` is its bytes."""

    architecture: str
    metadata: dict
    tensors: dict
    types: dict = field(default_factory=dict)

    def quantize(self, name, kind):
        """Returns the values that the tensor then stands for."""
        self.tensors[name], self.types[name] = gguf.quantize(self.tensors[name], kind), kind
        return gguf.dequantize(self.tensors[name], kind)

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor, raw_dtype=self.types.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def contents(path):
    reader = gguf.GGUFReader(path)
    keys = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {each.name: np.array(each.data) for each in reader.tensors}
    return Gguf(keys.pop("general.architecture"), keys, tensors)


def byte_vocabulary():
    ids = byte_tokenizer().get_vocab()
    padding = [f"[PAD{token}]" for token in range(len(ids), CONFIG["vocab_size"])]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ids, key=ids.get), *padding],
        "token_type": [1] * 256 + [3, 3] + [5] * len(padding),
        "merges": ["not here"],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "add_bos_token": True,
    }
    return tokenizer_keys(**keys) | {"tokenizer.chat_template": TEMPLATE}


def tokenizer_keys(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def interleave(rows, head_dim):
    halves = rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def convert(architecture, config, weights):
    """`weights` are named as transformers saves them."""
    metadata = {f"{architecture}.{_KEYS[name]}": config[name] for name in _KEYS if name in config}
    [number] = [n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, tensors = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, tensor in _stack_experts(weights).items():
        values = tensor.numpy()
        if architecture in ("llama", "granitemoe") and ("q_proj" in name or "k_proj" in name):
            values = interleave(values, config["head_dim"])
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if not name.startswith("visual."):
            tensors[names.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(values)
    return Gguf(architecture, metadata | byte_vocabulary(), tensors)


def _stack_experts(weights):
    stacked = {name: tensor for name, tensor in weights.items() if ".experts." not in name}
    for layer in range(CONFIG["num_hidden_layers"]):
        prefix, parts = f"model.layers.{layer}.", {}
        if (both := stacked.pop(f"{prefix}block_sparse_moe.input_linear.weight", None)) is not None:
            parts["gate"], parts["up"] = both.chunk(2, 1)
        for part, labels in _EXPERT_PARTS.items():
            own = [name for name in sorted(weights) if name.startswith(prefix)]
            own = [name for name in own if ".experts." in name and name.split(".")[-2] in labels]
            if own:
                parts[part] = torch.stack([weights[name] for name in own])
        stacked |= {f"blk.{layer}.ffn_{part}_exps.weight": each for part, each in parts.items()}
    return stacked


def small_llama(**changes):
    """The model of `write_checkpoint`."""
    config = CONFIG | {"head_dim": 16} | changes
    return convert("llama", config, random_weights(config))


def family(folder, name):
    """The family's GGUF, and transformers' model, which is saved in `folder`."""
    with mock.patch.dict(families.FAMILIES, FAMILIES):
        oracle = families.write_family(folder, name)
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    is_scaled = rope["rope_type"] in ("linear", "yarn")
    config |= rope if is_scaled else {"rope_theta": rope["rope_theta"]}
    architecture = "llama" if name in ("mistral", "mixtral") else name
    file = convert(architecture, config, load_file(folder / "model.safetensors"))
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(8) / 8)
        file.tensors["rope_freqs.weight"] = (plain / oracle.model.rotary_emb.inv_freq).numpy()
    if name == "gemma3":
        file.metadata["gemma3.attention.sliding_window"] = WINDOW
        file.metadata["gemma3.attention.sliding_window_pattern"] = 2
        file.metadata["gemma3.rope.freq_base_swa"] = 70.0
    return file, oracle
