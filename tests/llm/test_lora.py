"""LoRA adapters against PEFT, and what they may not change."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from braze import LLM, SamplingParams
from braze.llm.engine import adapters as loaded
from braze.llm.sources import adapter_cache
from braze.runtime import LaunchGraph
from braze.runtime.graph import HostStep, profile
from tests.llm.adapters import peft_logits, write_adapter
from tests.llm.checkpoints import (
    load_oracle,
    mean_kl,
    oracle_logits,
    prompt_of,
    random_tokens,
    write_checkpoint,
)
from tests.llm.families import write_family

TOKENS = random_tokens(41)
PARAMS = SamplingParams(max_tokens=7, seed=0, ignore_eos=True, logprobs=2)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def loras(tmp_path_factory, oracle):
    """They differ in their ranks and their layers, but have one name and one id."""
    options = [{}, {"r": 19, "target_modules": ["v_proj", "up_proj"]}, {"r": 1}, {"r": 8}]
    return [
        write_adapter(tmp_path_factory.mktemp("lora"), oracle, seed=seed, **each)
        for seed, each in enumerate(options)
    ]


@pytest.fixture
def room_for_two(monkeypatch, llm, loras):
    room = llm.load_adapter(loras[0]).nbytes + llm.load_adapter(loras[1]).nbytes
    for module in (loaded, adapter_cache):
        monkeypatch.setattr(module, "ADAPTER_BYTES", room)


def completions(llm, prompts, lora, params=PARAMS):
    return [each.outputs for each in llm.generate(prompts, params, lora_request=lora)]


def assert_agrees(llm, base, lora):
    expected = peft_logits(base, lora, TOKENS)
    change = (expected - oracle_logits(base, TOKENS)).norm()
    # What is left is the rounding of the KV cache to float16.
    assert (llm.logits(TOKENS, lora_request=lora) - expected).norm() < change / 100


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "r": 70, "dtype": torch.bfloat16},
        {
            "rank_pattern": {"0.mlp.gate_proj": 9, "^model.layers.1.*_proj": 2, "q_proj": 3},
            "alpha_pattern": {"k_proj|down_proj": 2, "layers.1.mlp.up_proj": 0},
            "use_rslora": True,
        },
        {"target_modules": ["gate_proj", "k_proj"], "layers_to_transform": 1},
        {"target_modules": r".*\.(up|o)_proj", "exclude_modules": ["0.self_attn.o_proj"]},
        {"init_lora_weights": "orthogonal", "r": 4, "lora_dropout": 0.5, "bias": "lora_only"},
    ],
    ids=", ".join,
)
def test_logits_agree_with_peft(llm, oracle, tmp_path, options):
    assert_agrees(llm, oracle, write_adapter(tmp_path, oracle, **options))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen2", "all-linear"),
        ("gemma3, multimodal", r".*language.*_proj"),
        ("granitemoe", ATTENTION),
    ],
)
def test_families_with_biases_norms_and_scales(tmp_path, name, targets):
    base = write_family(tmp_path / "model", name)
    with LLM(tmp_path / "model", quantization="none", device="cpu") as llm:
        assert_agrees(llm, base, write_adapter(tmp_path / "lora", base, target_modules=targets))


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_row_has_the_same_bits_in_any_batch(tmp_path, loras, quantization):
    folder = write_checkpoint(tmp_path, attention_bias=True)
    options = {"quantization": quantization, "device": "cpu", "enable_prefix_caching": False}
    prompts = [prompt_of(size, size) for size in (3, 530, 1, 38, 9, 2, 17)]
    mixed = [None, loras[0], loras[1], None, loras[0], loras[2], loras[1]]
    with LLM(folder, **options, kv_cache_tokens=640) as llm:
        base = completions(llm, prompts, None)
        alone = [completions(llm, *pair)[0] for pair in zip(prompts, mixed, strict=True)]
        assert [a == b for a, b in zip(alone, base, strict=True)] == [not each for each in mixed]
        assert completions(llm, prompts, mixed) == alone
        assert completions(llm, prompts, None) == base

        oracle = load_oracle(folder)
        expected = peft_logits(oracle, loras[0], TOKENS)
        error = mean_kl(expected, llm.logits(TOKENS, lora_request=loras[0]))
        assert error < mean_kl(expected, llm.logits(TOKENS)) / 10


def test_decoding_chat_and_streams_use_the_adapter(llm, oracle, loras):
    params = SamplingParams(max_tokens=9, temperature=0, ignore_eos=True)
    messages = [{"role": "user", "content": "Hi"}]
    [result] = llm.chat(messages, params, lora_request=loras[0])
    tokens = list(result.outputs[0].token_ids)
    logits = peft_logits(oracle, loras[0], result.prompt_token_ids + tokens)
    assert logits[-10:-1].argmax(1).tolist() == tokens
    assert "".join(llm.stream(messages, params, lora_request=loras[0])) == result.outputs[0].text


def test_a_decode_step_is_one_native_replay(llm, loras, monkeypatch):
    monkeypatch.setattr(llm.engine.scheduler, "speculator", None)
    prompts, replay, seen = ["Hi"] * 3, LaunchGraph.replay, []
    completions(llm, prompts, [loras[1], loras[0], None])
    monkeypatch.setattr(LaunchGraph, "replay", lambda graph: seen.append(replay(graph)))
    monkeypatch.setattr(HostStep, "run", None)
    completions(llm, prompts, [None, loras[1], loras[0]])
    assert len(seen) == 6


def test_a_step_without_adapters_runs_nothing_for_them(llm, loras):
    for lora in (loras[0], None):
        with profile() as times:
            completions(llm, "Hi", lora)
        assert ("lora_update" in times) == bool(lora)


def test_prefixes_are_shared_by_contents_alone(llm, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_cache, "_SETTLED_NANOSECONDS", -1)
    prompt = prompt_of(100, seed=13)
    first, copy = (write_adapter(tmp_path / name, oracle, seed=40) for name in "ab")

    def run(lora):
        [result] = llm.generate(prompt, PARAMS, lora_request=lora)
        return result.num_cached_tokens > 0, result.outputs

    assert [run(each)[0] for each in (None, first, copy, None)] == [False, False, True, True]
    for change in ({"seed": 41}, {"seed": 41, "lora_alpha": 8}):
        write_adapter(first.lora_path, oracle, **change)
        is_cached, outputs = run(first)
        assert not is_cached
        assert outputs != run(copy)[1]
        assert_agrees(llm, oracle, first)


def test_files_are_read_again_until_their_times_can_be_trusted(llm, loras, monkeypatch):
    read, reads = adapter_cache.read_adapter, []
    monkeypatch.setattr(adapter_cache, "read_adapter", lambda *a: reads.append(1) or read(*a))
    os.utime(loras[2].lora_path / "adapter_config.json")
    for settled, expected in ((10**12, 2), (-1, 3)):
        monkeypatch.setattr(adapter_cache, "_SETTLED_NANOSECONDS", settled)
        assert llm.load_adapter(loras[2]) is llm.load_adapter(loras[2])
        assert len(reads) == expected


def test_the_least_recently_used_go_but_none_in_use(folder, llm, loras, room_for_two, plans):
    expected = [completions(llm, "Hi", each)[0] for each in loras]
    with LLM(folder, quantization="none", device="cpu") as fresh:
        plans.clear()
        held = {}
        for index in (0, 1, 0, 2, 0, 1, 3, 2):
            assert completions(fresh, "Hi", loras[index]) == [expected[index]]
            held[index] = weakref.ref(fresh.load_adapter(loras[index]))
        changes = [plan.adapters for plan in plans if plan.adapters]
        assert [len(each.kept) for each in changes] == [0, 1, 1, 1, 0, 1]
        gc.collect()
        assert [index for index in sorted(held) if held[index]()] == [2, 3]

        stream = fresh.stream("Hi", PARAMS, lora_request=loras[3])
        start = next(stream)
        assert completions(fresh, "Hi", loras[1], SamplingParams(max_tokens=1))
        assert start + "".join(stream) == expected[3][0].text
        assert completions(fresh, ["Hi"] * 4, loras) == expected


def test_threads_and_preemption(folder, llm, loras, room_for_two):
    prompts = [prompt_of(60, seed) for seed in range(5)]
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logprobs=1)
    mixed = [*loras, None]
    expected = completions(llm, prompts, mixed, params)
    options = {"quantization": "none", "device": "cpu", "kv_cache_tokens": 256}
    with LLM(folder, **options) as small, ThreadPoolExecutor(5) as pool:
        assert completions(small, prompts, mixed, params) == expected
        assert small.engine.stats().preemptions
        results = pool.map(lambda *pair: completions(small, *pair, params)[0], prompts, mixed)
        assert list(results) == expected


def test_ctrl_c_anywhere_in_loading_an_adapter(llm, loras, room_for_two):
    params = SamplingParams(max_tokens=2, seed=0, logprobs=1)
    expected = completions(llm, ["Hi"] * 2, loras[:2], params)
    files = tuple(f"{os.sep}{name}.py" for name in ("adapters", "runner", f"layers{os.sep}lora"))

    for target in count(0, 37):
        lines = count()

        def trace(frame, event, _, target=target, lines=lines):
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.endswith(files) else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            completions(llm, "Hi", loras[3], params)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert completions(llm, ["Hi"] * 2, loras[:2], params) == expected
    assert target > 300
