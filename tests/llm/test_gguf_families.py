"""Files that llama.cpp's converter wrote, against transformers' logits. See `converted.py`."""

import numpy as np
import pytest

from braze import LLM
from braze.errors import ModelError
from tests.llm.converted import CASES, RECORDED_ROWS, logits, unpack
from tests.llm.gguf_files import Type, contents


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("recorded"))


def check(path, expected):
    actual, _ = logits(path, {"quantization": "none"})
    np.testing.assert_allclose(actual[RECORDED_ROWS], np.load(expected), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(recorded, name):
    check(recorded / f"{name}.gguf", recorded / f"{name}.npy")


def test_a_block_of_codes_may_span_two_value_heads(recorded, tmp_path):
    file, widened = (contents(recorded / "qwen35.gguf") for _ in range(2))
    for name in [each for each in file.tensors if "ssm_out" in each or "qkv_gate" in each]:
        widened.tensors[name] = file.quantize(name, Type.Q4_0)
    options = {"quantization": "none"}
    actual, _ = logits(file.write(tmp_path / "model.gguf"), options)
    expected, _ = logits(widened.write(tmp_path / "widened.gguf"), options)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_a_deepseek_from_before_the_latent_maps_were_stored_apart(recorded, tmp_path):
    file = contents(recorded / "deepseek2.gguf")
    for layer in range(2):
        keys, values = (file.tensors.pop(f"blk.{layer}.attn_{x}_b.weight") for x in "kv")
        both = np.concatenate((keys.swapaxes(1, 2), values), 1)
        file.tensors[f"blk.{layer}.attn_kv_b.weight"] = both.reshape(-1, both.shape[-1])
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        file.metadata[key] = file.metadata.pop(f"{key}_mla")
    file.metadata["deepseek2.attention.head_count_kv"] = 6
    check(file.write(tmp_path / "model.gguf"), recorded / "deepseek2.npy")


def test_olmos_attention_factor_under_its_first_name(recorded, tmp_path):
    file, prefix = contents(recorded / "olmo2.gguf"), "olmo2.rope.scaling."
    file.metadata[f"{prefix}attn_factor"] = file.metadata.pop(f"{prefix}yarn_attn_factor")
    check(file.write(tmp_path / "model.gguf"), recorded / "olmo2.npy")


@pytest.mark.parametrize(
    ("name", "key", "value", "reason"),
    [
        ("deepseek2", "expert_gating_func", None, "expert_gating_func is 1"),
        ("deepseek2", "attention.temperature_scale", 0.1, "temperature_scale"),
        ("glm4moe", "expert_gating_func", 1, "expert_gating_func is 1"),
        ("gpt-oss", "swiglu_clamp", 3.0, "swiglu_clamp is 3.0"),
        ("lfm2", "attention.sliding_window", 8, "sliding_window is 8"),
        ("lfm2", "attention.head_count_kv", [1, 2, 0], "head_count_kv is an array"),
        ("granitehybrid", "rope.dimension_count", 8, "dimension_count is 8"),
        ("qwen35", "ssm.inner_size", 9600, "attn_qkv_gate.weight has shape"),
        ("qwen35", "rope.dimension_count", 32, "dimension_count is 32"),
        ("phi3", "rope.dimension_count", 8, "rope_factors_short.weight has shape"),
        ("gemma4, experts", "attention.key_length_swa", 2**20, "6 heads of 1048576"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(recorded, tmp_path, name, key, value, reason):
    file = contents(recorded / f"{name}.gguf")
    file.metadata[f"{file.architecture}.{key}"] = value
    with pytest.raises(ModelError, match=rf"model\.gguf: .*{reason}"):
        LLM(file.write(tmp_path / "model.gguf"), device="cpu")
