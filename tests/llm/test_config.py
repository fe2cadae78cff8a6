"""Braze's reading of config.json against that of transformers."""

import json

import pytest
import torch

from braze import LLM
from braze.errors import BrazeWarning, ModelError
from braze.llm.layers.rope import amplitude, frequencies
from braze.llm.models import read_config
from braze.llm.sources.source import Folder
from tests.llm.checkpoints import load_oracle, oracle_logits, random_tokens, write_checkpoint

SIZES = {
    "vocab_size": 261,
    "hidden_size": 1024,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
PLAIN = {
    "llama": SIZES,
    "mistral": SIZES,
    "qwen2": SIZES,
    "qwen3": SIZES,
    "granitemoe": SIZES | EXPERTS,
    "mixtral": SIZES | EXPERTS,
    "qwen3_moe": SIZES | EXPERTS | {"moe_intermediate_size": 8},
}
WIDE = SIZES | {"hidden_size": 4096}  # Qwen2-VL's default mrope_section is for heads of 128.
VISION = {"vision_config": {"depth": 1}, "image_token_id": 258}
BASES = PLAIN | {"gemma3_text": SIZES, "qwen2_vl": WIDE | VISION}

ORIGINAL = "original_max_position_embeddings"
LINEAR = {"rope_type": "linear", "factor": 3.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "none": {},
    "theta outside": {"rope_theta": 500.0, "rope_parameters": LINEAR},
    "theta in both": {"rope_theta": 500.0, "rope_parameters": LINEAR | {"rope_theta": 70.0}},
    "theta in the scaling": {"rope_theta": 500.0, "rope_scaling": LINEAR | {"rope_theta": 70.0}},
    "scaling beside parameters": {
        "rope_theta": 500.0,
        "rope_scaling": LINEAR,
        "rope_parameters": YARN | {"rope_theta": 70.0},
    },
    "null scaling": {"rope_scaling": None, "rope_parameters": LINEAR},
    "both names of the type": {"rope_scaling": LINEAR | {"type": "yarn"}},
    "yarn, no original length": {"rope_scaling": YARN},
    "yarn, original length outside": {"rope_scaling": YARN, ORIGINAL: 256},
    "yarn, original length in both": {"rope_scaling": YARN | {ORIGINAL: 1024}, ORIGINAL: 256},
    "llama3, original length outside": {"rope_parameters": LLAMA3, ORIGINAL: 256},
    "yarn, null factor": {"rope_scaling": YARN | {"factor": None, ORIGINAL: 512}},
    "yarn, null truncate": {"rope_scaling": YARN | {"truncate": None, "beta_fast": None}},
    "yarn, own amplitude": {"rope_scaling": YARN | {"attention_factor": 0.7}},
    "whole heads": {"partial_rotary_factor": 1.0, "rope_scaling": LINEAR},
}
BY_TYPE = {"full_attention": YARN | {"rope_theta": 900.0}, "sliding_attention": LINEAR}
GEMMA_ROPES = {
    "none": {},
    "older": {"rope_theta": 900.0, "rope_local_base_freq": 70.0, "rope_scaling": LINEAR},
    "by layer type": {"rope_parameters": BY_TYPE, "rope_theta": 5.0, "rope_local_base_freq": 70.0},
    "scaling updates": {"rope_parameters": BY_TYPE, "rope_scaling": {"factor": 2.0}},
    "scaling keeps options": {
        "rope_parameters": {"full_attention": YARN | {ORIGINAL: 256}},
        "rope_scaling": YARN,
    },
    "one layer type": {"rope_parameters": {"sliding_attention": LINEAR, "full_attention": None}},
    "original length outside": {"rope_parameters": BY_TYPE, ORIGINAL: 256},
}


def ours(folder, model_type, fields):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    return read_config(Folder(folder))[1]


def theirs(folder):
    """The language model that transformers builds, with no weights but its rotary frequencies."""
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(folder))
    model = getattr(model, "language_model", model)
    model.rotary_emb = type(model.rotary_emb)(model.config)
    return model


def check_ropes(config, model):
    prefixes = ["full_attention_", "sliding_attention_"] if hasattr(config, "local_rope") else [""]
    for prefix, (rope, rotary_dim) in zip(prefixes, config.ropes, strict=True):
        expected = getattr(model.rotary_emb, f"{prefix}inv_freq")
        torch.testing.assert_close(frequencies(rope, rotary_dim), expected, rtol=1e-5, atol=0)
        scaling = getattr(model.rotary_emb, f"{prefix}attention_scaling")
        assert amplitude(rope) == pytest.approx(scaling)


@pytest.mark.parametrize("form", ROPES)
def test_rotary_frequencies(tmp_path, form):
    for model_type, fields in PLAIN.items():
        scaled = fields | ROPES[form] | {"head_dim": 32}  # Their Mixtral needs it for YaRN.
        check_ropes(ours(tmp_path, model_type, scaled), theirs(tmp_path))
    nested = VISION | {"text_config": WIDE | ROPES[form]}
    check_ropes(ours(tmp_path, "qwen2_vl", nested), theirs(tmp_path))


@pytest.mark.parametrize("form", GEMMA_ROPES)
def test_gemmas_rotary_frequencies(tmp_path, form):
    fields = SIZES | {"sliding_window_pattern": 2} | GEMMA_ROPES[form]
    check_ropes(ours(tmp_path, "gemma3_text", fields), theirs(tmp_path))
    check_ropes(ours(tmp_path, "gemma3", {"text_config": fields}), theirs(tmp_path))


def check_fields(config, model):
    for name, value in config:
        if isinstance(value, int | float) and name != "sliding_window":
            assert value == getattr(model.config, name, value) or name == "head_dim", name
    for index, layer in enumerate(model.layers):
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(model.config, "sliding_window", None))
        assert config.window(index) == window
        assert config.key_width == attention.k_proj.out_features
        assert config.qkv_bias == (attention.q_proj.bias is not None)
    check_ropes(config, model)


@pytest.mark.parametrize("model_type", BASES)
def test_the_defaults_of_every_field(tmp_path, model_type):
    fields = BASES[model_type] | {"sliding_window_pattern": 2, "use_sliding_window": True}
    check_fields(ours(tmp_path, model_type, fields), theirs(tmp_path))


def test_gemma_may_leave_out_every_field(tmp_path):
    check_fields(ours(tmp_path, "gemma3_text", {}), theirs(tmp_path))


def test_null_key_heads_are_as_many_as_the_query_heads(tmp_path):
    fields = WIDE | VISION | {"num_key_value_heads": None}
    check_fields(ours(tmp_path, "qwen2_vl", fields), theirs(tmp_path))


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl"])
def test_fields_beside_text_config_do_not_count(tmp_path, model_type):
    outside = {"rope_theta": 70.0, "rms_norm_eps": 0.5, "sliding_window": 3}
    outside |= {"rope_scaling": {"type": "mrope"}} | (VISION if model_type == "qwen2_vl" else {})
    inside = WIDE | {"sliding_window_pattern": 2, "use_sliding_window": True}
    if model_type == "qwen2_vl":
        inside |= {"rope_parameters": YARN, "max_window_layers": 1}
    check_fields(ours(tmp_path, model_type, outside | {"text_config": inside}), theirs(tmp_path))


def test_a_scaling_that_is_added_keeps_the_models_theta(tmp_path):
    trained = {"rope_type": "default", "rope_theta": 70.0}
    config = ours(tmp_path, "qwen3", SIZES | {"rope_parameters": trained, "rope_scaling": YARN})
    ours(tmp_path, "qwen3", SIZES | {"rope_parameters": trained | YARN})
    check_ropes(config, theirs(tmp_path))


@pytest.mark.parametrize(
    "name", ["swish", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"]
)
def test_other_names_of_an_activation(tmp_path, name):
    from transformers.activations import ACT2FN

    x, same = torch.linspace(-4, 4, 99), {"gelu_tanh": "gelu_pytorch_tanh"}
    read = ours(tmp_path, "llama", SIZES | {"hidden_act": name}).hidden_act
    torch.testing.assert_close(ACT2FN[same.get(read, read)](x), ACT2FN[name](x))


def test_logits_with_the_original_length_at_the_top_level(tmp_path):
    write_checkpoint(tmp_path, rope_scaling=YARN, **{ORIGINAL: 32})
    tokens = random_tokens(70)
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        expected = oracle_logits(load_oracle(tmp_path), tokens)
        torch.testing.assert_close(llm.logits(tokens), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"rope_scaling": BY_TYPE}, r"by layer type \(full_attention, sliding_attention\)"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_scaling": YARN | {"factor": None, ORIGINAL: 0}}, f"{ORIGINAL} is 0"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config is"),
        ({"transformers_weights": "ema.safetensors"}, "transformers_weights is 'ema"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(tmp_path, changes, message):
    forms = [(model_type, fields | changes) for model_type, fields in BASES.items()]
    for model_type, fields in [*forms, ("gemma3", {"text_config": SIZES | changes})]:
        with pytest.raises(ModelError, match=rf"config\.json: .*{message}"):
            ours(tmp_path, model_type, fields)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("qwen3", SIZES | {"rope_parameters": BY_TYPE}, "by layer type"),
        ("gemma3", {"text_config": SIZES, "rope_scaling": YARN}, "must be in text_config"),
        ("qwen2_vl", SIZES | VISION, r"mrope_section \[16, 24, 24\] must add up to 16"),
        ("gemma3", {"text_config": {"quantization_config": {"bits": 4}}}, "already quantised"),
    ],
)
def test_a_setting_that_does_not_fit_its_place_is_refused(tmp_path, model_type, fields, message):
    with pytest.raises(ModelError, match=message):
        ours(tmp_path, model_type, fields)


def test_a_rotary_setting_that_transformers_does_not_know_is_named(tmp_path):
    with pytest.warns(BrazeWarning, match="attn_factor"):
        config = ours(tmp_path, "qwen3", SIZES | {"rope_scaling": YARN | {"attn_factor": 0.9}})
    check_ropes(config, theirs(tmp_path))
