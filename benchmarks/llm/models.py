"""The models under test, and the per-user folder that keeps everything made from them."""

import functools
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from benchmarks.harness import progress

CACHE = platformdirs.user_cache_path("braze-benchmarks")
REPOSITORIES = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "3b": "HuggingFaceTB/SmolLM3-3B",
}
WIDE = "wide"
# Only Braze and llama.cpp run these, and only prefill and decode.
LARGE = (WIDE, "granite", "3b")
# A peer's settings are ranked on a model's first layers, where that takes an eighth of the time.
THIN = {"1.7b": "1.7b-thin"}
THIN_LAYERS = 3
TITLES = {name: repository.split("/")[1] for name, repository in REPOSITORIES.items()} | {
    WIDE: "Llama-3-8B's widths, 8 layers, random weights"
}
WIDE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}


def cached(model: str, name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder that `make` writes once. An interrupted attempt leaves nothing behind."""
    path = CACHE / model / name
    if not path.exists():
        progress(f"Making {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            make(Path(staging) / name)
            (Path(staging) / name).rename(path)
    return path


def gguf_name(format: str) -> str:
    """In the model's folder of the cache."""
    return f"model-{format}.gguf"


def checkpoint(model: str) -> Path:
    """The model's folder, in Hugging Face's layout."""
    if model == WIDE:
        return cached(model, "checkpoint", write_wide_checkpoint)
    for whole, thin in THIN.items():
        if model == thin:
            return cached(model, "checkpoint", functools.partial(write_first_layers, whole))
    if model not in REPOSITORIES:  # families.py has made it.
        return CACHE / model / "checkpoint"
    files = ["*.json", "*.txt", "model*.safetensors"]
    try:
        folder = Path(
            snapshot_download(REPOSITORIES[model], allow_patterns=files, local_files_only=True)
        )
        if any(folder.glob("model*.safetensors")):
            return folder
    except LocalEntryNotFoundError:
        pass
    return Path(snapshot_download(REPOSITORIES[model], allow_patterns=files))


def read_config(model: str) -> dict:
    return json.loads((checkpoint(model) / "config.json").read_text())


def head_size(config: dict) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def layer_shapes(config: dict) -> dict[str, tuple[int, int]]:
    """The weight matrices that a token meets in one layer, as (outputs, inputs)."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"] * config.get("num_experts_per_tok", 1)
    keys = config["num_key_value_heads"] * head_size(config)
    return {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def prefill_operations(config: dict, tokens: int) -> int:
    """Multiplications and additions: the layers, causal attention, and one row of logits."""
    hidden = config["hidden_size"]
    linear = 2 * tokens * sum(map(math.prod, layer_shapes(config).values()))
    attention = 4 * hidden * tokens * (tokens + 1) // 2
    return config["num_hidden_layers"] * (linear + attention) + 2 * hidden * config["vocab_size"]


def kv_bytes(config: dict, tokens: int) -> int:
    """The size of half-precision keys and values."""
    width = config["num_key_value_heads"] * head_size(config)
    return 2 * 2 * width * config["num_hidden_layers"] * tokens


def write_first_layers(model: str, folder: Path) -> None:
    from safetensors.torch import load_file, save_file

    source = checkpoint(model)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {
        name: tensor
        for name, tensor in load_file(source / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < THIN_LAYERS
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = read_config(model) | {"num_hidden_layers": THIN_LAYERS}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_wide_checkpoint(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(0)
    hidden, vocabulary = WIDE_CONFIG["hidden_size"], WIDE_CONFIG["vocab_size"]
    matrices = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}
    norms = ["model.norm"]
    for index in range(WIDE_CONFIG["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        matrices |= {f"{layer}.{name}": shape for name, shape in layer_shapes(WIDE_CONFIG).items()}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    tensors = {f"{name}.weight": torch.ones(hidden, dtype=torch.bfloat16) for name in norms}
    for name, shape in matrices.items():
        tensors[f"{name}.weight"] = (
            torch.empty(shape).normal_(0, 0.02, generator=generator).bfloat16()
        )
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(WIDE_CONFIG, indent=2))
    # Prompts are token ids, so any tokenizer will do.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint("135m") / name, folder / name)
