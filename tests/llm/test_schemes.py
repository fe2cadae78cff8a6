"""Quantised safetensors against their own libraries' unpacking, and transformers' logits."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, ops
from braze.llm.sources.safetensors import SafetensorsCheckpoint
from braze.llm.sources.schemes import weights
from tests.llm.checkpoints import edit_json, load_oracle, oracle_logits, random_tokens
from tests.llm.recorded_schemes.record import SHAPES, digest
from tests.llm.schemes import (
    CASES,
    LAYER,
    case_of,
    halved,
    library_matrix,
    read_whole,
    write_layer,
    write_pair,
)

TOKENS = random_tokens(19)
# Of the logits' norm. Rounding activations to 8 bits costs about 0.01.
TOLERANCE = 0.03


def error_of(llm, floats):
    expected = oracle_logits(load_oracle(floats), TOKENS)
    return float((llm.logits(TOKENS).cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("side", SHAPES)
@pytest.mark.parametrize("name", CASES)
def test_a_layer_is_what_its_library_unpacks(tmp_path, name, side):
    case = case_of(name, side)
    checkpoint = SafetensorsCheckpoint(write_layer(tmp_path, case.config, case.tensors))
    stored = sum(tensor.nbytes for tensor in case.tensors.values())
    assert checkpoint.sizes() == {LAYER: (math.prod(case.shape), stored)}
    assert (checkpoint.scheme, checkpoint.unread) == (case.config["quant_method"], {LAYER})
    matrix = checkpoint.read_matrix(LAYER, case.shape, [range(n) for n in case.shape])
    assert isinstance(matrix, ops.QuantizedMatrix)
    assert digest(matrix.dequantize()) == case.digest
    assert not checkpoint.unread


@pytest.mark.parametrize("name", CASES)
def test_a_slice_that_is_read_in_pieces(tmp_path, monkeypatch, name):
    case, expected = case_of(name), library_matrix(name)
    checkpoint = SafetensorsCheckpoint(write_layer(tmp_path, case.config, case.tensors))
    monkeypatch.setattr(weights, "_PIECE", 1300)
    for top, bottom, left, right in [
        (5, 59, 32, 96),
        (33, 34, 0, 32),
        (31, 64, 64, 96),
        (64, 64, 0, 96),
        (0, 64, 96, 96),
    ]:
        part = checkpoint.read(LAYER, case.shape, [range(top, bottom), range(left, right)])
        assert part.equal(expected[top:bottom, left:right])


def test_a_slice_does_not_read_the_whole_tensor(tmp_path):
    psutil = pytest.importorskip("psutil")
    matrix = torch.randn(1024, 1024)
    checkpoint = SafetensorsCheckpoint(write_layer(tmp_path, None, {"weight": matrix}))
    counters = getattr(psutil.Process(), "io_counters", lambda: None)
    if not hasattr(before := counters(), "read_chars"):
        pytest.skip("only Linux counts the bytes that a process reads")
    part = checkpoint.read(LAYER, (1024, 1024), [range(7, 9), range(3, 1000)])
    assert counters().read_chars - before.read_chars < matrix.nbytes / 4
    assert part.equal(matrix[7:9, 3:1000])


@pytest.mark.parametrize(
    ("name", "mixture"),
    [
        ("awq, groups of 32", False),
        ("gptq, 4 bits, reordered", False),
        ("gptq, 4 bits", True),
        ("int-quantized, by channel", False),
        ("fp8, by block", True),
        ("mxfp4-pack-quantized, 4 bits", False),
    ],
)
def test_logits_are_those_of_transformers_on_the_unpacked_weights(tmp_path, name, mixture):
    config = case_of(name).config
    quantized, floats = write_pair(tmp_path, lambda _: name, config, mixture=mixture)
    with LLM(quantized) as llm:
        assert llm.quantization == config["quant_method"]
        assert error_of(llm, floats) < TOLERANCE


def test_several_config_groups_beside_layers_in_floats(tmp_path):
    cases = {
        "q_proj": "pack-quantized, reordered",
        "k_proj": "pack-quantized, 4 bits, zero points",
        "gate_proj": "pack-quantized, 8 bits, zero points",
        "up_proj": "float-quantized, by block",
        "down_proj": "naive-quantized, 4 bits, by block",
    }
    groups = {}
    for layer, name in cases.items():
        own = case_of(name).config
        target = {"targets": [f"re:.*{layer}"], "format": own["format"]}
        groups[layer] = own["config_groups"]["group_0"] | target
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    config |= {"config_groups": groups, "ignore": ["re:.*[vo]_proj", "lm_head"]}
    quantized, floats = write_pair(tmp_path, lambda x: cases.get(x.split(".")[-1]), config)
    with LLM(quantized, quantization="none") as llm:
        assert error_of(llm, floats) < 0.002


def test_gptq_layers_of_other_widths(tmp_path):
    changed = {"bits": 2, "group_size": 16, "sym": False}
    dynamic = {"-:.*mlp.*": {}, r"+:.*\.0\..*": changed, "+:.*gate": {"bits": 16}}
    config = case_of("gptq, 4 bits").config | {"dynamic": dynamic}
    for name in ("gptq, 2 bits", "gptq, 4 bits"):
        case = case_of(name)
        matrix = read_whole(write_layer(tmp_path, config, case.tensors), case.shape)
        assert digest(matrix.dequantize()) == case.digest


@pytest.mark.parametrize("name", ["mxfp4", "fp8, by block", "fp8, by tensor"])
def test_a_stack_of_experts(tmp_path, name):
    experts, matrices = zip(*(halved(name, "wide", times) for times in range(3)), strict=True)
    stacks = {
        part.replace("weight", "down_proj"): torch.stack([each[part] for each in experts])
        for part in experts[0]
    }
    checkpoint = SafetensorsCheckpoint(write_layer(tmp_path, case_of(name).config, stacks))
    runs = [range(1, 3), range(9, 50), range(32, 96)]
    part = checkpoint.read_matrix("layer.down_proj", (3, 64, 96), runs)
    assert part.dequantize().equal(torch.stack(matrices)[1:3, 9:50, 32:].flatten(0, 1))


def test_a_folder_as_autogptq_saves_it(tmp_path):
    name = "gptq, 4 bits, reordered"
    folder, floats = write_pair(tmp_path, lambda _: name, None)
    fields = case_of(name).config | {"model_file_base_name": "gptq_model-4bit-32g"}
    del fields["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(fields | {"damp_percent": 0.01}))
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(".scales")]:
        tensors[key.replace("scales", "bias")] = torch.zeros(tensors[key].shape[1])
    save_file(tensors, folder / "gptq_model-4bit-32g.safetensors")
    (folder / "model.safetensors").unlink()
    assert not any(each.endswith("bias") for each in SafetensorsCheckpoint(folder).unread)
    with LLM(folder) as llm:
        assert error_of(llm, floats) < TOLERANCE


def test_the_zero_points_version_may_be_only_in_quantize_config(tmp_path):
    case = case_of("gptqmodel, gptq_v2, 4 bits, reordered")
    write_layer(tmp_path, case.config | {"checkpoint_format": None}, case.tensors)
    (tmp_path / "quantize_config.json").write_text(json.dumps(case.config))
    assert digest(read_whole(tmp_path, case.shape).dequantize()) == case.digest


def test_what_older_libraries_and_activation_schemes_add_changes_no_weight(tmp_path):
    case = case_of("pack-quantized, 4 bits")
    added = {
        "weight_zero_point": torch.zeros(64, 3, dtype=torch.int8),
        "weight_g_idx": torch.full((96,), -1, dtype=torch.int32),
        **dict.fromkeys(["input_scale", "input_zero_point", "k_scale"], torch.ones(1)),
    }
    rounding = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    group = case.config["config_groups"]["group_0"] | {"input_activations": rounding}
    fused = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "weight_input"}]}
    config = case.config | {
        "config_groups": {"group_0": group},
        "kv_cache_scheme": rounding,
        "quantization_status": "frozen",
        "global_compression_ratio": 1.89,
        "sparsity_config": {"format": "dense", "sparsity_structure": "2:4"},
        "transform_config": {"config_groups": {"R1": fused}},
    }
    write_layer(tmp_path, None, case.tensors | added)
    edit_json(tmp_path / "config.json", compression_config=config)
    assert SafetensorsCheckpoint(tmp_path).unread == {LAYER}
    assert digest(read_whole(tmp_path, case.shape).dequantize()) == case.digest
