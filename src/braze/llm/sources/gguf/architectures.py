"""The architectures that Braze reads from GGUF, and which weight each of a file's tensors is."""

import re
from typing import NamedTuple

from braze.errors import ModelError
from braze.llm.sources.gguf import tensor_names as names
from braze.llm.sources.gguf.header import Header, StoredTensor

_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.+)", re.ASCII)
_IMAGE_ENCODER = ("v.", "mm.")  # Ollama keeps it in the model's file.
_IN_CONFIG = (names.ROPE_DIVISORS, *names.LONGROPE_FACTORS.values())
# Pairs that newer files store as one: their names, and the key that counts the second's rows.
_MERGED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", "ssm.inner_size"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", "ssm.time_step_rank"),
}

Parts = dict[str, StoredTensor]
"""The tensors that hold a weight's rows, in turn, by the file's names for them."""


class Architecture(NamedTuple):
    model_type: str
    layer_tensors: dict[str, str]
    other_tensors: dict[str, str] = names.OUTSIDE_LAYERS
    # Rows of queries and keys are ordered so that neighbours rotate together, not a head's halves.
    interleaves_rope: bool = False
    norm_offset: float = 0.0  # What the converter added to the norms' weights.


ARCHITECTURES = {
    "llama": Architecture("llama", names.MIXTURE, interleaves_rope=True),
    "mistral3": Architecture("ministral3", names.DENSE, interleaves_rope=True),
    "smollm3": Architecture("smollm3", names.DENSE, interleaves_rope=True),
    "qwen2": Architecture("qwen2", names.QWEN2),
    "qwen2vl": Architecture("qwen2", names.QWEN2),  # Without images, M-RoPE is plain rope.
    "qwen3": Architecture("qwen3", names.QWEN3),
    "qwen3moe": Architecture("qwen3_moe", names.QWEN3_MOE),
    "qwen35": Architecture("qwen3_5_text", names.QWEN35, norm_offset=1.0),
    "qwen35moe": Architecture("qwen3_5_moe_text", names.QWEN35_MOE, norm_offset=1.0),
    "gemma3": Architecture("gemma3_text", names.GEMMA3, norm_offset=1.0),
    "gemma4": Architecture("gemma4_text", names.GEMMA4, names.GEMMA4_OUTSIDE_LAYERS),
    "granite": Architecture("granite", names.DENSE, interleaves_rope=True),
    "granitemoe": Architecture("granitemoe", names.MIXTURE, interleaves_rope=True),
    "granitehybrid": Architecture("granitemoehybrid", names.GRANITE_HYBRID, interleaves_rope=True),
    "gpt-oss": Architecture("gpt_oss", names.GPT_OSS),
    "phi3": Architecture("phi3", names.PHI3),
    "lfm2": Architecture("lfm2", names.LFM2, names.LFM2_OUTSIDE_LAYERS),
    "olmo2": Architecture("olmo3", names.OLMO),
    "glm4moe": Architecture("glm4_moe", names.GLM4_MOE),
    "deepseek2": Architecture("deepseek_v3", names.DEEPSEEK),
}


def architecture_of(header: Header) -> Architecture:
    if (kind := header.get("general.type", str, "model")) != "model":
        raise header.error(f"general.type is {kind!r:.80}; give the file of the model itself")
    name = header.get("general.architecture", str)
    check_architecture(str(header.path), name)
    return ARCHITECTURES[name]


def check_architecture(file: str, name: str) -> None:
    if name not in ARCHITECTURES:
        raise ModelError(
            f"{file}: unknown architecture {name!r:.80}. From GGUF, Braze runs "
            f"{', '.join(ARCHITECTURES)}"
        )


def layer_count(header: Header) -> int:
    """Without the layers for multi-token prediction, which follow the model's own."""
    name = header.get("general.architecture", str)
    blocks = header.get(f"{name}.block_count", int)
    drafts = header.get(f"{name}.nextn_predict_layers", int, 0)
    if drafts and not 0 < drafts < blocks:
        raise header.error(f"{name}.nextn_predict_layers is {drafts}, of {blocks} blocks")
    return blocks - drafts


def stored_weights(header: Header) -> dict[str, Parts]:
    """Each weight, by the family's name. A tensor with no place is an error."""
    architecture, name = architecture_of(header), header.get("general.architecture", str)
    blocks, count = header.get(f"{name}.block_count", int), layer_count(header)
    weights: dict[str, Parts] = {}
    layers: dict[int, Parts] = {}
    for stored, tensor in header.tensors.items():
        found = _LAYER.fullmatch(stored)
        if found and count <= int(found[1]) < blocks:
            continue
        if stored in architecture.other_tensors:
            weights[architecture.other_tensors[stored]] = {stored: tensor}
        elif found and found[2] in architecture.layer_tensors:
            layers.setdefault(int(found[1]), {})[found[2]] = tensor
        elif found and found[2] in _MERGED and _MERGED[found[2]][1] in architecture.layer_tensors:
            first, second, key = _MERGED[found[2]]
            pair = _cut(header, stored, header.get(f"{name}.{key}", int))
            layers.setdefault(int(found[1]), {}).update(zip((first, second), pair, strict=True))
        elif stored not in _IN_CONFIG and not stored.startswith(_IMAGE_ENCODER):
            raise header.error(f"Braze's {name} has no place for the tensor {stored!r:.80}")
    if len(layers) != count or max(layers, default=-1) != count - 1:
        raise header.error(
            f"{name}.block_count is {blocks}, but there are tensors for {len(layers)} layers, "
            f"up to blk.{max(layers, default=0)}"
        )
    for layer, tensors in layers.items():
        for stored, plain in architecture.layer_tensors.items():
            if stored in tensors:
                parts = weights.setdefault(f"model.layers.{layer}.{plain}", {})
                parts[f"blk.{layer}.{stored}"] = tensors[stored]
    return weights


def _cut(header: Header, name: str, last_rows: int) -> tuple[StoredTensor, StoredTensor]:
    tensor = header.tensors[name]
    if len(tensor.shape) != 2 or not 0 < last_rows < tensor.shape[0]:
        raise header.error(f"{name} has shape {list(tensor.shape)}, not over {last_rows} rows")
    rows, columns = tensor.shape
    first = tensor._replace(shape=(rows - last_rows, columns))
    return first, tensor._replace(offset=tensor.offset + first.nbytes, shape=(last_rows, columns))
