"""Checkpoints with codes of their own. Beside the codes lie their floats, for transformers."""

import math
import zlib
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from braze import LLM, ops
from braze.conformance.data import Data
from braze.conformance.quantized import random_matrix
from braze.llm.sources.safetensors import SafetensorsCheckpoint
from braze.llm.sources.source import Folder
from tests.llm.checkpoints import random_tokens, write_checkpoint

TOKENS = random_tokens(40)
# Two ranks get 128 of the heads' columns each, which is half of a K-quant's block.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
K_QUANTS = {"v_proj": "Q6_K", "up_proj": "Q6_K", "lm_head": "Q6_K", "": "Q4_K"}
ACT_ORDER = {"proj": "gptq", "": None}


def write_coded(folder, types, **changes):
    """`types` maps a part of a matrix's name to its format, or to None for floats."""
    write_checkpoint(folder, num_hidden_layers=1, **SIZES | changes)
    weights = load_file(folder / "model.safetensors")
    if count := changes.get("num_experts"):
        mlp = "model.layers.0.mlp"
        weights[f"{mlp}.gate.weight"] = torch.randn(count, 256, generator=torch.manual_seed(0))
        weights |= {f"model.layers.0.self_attn.{x}_norm.weight": torch.ones(64) for x in "qk"}
        for name in ("gate_proj", "up_proj", "down_proj"):
            matrix = weights.pop(f"{mlp}.{name}.weight")
            for expert in range(count):
                weights[f"{mlp}.experts.{expert}.{name}.weight"] = matrix.roll(expert, 0)
    codes = {}
    for name, matrix in weights.items():
        format = next(format for part, format in types.items() if part in name)
        if format and matrix.ndim == 2 and not name.endswith("gate.weight"):
            data = Data(zlib.crc32(name.encode()), torch.device("cpu"), "dense")
            codes[name] = random_matrix(data, format, *matrix.shape)
    weights |= {name: matrix.dequantize() for name, matrix in codes.items()}
    save_file(weights, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    torch.save(codes, folder / "codes")
    return folder


def write_mixture(folder, types):
    names = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    experts = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 512}
    return write_coded(folder, types, **names, **experts)


class Coded(SafetensorsCheckpoint):
    scheme = "coded"

    def __init__(self, folder, stacks):
        super().__init__(folder)
        self.codes = torch.load(folder / "codes", weights_only=False)
        self.column_multiple = math.lcm(*(x.format.column_multiple for x in self.codes.values()))
        if stacks:
            self._names |= {"model.layers.0.mlp.experts.gate_proj"}

    def sizes(self):
        coded = {name: (math.prod(x.shape), x.nbytes) for name, x in self.codes.items()}
        return super().sizes() | coded

    def read_matrix(self, name, shape, runs):
        if len(shape) == 3:
            experts, _, kind = name.rpartition(".")
            names = [f"{experts}.{expert}.{kind}.weight" for expert in runs[0]]
            parts = [self.read_matrix(each, shape[1:], runs[1:]) for each in names]
            return ops.QuantizedMatrix.cat(parts) if names[0] in self.codes else torch.stack(parts)
        floats = super().read_matrix(name, shape, runs)
        part = tuple(slice(run.start, run.stop) for run in runs)
        return self.codes[name][part] if name in self.codes else floats


@contextmanager
def coded_llm(folder, stacks=False, **options):
    with (
        mock.patch.object(Folder, "checkpoint", lambda self, _: Coded(self.path, stacks)),
        LLM(folder, device="cpu", kv_cache_dtype="float16", **options) as llm,
    ):
        yield llm


def coded_logits(folder, options):
    with coded_llm(folder, **options) as llm:
        return llm.logits(TOKENS).numpy()


def relative_error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())
