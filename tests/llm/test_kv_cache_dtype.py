"""Which format a model's cache gets, and that the engine's promises hold in each."""

import pytest
import torch

from braze import LLM, BrazeError, SamplingParams, settings
from braze.backends.cpu import target as targets
from braze.backends.cpu.target import TARGETS
from braze.errors import BrazeWarning
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec
from braze.llm.cache.storage import page_bytes
from tests.llm.checkpoints import mean_kl, oracle_logits, prompt_of, random_tokens, write_checkpoint

F16, I16, I8 = torch.float16, torch.int16, torch.int8


def spec(sizes=(64, 64), hidden_size=960, has_plain_keys=True, **options):
    model = {"window": None, "hidden_size": hidden_size, "has_plain_keys": has_plain_keys}
    with settings.override(**options):
        return CacheSpec.attention(1, sizes, torch.device("cpu"), **model)


@pytest.mark.parametrize(
    ("target", "options", "keys"),
    [
        ("avx512-vnni", {}, I8),
        ("avx512-vnni", {"hidden_size": 2048}, I16),
        ("avx512-vnni", {"has_plain_keys": False}, I16),
        ("avx512-vnni", {"quantization": "none"}, F16),
        ("avx512-vnni", {"kv_cache_dtype": "float16"}, F16),
        ("avx512-vnni", {"sizes": (64, 40)}, F16),
        ("avx512-vnni", {"backend": "reference"}, F16),
        ("avx2", {}, I16),
        ("neon", {}, I8),
        ("neon", {"has_plain_keys": False}, F16),
        ("generic", {}, F16),
        ("generic", {"kv_cache_dtype": "int8", "hidden_size": 2048, "quantization": "none"}, I8),
        ("generic", {"kv_cache_dtype": "int8", "has_plain_keys": False}, I16),
    ],
)
def test_the_choice_of_format(monkeypatch, target, options, keys):
    monkeypatch.setattr(targets, "_named", lambda _: TARGETS[target])
    chosen = spec(**options)
    assert chosen.dtypes == (keys, F16 if keys == F16 else I8)
    if "sizes" not in options:
        assert sum(page_bytes([chosen]).values()) == PAGE_SIZE * {I8: 136, I16: 200, F16: 256}[keys]


def test_asking_for_integers_that_cannot_be_had_warns(monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())
    with pytest.warns(BrazeWarning, match="keeps floats"):
        assert spec(sizes=(40, 40), kv_cache_dtype="int8").dtypes == (F16, F16)


def test_an_unknown_format_is_refused(folder):
    with pytest.raises(BrazeError, match=r"kv_cache_dtype.*int8"):
        LLM(folder, kv_cache_dtype="fp8")


def key_dtypes(llm):
    return {tensors[0].dtype for _, tensors in llm.engine._runner._caches}


def test_a_key_bias_gets_sixteen_bits(tmp_path):
    folder = write_checkpoint(tmp_path, attention_bias=True)
    with LLM(folder, quantization="none", kv_cache_dtype="int8", device="cpu") as llm:
        assert key_dtypes(llm) == {I16}


def test_an_int8_cache_is_close_and_repeats_to_the_bit(folder, oracle):
    options = {"quantization": "none", "device": "cpu", "enable_prefix_caching": False}
    with LLM(folder, kv_cache_dtype="int8", **options) as llm:
        assert key_dtypes(llm) == {I8}
        tokens = random_tokens(300)
        assert 1e-6 < mean_kl(oracle_logits(oracle, tokens), llm.logits(tokens)) < 0.002

        prompts = [prompt_of(count, seed=count) for count in (1, 250, 40)]
        params = SamplingParams(max_tokens=9, seed=0, ignore_eos=True, logprobs=1)
        together = llm.generate(prompts, params)
        assert together == [llm.generate(each, params)[0] for each in prompts]
        answer = together[1].outputs[0]
        tokens = [*prompts[1]["prompt_token_ids"], *answer.token_ids[:-1]]
        [prefilled] = llm.generate(
            {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, logprobs=1, temperature=0)
        )
        [(best, expected)] = prefilled.outputs[0].logprobs[0].items()
        assert answer.logprobs[-1][best].logprob == expected.logprob
