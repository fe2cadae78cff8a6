"""gpt-oss, DeepSeek-V3 and GLM in the forms in which they are released."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams
from braze.errors import ModelError
from braze.llm import models
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.sources.source import Folder
from braze.runtime.graph import HostStep
from tests.llm.checkpoints import edit_json, mean_kl, oracle_logits, prompt_of, random_tokens
from tests.llm.families import write_family
from tests.llm.families_experts import EXPERT_FAMILIES

TOKENS = random_tokens(70)


def write(folder, name, **changes):
    model_type, fields, adjust = EXPERT_FAMILIES[name]
    return write_family(folder, name, {name: (model_type, fields | changes, adjust)})


def write_mxfp4(folder):
    """Every expert is chosen, so that no rounding chooses another."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    oracle = write(folder, "gpt_oss", intermediate_size=96, num_experts_per_tok=5)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        groups = count, outputs, inputs // 32
        blocks = torch.randint(256, (*groups, 16), generator=generator).byte()
        scales = torch.randint(121, 124, groups, generator=generator).byte()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        oracle.get_parameter(name).copy_(
            convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        )
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return oracle


def write_fp8(folder):
    """With the config's older form, a layer for multi-token prediction, and ragged blocks."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    write(folder, "deepseek_v3", num_experts_per_tok=8, topk_group=4)
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(0)
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    stored = dict(floats)
    for name in [name for name in floats if "_proj" in name]:
        rows, columns = floats[name].shape
        grid = (rows + 31) // 32, (columns + 31) // 32
        scales = (0.5 + torch.rand(grid, generator=generator)) / 40
        padded = torch.zeros(grid[0] * 32, grid[1] * 32)
        padded[:rows, :columns] = floats[name] * 40
        codes = padded.to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        floats[name] = values[:rows, :columns].contiguous()
        stored |= {name: codes[:rows, :columns].contiguous(), f"{name}_scale_inv": scales}
    save_file(floats, path, {"format": "pt"})
    oracle = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    last = {name: tensor for name, tensor in stored.items() if name.startswith("model.layers.1.")}
    stored |= {name.replace(".1.", ".2.", 1): tensor.clone() for name, tensor in last.items()}
    path.unlink()  # The oracle may have mapped it.
    save_file(stored | {"model.layers.2.eh_proj.weight": torch.ones(96, 192)}, path)
    fields = json.loads((folder / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    del fields["head_dim"], fields["rope_interleave"]
    fields |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type")} | rope,
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [32, 32],
        },
    }
    (folder / "config.json").write_text(json.dumps(fields))
    return oracle


@pytest.mark.parametrize(("write_codes", "format"), [(write_mxfp4, "mxfp4"), (write_fp8, "fp8")])
def test_a_released_scheme_keeps_its_codes(tmp_path, write_codes, format):
    expected = oracle_logits(write_codes(tmp_path), TOKENS)
    with warnings.catch_warnings(action="error"), LLM(tmp_path, device="cpu") as llm:
        assert mean_kl(expected, llm.logits(TOKENS)) < 0.002
        block = llm.engine._runner._model.layers[-1].mlp
        experts = getattr(block, "routed", block).experts
        assert {experts.gate_up.format.name.lower(), experts.down.format.name.lower()} == {format}
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        torch.testing.assert_close(llm.logits(TOKENS), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_steps_are_native_and_alone_equals_batched_to_the_bit(tmp_path, monkeypatch, name):
    write(tmp_path, name)
    monkeypatch.setattr(HostStep, "run", None)
    prompts = [prompt_of(count, seed=count) for count in (1, 530, 33, 300)]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=1)
    with LLM(tmp_path, quantization="none", device="cpu", enable_prefix_caching=False) as llm:
        assert llm.generate(prompts, params) == [llm.generate(one, params)[0] for one in prompts]
        if name == "deepseek_v3":  # A token's latent and rotary key, once for all heads.
            assert llm.engine._runner._model.cache_specs[0].shapes == ((1, 40 + 16, PAGE_SIZE),)


def config_of(folder, name, **changes):
    model_type, fields, _ = EXPERT_FAMILIES[name]
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | fields | changes))
    return models.read_config(Folder(folder))[1]


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "glm4_moe"])
def test_defaults_are_those_of_transformers(tmp_path, name):
    from transformers import AutoConfig

    theirs = AutoConfig.for_model(name, hidden_size=6144)  # GLM's default gives odd heads.
    kind = type(config_of(tmp_path, name))
    required = [field for field, info in kind.model_fields.items() if info.is_required()]
    sizes = {"num_experts": theirs.num_local_experts} | vars(theirs)
    ours = kind.model_validate({field: sizes[field] for field in required if field != "rope"})
    expected = {field: sizes[field] for field in kind.model_fields.keys() & sizes.keys()}
    expected.pop("layer_types", None)
    if name == "deepseek_v3":
        del expected["num_key_value_heads"]
    assert {field: getattr(ours, field) for field in expected} == expected
    assert {
        key: getattr(ours.rope, key) for key in theirs.rope_parameters
    } == theirs.rope_parameters


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"qk_rope_head_dim": 15}, "even"),
        ("glm4_moe", {"n_group": 3}, "equal groups"),
        ("glm4_moe", {"topk_group": 1}, "at most the 2 experts"),
    ],
)
def test_a_bad_config(tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        config_of(tmp_path, name, **changes)
