"""What is particular to the newer dense families and Gemma 4, beyond the test that each passes."""

import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams, ops
from braze.errors import ModelError
from tests.llm.checkpoints import mean_kl, oracle_logits, prompt_of, random_tokens
from tests.llm.families import write_family
from tests.llm.families_dense import DENSE, FULL, ORIGINAL, SLIDING
from tests.llm.test_config import check_ropes, ours, theirs

EXACT = {"quantization": "none", "device": "cpu"}
TOKENS = random_tokens(70)


def sizes(hidden, inner, layers, heads, key_heads, context):
    return {
        "vocab_size": 262_144,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": context,
    }


def longrope(pairs, name="longrope"):
    factors = [1 + pair / 7 for pair in range(pairs)]
    return {"type": name, "short_factor": factors, "long_factor": [each**2 for each in factors]}


YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1}
MINISTRAL_ROPE = YARN | {"type": "yarn", "factor": 16.0, ORIGINAL: 16_384, "rope_theta": 1e6}
MINISTRAL_ROPE |= {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA = {"model_type": "gemma4_text", "global_head_dim": 512, "final_logit_softcapping": 30.0}
E2B = GEMMA | sizes(1536, 6144, 35, 8, 1, 131_072) | {"layer_types": ([SLIDING] * 4 + [FULL]) * 7}
E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "num_experts": None}
A4B = GEMMA | sizes(2816, 2112, 6, 16, 8, 262_144) | {"use_bidirectional_attention": "vision"}
A4B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
A4B |= {"moe_intermediate_size": 704, "sliding_window": 1024}
# The forms in which releases give their settings. Most have fewer layers here.
RELEASED = {
    "Phi-3-mini-4k": ("phi3", sizes(3072, 8192, 2, 32, 32, 4096) | {"sliding_window": 2047}),
    "Phi-3-mini-128k": (
        "phi3",
        sizes(3072, 8192, 2, 32, 32, 131_072) | {"rope_scaling": longrope(48, "su")},
    ),
    "Phi-4-mini": (
        "phi3",
        sizes(3072, 8192, 2, 24, 8, 131_072)
        | {"rope_scaling": longrope(48), "partial_rotary_factor": 0.75, ORIGINAL: 4096},
    ),
    "SmolLM3": ("smollm3", sizes(2048, 11008, 4, 16, 4, 65_536)),
    "Olmo-3": (
        "olmo3",
        sizes(4096, 11008, 4, 32, 32, 65_536)
        | {"rope_theta": 500_000}
        | {"rope_scaling": YARN | {"factor": 8.0, ORIGINAL: 8192, "attention_factor": 1.2079}},
    ),
    "Ministral-3": (
        "mistral3",
        {
            "text_config": sizes(3072, 9216, 2, 32, 8, 262_144)
            | {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE}
        },
    ),
    "Ministral-3, by default": ("ministral3", sizes(3072, 9216, 2, 32, 8, 262_144)),
    "Gemma-4-E2B": ("gemma4", {"text_config": E2B}),
    "Gemma-4-26B-A4B": ("gemma4", {"text_config": A4B}),
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_configs_mean_what_they_do_to_transformers(tmp_path, name):
    with warnings.catch_warnings(action="error"):
        config = ours(tmp_path, *RELEASED[name])
    model = theirs(tmp_path)
    check_ropes(config, model)
    assert config.rms_norm_eps == model.config.rms_norm_eps
    for index, layer in enumerate(model.layers):
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", model.config.sliding_window)
        assert config.window(index) == window
        assert config.has_rope(index) == getattr(attention, "use_rope", True)
        matrices = [each.numel() for each in attention.parameters() if each.ndim == 2]
        assert sum(config.mixer_weights(index)) == sum(matrices)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Phi-4-mini", {"rope_scaling": longrope(64)}, "short_factor must have 48 numbers"),
        ("Phi-4-mini", {"rope_scaling": {"type": "longrope"}}, "needs a short_factor"),
        ("Phi-4-mini", {"lm_head_bias": True}, "lm_head_bias is True"),
        ("Phi-3-mini-4k", {"partial_rotary_factor": 0.1}, "even head_dim . partial_rotary_factor"),
        ("SmolLM3", {"no_rope_layers": [1, 0]}, "each of 4 layers"),
        ("Olmo-3", {"partial_rotary_factor": 0.5}, "rotates the whole of each head"),
        ("Ministral-3", {"model_type": "mistral4"}, "model_type is 'mistral4'"),
        ("Gemma-4-E2B", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma-4-E2B", {"num_kv_shared_layers": 32}, "no keys to share"),
        ("Gemma-4-E2B", {"num_kv_shared_layers": 99}, "no keys to share"),
        ("Gemma-4-E2B", {"vocab_size_per_layer_input": 9}, "at least vocab_size"),
        ("Gemma-4-E2B", {"per_layer_config": {"4": {"head_dim": 64}}}, "per_layer_config may"),
        ("Gemma-4-E2B", {"per_layer_config": {"4": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("Gemma-4-26B-A4B", {"top_k_experts": 129}, "at most num_experts"),
        ("Gemma-4-26B-A4B", {"num_global_key_value_heads": 3}, "multiple of the global key"),
    ],
)
def test_a_bad_config(tmp_path, name, changes, message):
    model_type, fields = RELEASED[name]
    nested = fields.get("text_config")
    with pytest.raises(ModelError, match=message):
        ours(
            tmp_path, model_type, {"text_config": nested | changes} if nested else fields | changes
        )


def test_longrope_follows_max_model_len_and_never_a_sequences_length(tmp_path):
    model_type, fields = DENSE["phi3"]
    oracle = write_family(tmp_path, "phi3", {"phi3": (model_type, fields | {ORIGINAL: 40})})
    short, long = oracle_logits(oracle, TOKENS[:40]), oracle_logits(oracle, TOKENS)
    assert (short - long[:40]).abs().max() > 0.2
    with LLM(tmp_path, **EXACT) as llm:
        assert llm.max_model_len == 40
        torch.testing.assert_close(llm.logits(TOKENS[:40]), short, atol=0.01, rtol=0)
    with LLM(tmp_path, max_model_len=70, **EXACT) as llm:
        torch.testing.assert_close(llm.logits(TOKENS), long, atol=0.01, rtol=0)
        assert llm.logits(TOKENS[:9]).equal(llm.logits(TOKENS)[:9])


def test_gemma4_with_each_expert_stored_on_its_own(tmp_path):
    expected = oracle_logits(write_family(tmp_path, "gemma4, experts", DENSE), TOKENS)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [each for each in tensors if ".experts." in each]:
        block, parts = name.removesuffix("_proj").rsplit(".", 1)
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(
                parts.split("_"), matrix.chunk(parts.count("_") + 1), strict=True
            ):
                tensors[f"{block}.{expert}.{part}_proj.weight"] = rows
    save_file({name: x.clone() for name, x in tensors.items()}, tmp_path / "model.safetensors")
    with LLM(tmp_path, **EXACT) as llm:
        torch.testing.assert_close(llm.logits(TOKENS), expected, atol=0.01, rtol=0)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As released: with weights for the keys that a layer does not compute."""
    folder = tmp_path_factory.mktemp("gemma")
    oracle = write_family(folder, "gemma4, per-layer inputs", DENSE)
    unused = {f"model.layers.4.self_attn.{x}.weight": torch.ones(3) for x in ("v_proj", "k_norm")}
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors | unused, folder / "model.safetensors")
    with warnings.catch_warnings(action="error"):
        llm = LLM(folder, quantization="int8", device="cpu", enable_prefix_caching=False)
    with llm:
        yield llm, oracle


def test_quantized_gemma4_is_close(gemma):
    llm, oracle = gemma
    assert 1e-8 < mean_kl(oracle_logits(oracle, TOKENS), llm.logits(TOKENS)) < 0.002


def test_gemma4_alone_equals_batched_to_the_bit(gemma):
    llm, prompts = gemma[0], [prompt_of(count, seed=count) for count in (1, 530, 33, 300)]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=1)
    assert llm.generate(prompts, params) == [llm.generate(one, params)[0] for one in prompts]


def test_layers_that_share_a_cache_compute_only_a_prompts_last_token(gemma, monkeypatch):
    attend, rows = ops.paged_attention, []
    monkeypatch.setattr(
        ops,
        "paged_attention",
        lambda x, *rest, **more: rows.append(len(x)) or attend(x, *rest, **more),
    )
    gemma[0].generate(prompt_of(23), SamplingParams(max_tokens=1))
    assert rows == [23, 23, 23, 1, 1]


def test_a_step_of_gemma4_is_one_native_call(gemma):
    llm = gemma[0]
    llm.generate(prompt_of(3), SamplingParams(max_tokens=3, ignore_eos=True))
    graphs = llm.engine._runner._graphs.values()
    assert graphs
    assert all(len(graph._segments) == 1 for graph in graphs)
