"""A mixer and a weight format from outside the package run with no edit to the engine."""

import importlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, SamplingParams
from tests.distributed.crew import Crew
from tests.llm.checkpoints import (
    edit_json,
    load_oracle,
    mean_kl,
    oracle_logits,
    prompt_of,
    random_tokens,
    write_checkpoint,
)

TOKENS = random_tokens(530)
PROMPTS = [prompt_of(count, count) for count in (250, 255, 70, 1, 31, 32)]
PARAMS = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=0)
ONE_BY_ONE = {"enable_prefix_caching": False}


class Average(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gather = torch.nn.Linear(hidden, 2 * hidden, bias=False)
        self.spread = torch.nn.Linear(2 * hidden, hidden)
        self.decay = torch.nn.Parameter(0.99 - torch.rand(2 * hidden) / 2)

    def forward(self, hidden_states, **_):
        inputs, places = self.gather(hidden_states[0]), torch.arange(hidden_states.shape[1])
        distances = places[:, None] - places
        sums = [
            (decay ** distances.clamp(min=0)).tril() @ column
            for decay, column in zip(self.decay, inputs.T, strict=True)
        ]
        return self.spread(torch.stack(sums, 1))[None], None


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its folder, and transformers' Llama with the same layers swapped in."""
    folder = write_checkpoint(tmp_path_factory.mktemp("hybrid"), num_hidden_layers=3)
    oracle, weights = load_oracle(folder), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for index in (0, 2):
        average = oracle.model.layers[index].self_attn = Average(96).requires_grad_(False)
        layer = f"model.layers.{index}"
        weights = {name: each for name, each in weights.items() if f"{layer}.self_attn" not in name}
        weights |= average.state_dict(prefix=f"{layer}.average.")
    save_file(weights, folder / "hybrid")
    (folder / "hybrid").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", model_type="hybrid", architectures=["HybridForCausalLM"])
    return folder, oracle


def observe(folder, options):
    importlib.import_module("tests.distributed.outside")
    # With drafts, some sequences would end before the pages of a short cache do.
    drafts = {"method": "none"} if "kv_cache_tokens" in options else None
    with LLM(folder, device="cpu", speculative_config=drafts, **options) as llm:
        if options.items() >= ONE_BY_ONE.items():
            results = [llm.generate(each, PARAMS)[0] for each in PROMPTS]
        else:
            results = llm.generate(PROMPTS, PARAMS)
        return {
            "logits": llm.logits(TOKENS).numpy(),
            "results": results,
            "preemptions": llm.engine.stats().preemptions,
            "second turn": [llm.generate(each, PARAMS)[0] for each in PROMPTS[2:3] * 2][1],
            "bytes": llm.weight_bytes,
        }


@pytest.fixture(scope="module")
def run(hybrid):
    with Crew(1) as crew:  # A process of its own, so that the other tests never see the format.
        yield lambda **options: crew.run(observe, hybrid[0], options)[0]


@pytest.fixture(scope="module")
def alone(run):
    return run(quantization="int6", **ONE_BY_ONE)


def largest_errors(oracle, seen):
    """Against the oracle: the mean KL over a prompt, and a generated token's log-probability."""
    errors = []
    for result in seen["results"]:
        output = result.outputs[0]
        logits = oracle_logits(oracle, result.prompt_token_ids + output.token_ids)
        rows = logits[len(result.prompt_token_ids) - 1 :].log_softmax(-1)
        for token, logprobs, row in zip(output.token_ids, output.logprobs, rows, strict=False):
            errors.append(abs(logprobs[token].logprob - row[token]))
    return mean_kl(oracle_logits(oracle, TOKENS), torch.from_numpy(seen["logits"])), max(errors)


def test_the_mixer_gives_the_oracles_answers_in_either_format(hybrid, run, alone):
    exact = run(quantization="none")
    divergence, error = largest_errors(hybrid[1], exact)
    assert divergence < 1e-6
    assert error < 0.01
    divergence, error = largest_errors(hybrid[1], alone)
    assert 1e-4 < divergence < 0.01
    assert error < 0.4
    assert alone["bytes"] < exact["bytes"] / 2


def test_batching_preemption_and_prefix_hits_change_no_bit(run, alone):
    roomy, short = run(quantization="int6"), run(quantization="int6", kv_cache_tokens=544)
    assert roomy["results"] == short["results"] == alone["results"]
    assert roomy["preemptions"] == 0 < short["preemptions"]
    assert roomy["second turn"] == alone["second turn"]
    assert roomy["second turn"].num_cached_tokens == 64


@pytest.mark.slow
def test_both_run_on_two_tensor_ranks(hybrid, run):
    seen = run(quantization="int6", tensor_parallel_size=2, kv_cache_tokens=544)
    divergence, error = largest_errors(hybrid[1], seen)
    assert 1e-4 < divergence < 0.01
    assert error < 0.4
    assert seen["preemptions"]
