"""After an `LLM` has loaded, no request makes Triton compile."""

import pytest

import braze
from braze import settings
from braze.backends.base import Backend
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import load_oracle, prompt_of, random_tokens, write_checkpoint
from tests.llm.families import FAMILIES, write_family
from tests.llm.families_dense import DENSE
from tests.llm.families_experts import EXPERT_FAMILIES
from tests.llm.families_hybrid import HYBRIDS
from tests.llm.small_models import write_small_model
from tests.pooling.models import write_transformer

absent_gpu = pytest.importorskip("tests.triton.absent_gpu")
slow = pytest.mark.slow
ALL_FAMILIES = FAMILIES | DENSE | EXPERT_FAMILIES | HYBRIDS
OPTIONS = [
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "logprobs": 2},
    {"repetition_penalty": 1.2, "allowed_token_ids": [0, 1]},
    {"logit_bias": {3: 1.0}},
    {"presence_penalty": 0.5, "min_tokens": 1},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def loras(folder, tmp_path_factory):
    base, root = load_oracle(folder), tmp_path_factory.mktemp("adapters")
    narrow = write_adapter(root / "narrow", base, r=1, target_modules=["v_proj"])
    return [narrow, write_adapter(root / "wide", base, r=16)]


def varied_requests(llm, lora):
    def generate(lengths, new=2, **options):
        prompts = [prompt_of(min(n, llm.max_model_len - new), n) for n in lengths]
        each = [OPTIONS[n % len(OPTIONS)] | options for n in range(len(lengths))]
        params = [braze.SamplingParams(max_tokens=new, ignore_eos=True, **x) for x in each]
        llm.generate(prompts, params, lora_request=lora)

    for length in (1, 5, 16, 33, 200, 700):
        generate([length])
    for sequences in (2, 16, 64):
        generate([1] * sequences, new=3)
    generate([300, 3, 17, 1, 48])
    generate([150], prompt_logprobs=1)
    generate([9], new=12)
    llm.logits(random_tokens(min(17, llm.max_model_len)), lora_request=lora)


def compiled_by_requests(model, loras=(), requests=varied_requests, **options):
    """Each new specialisation, by how it differs from the nearest one of the warm-up."""
    seen = set()
    with (
        absent_gpu.launching_for(
            "sm_89", lambda launch: seen.add(frozenset(launch.specialization.items()))
        ),
        braze.LLM(model, **options) as llm,
    ):
        warm = seen.copy()
        for lora in (None, *loras):
            requests(llm, lora)
    assert len(warm) > 8
    return [
        (dict(new)["kernel"], min((sorted(new - old) for old in warm), key=len))
        for new in seen - warm
    ]


def test_sampling_options_adapters_drafts_and_prompts_of_any_length(folder, loras):
    drafts = {"method": "ngram"}
    assert compiled_by_requests(folder, loras, speculative_config=drafts) == []


def test_the_count_sees_kernels_that_the_warm_up_leaves_out(folder, monkeypatch):
    monkeypatch.setattr(absent_gpu.backend.TritonBackend, "warm_up_rows", lambda self, most: [])
    missed = compiled_by_requests(folder, requests=lambda llm, _: llm.logits(random_tokens(40)))
    assert {name for name, _ in missed} == {"linear", "attend"}


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "none"},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        {"max_model_len": 20},
        {"kv_cache_tokens": 64},
    ],
    ids=str,
)
def test_other_options(folder, loras, options):
    assert compiled_by_requests(folder, loras, **options) == []


@slow
def test_a_draft_model(folder, tmp_path):
    draft = write_checkpoint(tmp_path, hidden_size=48, num_hidden_layers=1)
    assert compiled_by_requests(folder, speculative_config={"model": draft}) == []


@slow
def test_other_thresholds(tmp_path):
    write_family(tmp_path, "mixtral")
    with settings.override(gemv_threshold=3, moe_static_max_tokens=9):
        assert compiled_by_requests(tmp_path) == []


@slow
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family(tmp_path, family):
    write_family(tmp_path, family, ALL_FAMILIES)
    assert compiled_by_requests(tmp_path) == []


@slow
def test_an_mtp_head(tmp_path):
    from tests.llm.test_speculation_mtp import write_with_head

    write_with_head(tmp_path, "deepseek_v3")
    assert compiled_by_requests(tmp_path, speculative_config={"method": "mtp"}) == []


@pytest.mark.parametrize("model_type", ["bert", pytest.param("qwen3", marks=slow)])
def test_embeddings(tmp_path, model_type):
    def requests(llm, _):
        for lengths in ([1], [20], [40] * 3, [3] * 99, [600], [1100], [1700]):
            llm.embed([prompt_of(each) for each in lengths])

    write_transformer(tmp_path, model_type, max_position_embeddings=2048, vocab_size=300)
    options = {"runner": "pooling", "max_model_len": 2048}
    options["pooler_config"] = {"pooling_type": "CLS" if model_type == "bert" else "LAST"}
    assert compiled_by_requests(tmp_path, requests=requests, **options) == []


def test_the_warm_up_changes_no_answer(folder, loras, monkeypatch):
    """On the CPU's kernels, which are told here that they need one."""

    def answers():
        with braze.LLM(folder, quantization="none", device="cpu", kv_cache_tokens=256) as llm:
            params = braze.SamplingParams(max_tokens=4, seed=1, logprobs=1)
            results = llm.generate([prompt_of(40)] * 2, params, lora_request=[None, loras[1]])
            return [(each.num_cached_tokens, each.outputs) for each in results]

    expected = answers()
    monkeypatch.setattr(Backend, "warm_up_rows", lambda self, most: [1, 32, most])
    assert answers() == expected


@slow
@pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")
@pytest.mark.parametrize("model_type", ["gpt_neox", "bloom"])  # Paged, and with its own cache.
def test_the_warm_up_changes_no_answer_through_transformers(tmp_path, monkeypatch, model_type):
    write_small_model(tmp_path, model_type)
    options = {"model_impl": "transformers", "quantization": "none", "kv_cache_tokens": 128}

    def answers():
        with braze.LLM(tmp_path, device="cpu", **options) as llm:
            params = braze.SamplingParams(max_tokens=4, seed=1, logprobs=1)
            return [each.outputs for each in llm.generate([prompt_of(9), prompt_of(40)], params)]

    expected = answers()
    monkeypatch.setattr(Backend, "warm_up_rows", lambda self, most: [1, 32, most])
    assert answers() == expected
