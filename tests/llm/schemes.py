"""Layers in each quantisation scheme, and small checkpoints that are made of them."""

import json
import tempfile
from collections import namedtuple
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from braze.llm.sources.safetensors import SafetensorsCheckpoint
from tests.llm.checkpoints import edit_json, write_checkpoint
from tests.llm.recorded_schemes.record import HERE, SHAPES, digest

# `tensors` are by their names within the layer; `digest` is of the library's unpacking of them.
Case = namedtuple("Case", "config tensors shape digest")
LAYER = "layer.weight"
# Every matrix of this model has one of the two shapes that are recorded.
SIZES = {"intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 3,
    "num_experts_per_tok": 3,  # So that no rounding chooses another expert.
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
# A name: the config, the name of the scales, and the rows and columns that share one.
FROM_TRANSFORMERS = {
    "fp8, by block": (FP8 | {"weight_block_size": [16, 32]}, "weight_scale_inv", (16, 32)),
    "fp8, exponents": (
        FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        "weight_scale_inv",
        (32, 32),
    ),
    "fp8, by tensor": (FP8 | {"activation_scheme": "static"}, "weight_scale", (96, 96)),
    "fp8, by row": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 96)),
    "mxfp4": ({"quant_method": "mxfp4"}, "weight_scales", (1, 32)),
}


def _recorded():
    cases = {}
    for path in sorted(HERE.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            cases |= {k: (path, x) for k, x in json.loads(file.metadata()["cases"]).items()}
    return cases


RECORDED = _recorded()
CASES = [*RECORDED, *FROM_TRANSFORMERS]


@cache
def case_of(name, side="wide"):
    if name in FROM_TRANSFORMERS:
        return _unpacked_by_transformers(name, SHAPES[side])
    (path, facts), prefix = RECORDED[name], f"{name}/{side}/"
    stored = load_file(path)
    tensors = {k.removeprefix(prefix): x for k, x in stored.items() if k.startswith(prefix)}
    return Case(facts["config"], tensors, SHAPES[side], facts[side])


def _unpacked_by_transformers(name, shape):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(shape[0])
    config, scales_name, block = FROM_TRANSFORMERS[name]
    grid = [max(size // side, 1) for size, side in zip(shape, block, strict=True)]
    exponents = torch.randint(119, 123, grid, generator=generator).byte()
    if name == "mxfp4":
        blocks = torch.randint(256, (*grid, 16), generator=generator).byte()
        matrix = convert_moe_packed_tensors(blocks[None], exponents[None], dtype=torch.float32)[0].T
        return Case(
            config, {"weight_blocks": blocks, scales_name: exponents}, shape, digest(matrix)
        )
    values = (4 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(grid, generator=generator)) / 40
    scales = exponents.view(torch.float8_e8m0fnu) if "scale_fmt" in config else scales
    matrix = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    tensors = {"weight": values, scales_name: scales.squeeze((0, 1)) if grid == [1, 1] else scales}
    return Case(config, tensors, shape, digest(matrix))


def write_layer(folder, config, tensors):
    """A folder that holds only `LAYER`."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    stored = {f"layer.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return folder


def read_whole(folder, shape, name=LAYER):
    return SafetensorsCheckpoint(folder).read_matrix(name, shape, [range(n) for n in shape])


@cache
def library_matrix(name, side="wide"):
    """What the library unpacked, bit for bit."""
    case = case_of(name, side)
    with tempfile.TemporaryDirectory() as folder:
        write_layer(Path(folder), case.config, case.tensors)
        matrix = read_whole(Path(folder), case.shape).dequantize()
    assert digest(matrix) == case.digest
    return matrix


def halved(name, side, times):
    """A layer's tensors and its matrix, halved `times` times, so that layers differ."""
    tensors = dict(case_of(name, side).tensors)
    key = next(key for key in tensors if "scale" in key)
    scales = tensors[key]
    tensors[key] = scales.view(torch.uint8) - times if scales.itemsize == 1 else scales / 2**times
    return tensors, library_matrix(name, side) / 2**times


def write_pair(folder, choose, config, *, mixture=False):
    """A quantised checkpoint, and the same in floats. `choose(layer)` gives its case, or None."""
    sizes = SIZES | (MIXTRAL if mixture else {})
    quantized, floats = (write_checkpoint(folder / name, **sizes) for name in ("codes", "floats"))
    weights = {k: x.clone() for k, x in load_file(floats / "model.safetensors").items()}
    weights = _as_mixtral(weights) if mixture else weights
    stored = dict(weights)
    sides = {shape: side for side, shape in SHAPES.items()}
    for place, name in enumerate(sorted(weights)):
        layer, side = name.removesuffix(".weight"), sides.get(weights[name].shape)
        if side and (case := choose(layer)):
            tensors, weights[name] = halved(case, side, (place + place // 3) % 3)
            del stored[name]
            stored |= {f"{layer}.{part}": tensor.clone() for part, tensor in tensors.items()}
    save_file(weights, floats / "model.safetensors")
    save_file(stored, quantized / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config=config)
    return quantized, floats


def _as_mixtral(weights):
    generator = torch.Generator().manual_seed(0)
    mixed = {name: tensor for name, tensor in weights.items() if ".mlp." not in name}
    for name, tensor in weights.items():
        layer, _, part = name.partition(".mlp.")
        if part:
            number = 1 + ["gate", "down", "up"].index(part.split("_")[0])
            block = f"{layer}.block_sparse_moe"
            mixed[f"{block}.gate.weight"] = torch.randn(3, 96, generator=generator) / 10
            mixed |= {f"{block}.experts.{n}.w{number}.weight": tensor.roll(n, 0) for n in range(3)}
    return mixed
