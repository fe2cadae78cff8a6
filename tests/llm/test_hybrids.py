"""The hybrids' released forms and refusals. tests/distributed takes each through the engine."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams, runtime
from braze.backends.cpu.target import current_target
from braze.errors import ModelError
from braze.llm import models
from braze.llm.cache import sizing
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.sources.source import Folder
from tests.llm.adapters import peft_logits, write_adapter
from tests.llm.checkpoints import edit_json, mean_kl, oracle_logits, prompt_of
from tests.llm.families import write_family
from tests.llm.families_hybrid import GRANITE_DENSE, HYBRIDS, QWEN, remember, without
from tests.llm.reply_formats import call, family
from tests.llm.test_families import TOKENS, check


def read_config(folder, name, **changes):
    model_type, fields, *_ = HYBRIDS[name]
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | fields | changes))
    return models.read_config(Folder(folder))[1]


def test_qwen_as_released(tmp_path, dictate):
    """Its experts are stacked, and it holds a vision tower and a layer that drafts tokens."""
    oracle = write_family(tmp_path, "qwen3_5_moe, multimodal", HYBRIDS, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    save_file(tensors | {"mtp.fc.weight": torch.ones(96, 192)}, tmp_path / "with mtp")
    (tmp_path / "with mtp").replace(tmp_path / "model.safetensors")
    fields = json.loads((tmp_path / "config.json").read_text())["text_config"]
    fields |= {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    fields |= {"layer_types": None, "full_attention_interval": 2, "mamba_ssm_dtype": "float32"}
    edit_json(tmp_path / "config.json", text_config=fields)
    check(tmp_path, oracle, dictate)


def test_lfm2_as_released(tmp_path, dictate):
    oracle = write_family(tmp_path, "lfm2", HYBRIDS)
    older = {"block_ff_dim": 160, "intermediate_size": None, "block_use_swiglu": True}
    older |= {"full_attn_idxs": [1], "layer_types": None, "tie_word_embeddings": None}
    edit_json(tmp_path / "config.json", **older, rope_parameters=None, rope_theta=500.0)
    check(tmp_path, oracle, dictate)


def test_granite_as_released(tmp_path, dictate):
    oracle = write_family(tmp_path, "granitemoehybrid", HYBRIDS)
    older = {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
    older |= {"normalization_function": "rmsnorm", "time_step_limit": None}
    edit_json(tmp_path / "config.json", **older)
    check(tmp_path, oracle, dictate)


def test_a_model_with_no_attention(tmp_path, dictate):
    fields = without(GRANITE_DENSE, "layer_types") | {"use_cache": False}  # Theirs needs attention.
    cases = {"mamba": ("granitemoehybrid", fields, remember)}
    check(tmp_path, write_family(tmp_path, "mamba", cases), dictate)


def test_a_chat_goes_on_from_where_qwens_template_drops_the_reasoning(tmp_path):
    qwen = family("qwen3.5").oracle
    fields = QWEN | {"vocab_size": len(qwen), "max_position_embeddings": 4096}
    write_family(tmp_path, "qwen", {"qwen": ("qwen3_5_text", fields, remember)})
    qwen.save_pretrained(tmp_path)
    params = SamplingParams(max_tokens=70, seed=0, ignore_eos=True, logprobs=1)
    thought = {"role": "assistant", "reasoning": "Let me see. " * 5}
    answer = thought | {"content": "Noon."}
    step = [
        thought | {"content": "", "tool_calls": [call("clock", {}, "a")]},
        {"role": "tool", "tool_call_id": "a", "content": "12:00"},
    ]
    asked = [{"role": "user", "content": "What is the time? " * 9}]
    chats = [asked, [*asked, answer, *asked]]
    chats += [chats[1] + step * count for count in range(1, 13)]
    chats.append([*chats[-1], answer, *asked])

    options = {"quantization": "none", "device": "cpu", "kv_cache_tokens": 4096}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "_WANTED_STATES", [8])
        llm = LLM(tmp_path, **options)
    results = [llm.chat(each, params)[0] for each in chats]
    for before, after in pairwise(results):
        pairs = list(zip(before.prompt_token_ids, after.prompt_token_ids, strict=False))
        common = next((n for n, (x, y) in enumerate(pairs) if x != y), len(pairs))
        assert common - after.num_cached_tokens <= PAGE_SIZE
    assert common < len(results[1].prompt_token_ids)  # The last one dropped all those thoughts.
    assert LLM(tmp_path, **options).chat(chats[-1], params) == results[-1:]


def test_an_adapter_reaches_each_part_of_a_fused_projection(tmp_path):
    base = write_family(tmp_path, "qwen3_5", HYBRIDS)
    lora = write_adapter(tmp_path / "lora", base, lora_alpha=2)
    with LLM(tmp_path, quantization="none") as llm:
        actual = llm.logits(TOKENS, lora_request=lora).cpu()
    torch.testing.assert_close(actual, peft_logits(base, lora, TOKENS), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("stated", "adjusts", "width"),
    [(6656, True, 4608), (10240, True, 6912), (12288, True, 8192), (10752, False, 10752)],
)
def test_the_mlp_widths_of_lfm2_from_350m_to_2600m(tmp_path, stated, adjusts, width):
    fields = {"block_ff_dim": stated, "block_auto_adjust_ff_dim": adjusts}
    fields |= {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0}
    assert read_config(tmp_path, "lfm2", **fields).mlp_width == width


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granitemoehybrid, dense"])
def test_quantised_it_is_close_and_alone_equals_batched_to_the_bit(tmp_path, name):
    oracle = write_family(tmp_path, name, HYBRIDS)
    prompts = [prompt_of(count, seed=count) for count in (1, 530, 33)]
    params = SamplingParams(max_tokens=4, seed=0, ignore_eos=True, logprobs=1)
    with LLM(tmp_path, quantization="int8", device="cpu", enable_prefix_caching=False) as llm:
        compiled = runtime.compile_count()
        # That is what plain int8 rounding of transformers' layers costs the worst of these.
        # Without VNNI, codes have half a bit less, which doubles the squared error.
        limit = 0.005 * (2 if current_target().dot.narrow else 1)
        assert 1e-7 < mean_kl(oracle_logits(oracle, TOKENS), llm.logits(TOKENS)) < limit
        assert llm.generate(prompts, params) == [llm.generate(one, params)[0] for one in prompts]
        assert runtime.compile_count() == compiled
        linears = [each for each in oracle.modules() if isinstance(each, torch.nn.Linear)]
        assert llm.config.prefill_operations(1) == 2 * sum(x.weight.numel() for x in linears)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "a multiple of linear_num_key_heads"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "is 'sliding_attention'"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc is False"),
        ("lfm2", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types lists 1 layers"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "is 'alibi'"),
        ("granitemoehybrid", {"mamba_d_head": 32}, r"must be mamba_expand \* hidden_size"),
        ("granitemoehybrid", {"mamba_n_groups": 4}, "a multiple of mamba_n_groups"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit must run"),
        ("granitemoehybrid", {"num_experts_per_tok": 0}, "at least 1 where there are experts"),
    ],
)
def test_a_config_that_cannot_be_honoured(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        read_config(tmp_path, name, **changes)
