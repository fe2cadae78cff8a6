"""Files of the newer families from llama.cpp's own converter, with transformers' logits.

The converter needs the `gguf` package that comes with it, so it runs in a process of its own:

    python -m tests.llm.converted SOURCE [FOLDER]

That writes every case to FOLDER, or else renews the recording that `test_gguf_families.py` reads.
"""

import importlib
import json
import sys
import tarfile
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from braze import LLM
from tests.llm.checkpoints import oracle_logits, random_tokens
from tests.llm.families import ROPE, WINDOW, YARN, text, write_family
from tests.llm.families_dense import DENSE, MINISTRAL, ORIGINAL
from tests.llm.families_experts import EXPERT_FAMILIES
from tests.llm.families_hybrid import HYBRIDS

RECORDING = Path(__file__).with_name("converted.tar.xz")
TOKENS = random_tokens(7 * WINDOW)
RECORDED_ROWS = slice(None, None, 19)
_KNOWN = DENSE | EXPERT_FAMILIES | HYBRIDS


def _changed(name, **changes):
    model_type, fields, *adjustments = _KNOWN[name]
    return model_type, fields | changes, *adjustments


_SHORT_YARN = MINISTRAL["rope_parameters"] | {ORIGINAL: 20, "factor": 64.0}
_DEEPSEEK = {"scoring_func": "sigmoid", "rope_interleave": True, "attention_bias": False}
_GRANITE = {"mamba_proj_bias": False, "time_step_limit": [0.0, 1e9], "intermediate_size": 168}
# Without what the converter leaves out.
CASES = {
    "qwen35": _KNOWN["qwen3_5"],
    "qwen35, wide heads": _changed("qwen3_5", linear_value_head_dim=32),
    "qwen35, a key for each head": _changed("qwen3_5", linear_num_key_heads=6),
    "qwen35moe": _KNOWN["qwen3_5_moe, multimodal"],
    "gpt-oss": _changed("gpt_oss", swiglu_limit=7.0, swiglu_alpha=1.702),
    "gemma4, per-layer inputs": _KNOWN["gemma4, per-layer inputs"],
    "gemma4, experts": _KNOWN["gemma4, experts"],
    "gemma4, unified": _KNOWN["gemma4, unified"],
    "smollm3": _changed("smollm3", use_sliding_window=False, sliding_window=None),
    "granite": _KNOWN["granite"],
    "granite, with a hybrid's keys": _changed(
        "granitemoehybrid, dense", **_GRANITE, layer_types=["full_attention"] * 3
    ),
    "mistral3": _changed("ministral3", rope_parameters=_SHORT_YARN),
    "mistral3, small": _KNOWN["mistral3"],
    "phi3": _changed("phi3", sliding_window=WINDOW),
    "lfm2": _changed("lfm2", conv_bias=False),
    "granitehybrid": _KNOWN["granitemoehybrid"],
    "granitehybrid, dense": _changed(
        "granitemoehybrid, dense", **_GRANITE, position_embedding_type="nope"
    ),
    "olmo2": _changed(
        "olmo3",
        rope_parameters={
            "full_attention": ROPE | YARN | {"attention_factor": 1.3},
            "sliding_attention": ROPE | {"rope_theta": 70.0},
        },
    ),
    "olmo2, no window": ("olmo2", text()),
    "glm4moe": _changed("glm4_moe", num_nextn_predict_layers=1),
    "deepseek2": _changed(
        "deepseek_v3",
        **_DEEPSEEK,
        rope_parameters=ROPE | YARN | {"mscale": 0.8, "mscale_all_dim": 0.8},
    ),
    "deepseek2, plain queries": _changed("deepseek_v3, plain queries", **_DEEPSEEK),
}


def convert(source, folder, path, kind):
    if str(source) not in sys.path:
        sys.path.append(str(source))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":  # It knows only the released configs' word.
        config["layer_types"] = [each.removeprefix("full_") for each in config["layer_types"]]
        (folder / "config.json").write_text(json.dumps(config))
    if config["model_type"].startswith(("qwen3_5", "glm4_moe")):
        _add_draft_layer(folder / "model.safetensors", config["model_type"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["[PAD259]", "[PAD260]"])  # Gemma's embedding is cut to the vocabulary.
    tokenizer.save(str(folder / "tokenizer.json"))

    gguf = importlib.import_module("conversion.base").gguf
    converter = importlib.import_module("conversion").get_model_class(config["architectures"][0])
    model = converter(folder, gguf.LlamaFileType[kind], path, eager=True)
    for each in (model, getattr(model, "impl", model)):  # Each insists on its family's tokenizer.
        each.set_vocab = partial(_write_vocabulary, each.gguf_writer)
    model.write()


def _add_draft_layer(path, model_type):
    """Released checkpoints have a layer for multi-token prediction, which transformers drops."""
    weights = load_file(path)
    prefix = "model.layers.2." if model_type == "glm4_moe" else "mtp.layers.0."
    last = {name.partition("layers.1.")[2]: x for name, x in weights.items() if "layers.1." in name}
    save_file(weights | {prefix + name: -each for name, each in last.items()}, path)


def _write_vocabulary(writer):
    from tests.llm.gguf_files import byte_vocabulary, gguf  # only after the converter has its own

    for key, value in byte_vocabulary().items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _repeat_weights(model):
    """Matrices cycle through a few random numbers, so that the recording compresses."""
    generator = torch.Generator().manual_seed(1)
    cycle = torch.randn(1021, generator=generator)
    for weight in model.parameters():
        if weight.ndim > 1:
            places = torch.arange(weight.numel()) + torch.randint(1021, (), generator=generator)
            weight.copy_(cycle[places % 1021].view_as(weight) / weight.shape[-1] ** 0.5)


def write(source, folder, name, case, kind, rows=slice(None)):
    """`name`.gguf, and the logits in `name`.npy."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "model")
        oracle = write_family(checkpoint, name, {name: case})
        np.save(folder / f"{name}.npy", oracle_logits(oracle, TOKENS)[rows].numpy())
        convert(source, checkpoint, folder / f"{name}.gguf", kind)


def write_all(source, folder):
    for name, (model_type, fields, *adjustments) in CASES.items():
        write(source, folder, name, CASES[name], "ALL_F32")
        in_blocks = json.loads(json.dumps(fields).replace(": 168", ": 192"))
        write(source, folder, f"{name}, Q8_0", (model_type, in_blocks, *adjustments), "MOSTLY_Q8_0")


def record(source):
    with tempfile.TemporaryDirectory() as folder, tarfile.open(RECORDING, "w:xz") as archive:
        for name, (model_type, fields, *adjustments) in CASES.items():
            case = model_type, fields, _repeat_weights, *adjustments
            write(source, Path(folder), name, case, "ALL_F32", RECORDED_ROWS)
        for path in sorted(Path(folder).iterdir()):
            with path.open("rb") as file:
                entry = tarfile.TarInfo(path.name)
                entry.size = path.stat().st_size
                archive.addfile(entry, file)


def logits(path, options):
    """Braze's, with what it says that the weights are."""
    with warnings.catch_warnings(action="error"), LLM(path, device="cpu", **options) as llm:
        return llm.logits(TOKENS).numpy(), llm.quantization


def unpack(folder):
    with tarfile.open(RECORDING) as archive:
        archive.extractall(folder, filter="data")
    return folder


if __name__ == "__main__":
    (write_all if sys.argv[2:] else record)(*map(Path, sys.argv[1:]))
