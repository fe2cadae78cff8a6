"""Each kind of parallelism against one process, in ranks that all run the same script."""

import ctypes.util
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from braze import LLM, SamplingParams, errors, settings
from braze.distributed import groups
from braze.llm.parallel import engine, layers, messages, worker
from braze.runtime.graph import HostStep
from tests.distributed.answers import EXACT, answers, assert_same, sizes
from tests.distributed.crew import Crew
from tests.llm.checkpoints import REAL_MODEL, mean_kl, prompt_of, write_checkpoint
from tests.llm.families import asking, picture, write_family
from tests.llm.test_real_model import Q8_0_KL, TEXT

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    def write(name, **saving):
        folder = tmp_path_factory.mktemp("family")
        write_family(folder, name, **saving)
        return folder

    return write


def run(folder, options, values=None):
    with settings.override(**values or {}), LLM(folder, **EXACT | options) as llm:
        return answers(llm)


@pytest.mark.parametrize("layout", [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (4, 1, 1)], ids=str)
def test_every_rank_gets_the_answers_of_one_process(on_ranks, model, expected, layout):
    count = layout[0] * layout[1] * layout[2]
    for actual in on_ranks(count, run, model, sizes(*layout)):
        assert_same(actual, expected)


def test_a_small_cache_preempts_sequences_in_flight(on_ranks, model, expected):
    assert_same(on_ranks(2, run, model, sizes(1, 2, 1) | {"kv_cache_tokens": 640})[0], expected)


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("gemma3", [(2, 2, 1)]),
        ("granitemoe", [(2, 1, 1), (1, 1, 2), (1, 2, 2)]),
        ("qwen3_moe, part dense", [(2, 1, 2)]),
    ],
)
def test_families_and_experts(on_ranks, family, name, layouts):
    folder = family(name)
    expected = run(folder, {})
    for layout in layouts:
        count = layout[0] * layout[1] * layout[2]
        assert_same(on_ranks(count, run, folder, sizes(*layout))[-1], expected)


def describe_picture(folder, options):
    with LLM(folder, **EXACT | options) as llm:
        question = asking("What is", {"type": "image", "image": picture(20, 12)}, "?")
        [result] = llm.chat(question, SamplingParams(temperature=0, logprobs=0))
    return result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


def test_images_reach_the_ranks(on_ranks, family):
    folder = family("qwen2_vl")
    tokens, logprob = describe_picture(folder, {})
    for actual in on_ranks(2, describe_picture, folder, sizes(2, 1, 1)):
        assert actual == (tokens, pytest.approx(logprob, abs=0.02))


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def run_observed(folder, layout, values):
    """Its answers, and what this rank did for them."""
    with (
        spy(dist, "all_reduce") as all_reduce,
        spy(dist, "isend") as isend,
        spy(dist, "new_group") as new_group,
        mock.patch.object(torch, "addmm", wraps=torch.addmm) as addmm,
        spy(layers.RowParallel, "_multiply") as multiply,
        spy(worker.Worker, "_serve") as serve,
    ):
        results = run(folder, sizes(*layout), values)
    stage = serve.call_args.args[1]
    return results, {
        "torch sums": all_reduce.called,
        "sends": isend.called,
        "backends": {call.args[2] for call in new_group.call_args_list},
        "torch multiplies": addmm.called,
        "most rows": max((len(call.args[1]) for call in multiply.call_args_list), default=0),
        "head rows": stage.model.head.weight.out_features,
    }


def register_relay():
    """A backend by another name, as a vendor's would be."""
    if "relay" not in dist.Backend.backend_list:
        dist.Backend.register_backend("relay", dist.ProcessGroupGloo, devices=["cpu"])


DEFAULTS = {
    "torch sums": False,
    "sends": False,
    "backends": {"gloo"},
    "torch multiplies": False,
    "most rows": 512,
    "head rows": 193,
}
RELAY, PIPED = {"comm_backend": "relay"}, {"sends": True, "most rows": 0, "head rows": 0}


@pytest.mark.parametrize(
    ("layout", "values", "effects"),
    [
        ((2, 1, 1), {}, {}),
        ((2, 1, 1), {"shard_embedding": False, "comm_shm_size": "20KiB"}, {"head rows": 261}),
        ((2, 1, 1), {"overlap": True, "fp32_allreduce": False}, {"most rows": 256}),
        (
            (2, 1, 1),
            {"overlap": True, "overlap_chunks": 4, "fused_allreduce": 0} | RELAY,
            {"most rows": 128, "torch sums": True, "backends": {"relay"}},
        ),
        (
            (2, 1, 1),
            {"overlap": True, "overlap_split_ratio": 0.75, "overlap_gemm": "torch"},
            {"most rows": 384, "torch multiplies": True},
        ),
        ((2, 1, 1), {"host_allreduce": True} | RELAY, {"torch sums": True}),
        ((1, 2, 1), RELAY, PIPED | {"backends": {"relay"}}),
        ((1, 2, 1), {"host_pipeline": True} | RELAY, PIPED),
    ],
    ids=str,
)
def test_settings_change_the_way_but_not_the_answers(
    on_ranks, model, expected, layout, values, effects
):
    on_ranks(2, register_relay)
    actual, observed = on_ranks(2, run_observed, model, layout, values)[0]
    assert observed == DEFAULTS | effects
    assert_same(actual, expected)


def run_interleaved(folder, by_topology):
    with (
        mock.patch("braze.system.host.identity", return_value=str(dist.get_rank() % 2)),
        mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
        spy(groups, "own_group") as own_group,
    ):
        results = run(folder, sizes(2, 1, 2), {"group_by_topology": by_topology})
    return results, own_group.call_args.args[0]


@pytest.mark.parametrize(("on", "teams"), [(True, [[0, 2], [1, 3]]), (False, [[0, 1], [2, 3]])])
def test_tensor_groups_follow_the_topology(on_ranks, model, expected, on, teams):
    actual, observed = on_ranks(4, run_interleaved, model, on)[0]
    assert observed == teams
    assert_same(actual, expected)


def steps_taken(folder, layout, prompts, values, length=5, params=GREEDY):
    """On rank 0, each plan sent, with the steps then in flight."""
    steps = []

    def note(*fields):
        steps.append((fields[1], len(llm.engine._in_flight) - 1))
        return messages.Run(*fields)

    options = EXACT | sizes(*layout) | {"speculative_config": {"method": "none"}}
    with settings.override(**values), LLM(folder, **options) as llm:
        with mock.patch.object(engine, "Run", note):
            results = llm.generate([prompt_of(length, seed) for seed in range(prompts)], params)
    return [result.outputs[0].token_ids for result in results], steps


def test_a_pipeline_has_a_batch_in_each_stage(on_ranks, model):
    _, steps = on_ranks(2, steps_taken, model, (1, 2, 1), 4, {})[0]
    assert [(len(step.chunks), flying) for step, flying in steps[:12]] == [(2, 0)] + [(2, 1)] * 11


def test_replicas_get_equal_shares(on_ranks, model):
    _, steps = on_ranks(2, steps_taken, model, (1, 1, 2), 6, {})[0]
    assert [len(step.chunks) for step, _ in steps] == [3] * 12


def test_an_idle_replica_steps_with_no_tokens_or_a_random_one(on_ranks, family):
    folder, outcomes = family("mixtral", save_original_format=False), []
    for randomize in (False, True):
        values = {"randomize_dummy_inputs": randomize}
        tokens, steps = on_ranks(2, steps_taken, folder, (1, 1, 2), 1, values)[0]
        fillers = [chunk.token_ids[0] for step, _ in steps[1::2] for chunk in step.chunks]
        assert len(steps) == 12
        assert len(fillers) == 6 * randomize
        assert (len(set(fillers)) > 1) == randomize
        outcomes.append(tokens[0])
    with LLM(folder, **EXACT) as llm:
        assert outcomes == [llm.generate(prompt_of(5), GREEDY)[0].outputs[0].token_ids] * 2


def test_a_step_holds_only_what_is_new(on_ranks, model):
    params = SamplingParams(max_tokens=40, repetition_penalty=1.2, ignore_eos=True, seed=0)
    _, steps = on_ranks(2, steps_taken, model, (2, 1, 1), 1, {}, 1100, params)[0]
    sent = [messages.encode(messages.Run(0, plan)) for plan, _ in steps]
    assert [messages.decode(each).plan for each in sent] == [plan for plan, _ in steps]
    assert len(sent) == 3 + 39
    assert max(map(len, sent[3:])) < 40


def host_steps_in_decode_graphs(folder, prompts):
    with spy(worker.Runner, "_replay") as replay:
        with LLM(folder, **EXACT, data_parallel_size=2) as llm:
            llm.generate([prompt_of(5, seed) for seed in range(prompts)], GREEDY)
    runner, shape = replay.call_args.args
    segments = runner._graphs[shape]._segments
    return len(segments), sum(isinstance(each, HostStep) for each in segments)


@pytest.mark.parametrize("prompts", [1, 3])
def test_a_step_with_shared_experts_is_one_native_call(on_ranks, family, prompts):
    assert on_ranks(2, host_steps_in_decode_graphs, family("granitemoe"), prompts) == [(1, 0)] * 2


def experts_held(folder, split):
    with spy(worker.Worker, "_serve") as serve:
        LLM(folder, **EXACT, data_parallel_size=2, enable_expert_parallel=split).close()
    _, mlp = serve.call_args.args[1].model.layers[0]
    return getattr(mlp, "mixture", mlp).experts.routed


def test_replicas_share_out_the_experts_unless_told_not_to(on_ranks, family):
    folder = family("granitemoe")
    assert on_ranks(2, experts_held, folder, None) == [3, 2]
    assert on_ranks(2, experts_held, folder, False) == [5, 5]


def refusal(folder, options, values):
    with settings.override(**values[dist.get_rank()]), pytest.raises(errors.BrazeError) as caught:
        LLM(folder, **options)
    assert groups.gather(dist.get_rank()) == [0, 1]  # The script's own group is still in step.
    assert not any(isinstance(each, worker.Worker) for each in threading.enumerate())
    return str(caught.value)


def test_ranks_refuse_together(on_ranks, model, tmp_path):
    for error in on_ranks(2, refusal, model, sizes(2, 2, 1), [{}, {}]):
        assert "2 ranks were launched, but the layout needs 4" in error
    for error in on_ranks(2, refusal, model, sizes(2, 1, 1), [{}, {"overlap": True}]):
        assert "ranks 0 and 1 differ in overlap" in error
    broken = write_checkpoint(tmp_path)
    config = broken / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    for error in on_ranks(2, refusal, broken, sizes(1, 2, 1), [{}, {}]):
        assert "on rank 1: config.json calls for model.layers.2" in error


def workers_left_by_an_error(folder):
    with pytest.raises(errors.ArgumentError), LLM(folder, **EXACT | sizes(2, 1, 1)) as llm:  # noqa: PT012
        time.sleep(0.3 if dist.get_rank() == 0 else 0)  # So the other rank hangs up first.
        llm.generate("")
    workers = [each for each in threading.enumerate() if isinstance(each, worker.Worker)]
    for each in workers:
        each.join(5)
    return sum(each.is_alive() for each in workers)


def test_an_error_in_the_script_frees_every_rank(on_ranks, model):
    assert on_ranks(2, workers_left_by_an_error, model) == [0, 0]


def answer_after_a_fork(folder):
    """The child's exit code, and the parent's tokens."""
    with LLM(folder, **EXACT | sizes(2, 1, 1)) as llm:
        if not (child := os.fork()):
            signal.alarm(10)
            try:
                with pytest.raises(errors.StateError, match="after a fork"), llm:
                    llm.generate("a")
                llm.close()
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], len(llm.generate("a", GREEDY)[0].outputs[0].token_ids)


def test_a_forked_child_is_refused_and_leaves_the_ranks_alone(on_ranks, model):
    assert on_ranks(2, answer_after_a_fork, model) == [(0, 6)] * 2


def load_library(library):
    """Whether its symbols are there for a backend to link against, before and after."""
    before = hasattr(ctypes.CDLL(None), "crypt_r")
    with settings.override(comm_library=library):
        groups.backend_for(torch.device("cpu"))
    return before, hasattr(ctypes.CDLL(None), "crypt_r")


def load_missing_library():
    with pytest.raises(errors.SettingError, match=r"BRAZE_COMM_LIBRARY .* no-such-library\.so"):
        load_library("no-such-library.so")


def test_the_vendors_library_is_loaded():
    library = ctypes.util.find_library("crypt") or pytest.skip("libcrypt stands in for it")
    with Crew(1) as crew, Crew(1) as other:  # The setting is fixed at its first use.
        assert crew.run(load_library, library) == [(False, True)]
        other.run(load_missing_library)


def real_logits(tokens, quantization):
    with LLM(REAL_MODEL, quantization=quantization, tensor_parallel_size=2) as llm:
        logits = llm.logits(tokens).numpy()
        members = getattr(llm.engine, "members", None)
    return members and (logits, [each.weight_bytes for each in members])


@pytest.mark.model
def test_nine_heads_on_two_ranks(on_ranks):
    with LLM(REAL_MODEL, **EXACT) as llm:
        tokens = llm.prepare_prompt(TEXT).token_ids
        expected, whole = llm.logits(tokens), llm.weight_bytes
    exact, held = on_ranks(2, real_logits, tokens, "none")[0]
    assert (torch.from_numpy(exact) - expected).abs().max() < 0.15
    assert max(held) < 0.6 * whole
    quantised, _ = on_ranks(2, real_logits, tokens, "int8")[0]
    assert mean_kl(expected, torch.from_numpy(quantised)) <= 1.25 * Q8_0_KL
