"""The architectures that Braze reads from GGUF, and transformers' names for their tensors."""

import re
from typing import NamedTuple

from braze.errors import ModelError
from braze.llm.sources.gguf.header import Header

EMBEDDING, HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_OUTSIDE_LAYERS = {
    EMBEDDING: "model.embed_tokens.weight",
    HEAD: "lm_head.weight",
    "output_norm.weight": "model.norm.weight",
}
_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,5})\.(.+)", re.ASCII)
_IMAGE_ENCODER = ("v.", "mm.")  # Ollama keeps it in the model's file.


def _named(suffix: str, **names: str) -> dict[str, str]:
    return {f"{stored}.{suffix}": f"{plain}.{suffix}" for stored, plain in names.items()}


_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_ATTENTION = _QKV | {"attn_output": "self_attn.o_proj"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_SHARED = _named(
    "weight", **_ATTENTION, **_MLP, attn_norm="input_layernorm", ffn_norm="post_attention_layernorm"
)
_BIASES = _named("bias", **_ATTENTION, **_MLP)
_HEAD_NORMS = _named("weight", attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_GEMMA_NORMS = _named(
    "weight",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_EXPERTS = _named("weight", ffn_gate_inp="mlp.gate") | {
    f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj"
    for part in ("gate", "up", "gate_up", "down")
}


class Architecture(NamedTuple):
    model_type: str
    layer_tensors: dict[str, str]
    # Rows of queries and keys are ordered so that neighbours rotate together, not a head's halves.
    interleaves_rope: bool = False
    norm_offset: float = 0.0  # What the converter added to the norms' weights.


ARCHITECTURES = {
    "llama": Architecture("llama", _SHARED | _BIASES | _EXPERTS, interleaves_rope=True),
    "qwen2": Architecture("qwen2", _SHARED | _named("bias", **_QKV)),
    # Without images, M-RoPE is plain rotary embedding.
    "qwen2vl": Architecture("qwen2", _SHARED | _named("bias", **_QKV)),
    "qwen3": Architecture("qwen3", _SHARED | _BIASES | _HEAD_NORMS),
    "qwen3moe": Architecture("qwen3_moe", _SHARED | _BIASES | _HEAD_NORMS | _EXPERTS),
    "gemma3": Architecture("gemma3_text", _SHARED | _HEAD_NORMS | _GEMMA_NORMS, norm_offset=1.0),
    "granitemoe": Architecture("granitemoe", _SHARED | _BIASES | _EXPERTS, interleaves_rope=True),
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


def stored_names(header: Header) -> dict[str, str]:
    """The file's name of each weight, by transformers' name. A weight with no place is an error."""
    layer_tensors = architecture_of(header).layer_tensors
    name = header.get("general.architecture", str)
    count = header.get(f"{name}.block_count", int)
    names, layers = {}, set()
    for stored in header.tensors:
        if stored in _OUTSIDE_LAYERS:
            names[_OUTSIDE_LAYERS[stored]] = stored
        elif (found := _LAYER.fullmatch(stored)) and found[2] in layer_tensors:
            names[f"model.layers.{found[1]}.{layer_tensors[found[2]]}"] = stored
            layers.add(int(found[1]))
        elif stored != ROPE_DIVISORS and not stored.startswith(_IMAGE_ENCODER):
            raise header.error(f"Braze's {name} has no place for the tensor {stored!r:.80}")
    if len(layers) != count or max(layers, default=-1) != count - 1:
        raise header.error(
            f"{name}.block_count is {count}, but there are tensors for {len(layers)} layers, "
            f"up to blk.{max(layers, default=0)}"
        )
    return names
