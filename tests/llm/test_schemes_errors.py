"""Schemes that Braze does not run are refused by name, and layers that lie name their file."""

import json
import random

import pytest
import torch

from braze.errors import BrazeWarning, ModelError
from braze.llm.models import read_config
from braze.llm.sources.source import Folder
from tests.llm.checkpoints import CONFIG
from tests.llm.schemes import CASES, FP8, case_of, library_matrix, read_whole, write_layer

GPTQ, AWQ = ({"quant_method": method, "bits": 4} for method in ("gptq", "awq"))
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def check_config(folder, **fields):
    """No weight is in the folder."""
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    return read_config(Folder(folder))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        ({"bits": 4}, "no quant_method"),
        ("awq", "must be an object"),
        ({"quant_method": "gptq"}, "bits is missing"),
        (GPTQ | {"bits": 5}, "bits is 5"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "both"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"group_size": 1}, "group_size is 1"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized", strategy="tensor_group"), "nvfp4"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "int8 weights in the format 'dense'"),
        (compressed("float-quantized", type="float", symmetric=False), "asymmetric float8"),
        (compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=16), "float4"),
        (compressed(type="codebook"), "codebook"),
        (compressed(dynamic=True), "dynamic"),
        (compressed(strategy="group"), "no size"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": ONLINE}, "transform_config.*R4"),
        (compressed() | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
    ],
)
def test_a_scheme_is_refused_from_its_config(tmp_path, config, message):
    with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
        check_config(tmp_path, quantization_config=config)


def test_a_scheme_that_is_declared_elsewhere(tmp_path):
    with pytest.raises(ModelError, match="MLX"):
        check_config(tmp_path, quantization={"bits": 4, "group_size": 64})
    with pytest.warns(BrazeWarning, match="unknown gptq fields: novelty"):
        check_config(tmp_path, quantization_config=GPTQ | {"novelty": 3, "damp_percent": 0.1})
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "bitblas"}')
    with pytest.raises(ModelError, match=r"quantize_config\.json: .*bitblas"):
        check_config(tmp_path)


def with_first(value):
    def change(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq, 4 bits, reordered", "g_idx", None, "lacks its layer's g_idx"),
        ("gptq, 4 bits, reordered", "g_idx", with_first(2**31 - 1), "g_idx does not put 32"),
        ("gptq, 4 bits, reordered", "g_idx", torch.zeros_like, "g_idx does not put 32"),
        ("gptq, 4 bits", "qzeros", lambda x: x + 0x11111111, "checkpoint_format"),
        ("gptq, 4 bits", "scales", with_first(torch.inf), "scales holds a scale that is not"),
        ("gptq, 4 bits", "weight", lambda _: torch.ones(64, 96), "weight is no part"),
        ("gptq, 4 bits", "lora_A.weight", lambda _: torch.ones(4, 96), "lora_A.weight changes"),
        ("awq, groups of 32", "scales", lambda x: x[:2], r"\[2, 64\].*\[3, 64\]"),
        ("awq, groups of 32", "qweight", lambda x: x.short(), "I16"),
        ("pack-quantized, reordered", "weight_g_idx", None, "lacks its layer's g_idx"),
        ("pack-quantized, 4 bits, zero points", "weight_zero_point", None, "zero_point"),
        ("pack-quantized, 4 bits", "weight_shape", with_first(2**60), "weight_packed has shape"),
        ("pack-quantized, 4 bits", "weight_global_scale", lambda _: torch.ones(1), "global_scale"),
        ("naive-quantized, 4 bits, by block", "weight", with_first(9), "codes"),
        ("fp8, by block", "weight_scale_inv", None, "F8_E4M3, with no scales"),
        ("fp8, by block", "weight", with_first(torch.nan), "NaN"),
        ("fp8, by tensor", "weight_zero_point", lambda _: torch.ones(1), "only symmetric"),
        ("mxfp4", "weight_scales", with_first(255), "not finite"),
    ],
)
def test_a_layer_that_lies(tmp_path, name, part, change, message):
    config, tensors, shape, _ = case_of(name)
    changed = {key: tensor for key, tensor in tensors.items() if key != part}
    write_layer(tmp_path, config, changed | ({part: change(tensors.get(part))} if change else {}))
    with pytest.raises(ModelError, match=rf"model\.safetensors: layer.*{message}"):
        read_whole(tmp_path, shape)


def test_a_config_that_does_not_settle_how_to_read_a_layer(tmp_path):
    case = case_of("gptq, 4 bits")
    for config, message in [
        (None, "names no such scheme"),
        (case.config | {"group_size": 32}, "qzeros has shape"),
        (case.config | {"bits": 8}, "qzeros has shape"),
        (case.config | {"dynamic": {".*": {"group_size": 48}}}, "fits several"),
    ]:
        with pytest.raises(ModelError, match=rf"model\.safetensors: layer.*{message}"):
            read_whole(write_layer(tmp_path, config, case.tensors), case.shape)


@pytest.mark.parametrize("name", CASES)
def test_a_random_shape_or_dtype_is_refused_or_harmless(tmp_path, name):
    generator, (config, tensors, shape, _) = random.Random(name), case_of(name)
    for _ in range(25):
        part = generator.choice(sorted(tensors))
        old = tensors[part]
        sizes = [generator.choice([0, 1, 2, 3, 8, 16, 64, 96, *old.shape]) for _ in range(3)]
        new = old.flatten()[torch.arange(torch.Size(sizes).numel()) % old.numel()].view(sizes)
        new = new[(slice(1),) * generator.randrange(4)].squeeze(generator.randrange(3))
        if generator.random() < 0.3:
            new = old.to(generator.choice([torch.int16, torch.bool, torch.float64]))
        write_layer(tmp_path, config, tensors | {part: new})
        try:
            matrix = read_whole(tmp_path, shape)
        except ModelError as error:
            assert "model.safetensors: layer." in str(error)  # noqa: PT017
        else:  # Where the config gives no strategy, the shape of the scales does.
            assert matrix.dequantize().equal(library_matrix(name)) or name.startswith("fp8, by")


JUNK = [None, True, -1, 0, 3, 48, 2**70, 0.5, float("nan"), "", "x", [], [0, 0], {}, {"x": [1]}]


def with_junk(fields, generator):
    if not isinstance(fields, dict) or not fields or generator.random() < 0.1:
        return generator.choice(JUNK)
    name = generator.choice([*fields, "dynamic"])
    return fields | {name: with_junk(fields.get(name), generator)}


@pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_random_config_is_read_or_refused(tmp_path, name):
    generator, (config, tensors, shape, _) = random.Random(name), case_of(name)
    write_layer(tmp_path, config, tensors)
    for _ in range(30):
        fields = {"quantization_config": with_junk(config, generator)}
        (tmp_path / "config.json").write_text(json.dumps(fields))
        try:
            assert read_whole(tmp_path, shape).shape == shape
        except ModelError as error:
            assert str(error).startswith(str(tmp_path))  # noqa: PT017
