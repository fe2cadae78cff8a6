"""A queue that recurs is one native call, on new memory and new values each time."""

import contextvars
import itertools
import multiprocessing
import os
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze
from braze import settings
from braze.backends.cpu.launch import KernelFunction
from braze.backends.cpu.team import Segment
from braze.errors import StateError
from braze.fusion.capture import calls, patches
from braze.fusion.run import client, parts, replay
from tests.fusion.oracle import assert_same, fused, randn

WIDTH = 70


def layers(x, weights):
    for weight in weights:
        x = F.layer_norm(x + F.linear(x, weight).relu() @ weight, (WIDTH,))
    return x


def weights_for(count, seed=0):
    return [randn(WIDTH, WIDTH, seed=seed + n) / 8 for n in range(count)]


@pytest.fixture
def count_calls(monkeypatch):
    def count(owner, name):
        seen, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(a) or original(*a, **k))
        return seen

    return count


def test_a_repeated_call_describes_plans_and_encodes_nothing(count_calls):
    fused(layers, randn(37, WIDTH), weights_for(5))
    described, placed = count_calls(calls, "describe"), count_calls(client.Client, "_place_steps")
    encoded, native = count_calls(KernelFunction, "__call__"), count_calls(Segment, "run")
    report = fused(layers, randn(37, WIDTH, seed=1), weights_for(5, seed=9))
    assert (report.fused_ops, report.kernels) == (25, 15)
    assert (described, placed, encoded, len(native)) == ([], [], [], 1)


def test_a_new_size_prepares_each_distinct_step_once(count_calls):
    fused(layers, randn(5, WIDTH), weights_for(9))
    compiles, prepared = braze.runtime.compile_count(), count_calls(client, "Step")
    assert fused(layers, randn(53, WIDTH), weights_for(9)).kernels == 27
    assert len(prepared) <= 5  # A layer has three, and the last layer ends differently.
    assert braze.runtime.compile_count() == compiles


def test_temporaries_share_memory_however_deep_the_model(count_calls):
    reserved = count_calls(replay._Arena, "reserve")
    x = randn(64, WIDTH)
    for depth in (2, 12):
        fused(layers, x, weights_for(depth))
    assert [nbytes for _, nbytes in reserved] == [3 * x.nbytes] * 2


def test_results_of_earlier_replays_stay_as_they_were():
    weights, inputs = weights_for(2), [randn(37, WIDTH, seed=seed) for seed in range(3)]
    with braze.fuse() as report:
        results = [braze.fuse(layers)(x, weights) for x in inputs]
    assert report.kernels == 18
    assert_same(results, [layers(x, weights) for x in inputs])


def test_weights_that_are_views_of_one_buffer_replay_in_any_order():
    x, buffer = randn(37, WIDTH), torch.stack(weights_for(4))
    for order in ([0, 1, 2], [3, 1, 0], [2, 2, 1]):
        assert fused(layers, x, [buffer[n] for n in order]).kernels == 9


def test_a_sequence_may_branch_or_hold_other_results():
    def program(x, branch):
        hidden = F.linear(x, weight).relu()
        y = hidden @ weight + x if branch % 2 else hidden @ weight * 2
        return (y, hidden) if branch > 1 else (y,)

    (weight,) = weights_for(1)
    for turn, branch in enumerate([0, 0, 1, 0, 2, 3, 1, 2]):
        assert fused(program, randn(37, WIDTH, seed=turn), branch).kernels == 2


def test_each_call_has_its_own_scalars():
    x = randn(9, 31)
    for scale in (2.0, 2.0, 3.0, -0.0, 0.0, 2.0):
        assert fused(lambda s=scale: x * s + s, exact=True).kernels == 1


def test_a_lone_operation_joins_the_replay_beside_it(count_calls):
    def program(x):
        return F.linear(x + x, weight)

    (weight,) = weights_for(1)
    native = count_calls(Segment, "run")
    assert fused(program, randn(37, WIDTH)).kernels == 2
    assert len(native[-1][0].launches) == 2


def test_packed_weights_of_one_shape_and_two_formats_are_told_apart():
    x = randn(20, 64)
    with torch.no_grad():
        for format in ("int8", "int4", "int8"):
            assert fused(braze.quantize(nn.Sequential(nn.Linear(64, 64)), format), x).kernels == 1


def test_a_packed_weight_stays_packed_when_its_replay_fails(monkeypatch):
    model, x = braze.quantize(nn.Sequential(nn.Linear(64, 64)), "int8"), randn(20, 64)
    monkeypatch.setattr(replay.Replay, "run", lambda *_: 1 / 0)
    with torch.no_grad():
        with pytest.raises(ZeroDivisionError), braze.fuse():
            result = model(x)
        assert_same(result, model(x), exact=True)


def test_threads_replay_one_schedule_at_once():
    weights, start = weights_for(3), threading.Barrier(3)

    def work(seed):
        x = randn(64, WIDTH, seed=seed)
        start.wait()
        with settings.override(fusion_min_elements=0):
            return [fused(layers, x, weights).kernels for _ in range(15)]

    weights = [nn.Parameter(each, requires_grad=False) for each in weights]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[9] * 15] * 3


def test_a_replay_never_reads_memory_that_was_freed(count_calls):
    def program(x):
        storage = x.untyped_storage()
        with braze.fuse():
            y = x * 2 + 1
            storage.resize_(8)
        return y

    fused(lambda x: x * 2 + 1, randn(37, WIDTH))
    native = count_calls(Segment, "run")
    with pytest.raises(StateError, match="overwritten"):
        program(randn(37, WIDTH))
    assert not native


def test_schedules_are_forgotten_past_a_limit(monkeypatch):
    monkeypatch.setattr(client, "_MOST_SCHEDULED_BYTES", 10 * client._OPERATION_BYTES)
    for rows in range(300, 320):
        assert fused(lambda x: x * 2 + 1, randn(rows, 3)).kernels == 1
    assert len(client.client_for(torch.device("cpu"), ())._schedules) == 5


def test_the_limit_counts_what_recordings_hold(monkeypatch):
    monkeypatch.setattr(client, "_MOST_SCHEDULED_BYTES", 100_000)
    x, weight = randn(20, WIDTH), randn(5000, WIDTH) / 8
    for turn in range(20):
        fused(lambda scale=turn / 20: F.linear(x, weight) * scale)
    schedules = client.client_for(torch.device("cpu"), ())._schedules
    (step,) = {placed.step for each in schedules.values() for placed in each._steps}
    assert 0 < sum(each.constant_bytes for each in step.recordings.values()) <= 100_000


def attend(x, mask):
    heads = x.view(3, -1, 2, 16).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, mask)


def test_a_fault_is_handled_though_another_run_has_met_it_since(monkeypatch):
    x, run = randn(3, 23, 32), replay.Replay.run
    mask = (torch.arange(23) > 2).expand(3, 1, 1, 23)

    def overtaken(*args):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(contextvars.copy_context().run, fused, program).result()
        run(*args)

    def program():
        return attend(x * 2 + 1, mask)

    monkeypatch.setattr(replay.Replay, "run", overtaken)
    assert fused(program).kernels == 1


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_fuses_though_another_thread_was_planning_at_the_fork():
    def plan():
        with client._planning, patches.patches._lock:
            is_planning.set()
            time.sleep(0.1)

    fused(lambda x: x * 2 + 1, randn(9, 31))
    is_planning, thread = threading.Event(), threading.Thread(target=plan)
    arguments = lambda x: x * 2 + 1, randn(11, 29)
    child = multiprocessing.get_context("fork").Process(target=fused, args=arguments, daemon=True)
    thread.start()
    is_planning.wait()
    child.start()
    child.join(60)
    thread.join()
    assert child.exitcode == 0


def random_network(seed, inputs, weights, mask, scale):
    """Any wiring of a few kinds of layer, which need only a few kernels."""
    choose, pool = random.Random(seed), list(inputs)

    def product():
        return F.linear(choose.choice(pool), choose.choice(weights))

    kinds = [
        product,
        lambda: product().relu(),
        lambda: product() * scale,
        lambda: product() + choose.choice(pool),
        lambda: F.layer_norm(product(), (32,)),
        lambda: attend(choose.choice(pool), mask).transpose(1, 2).view(3, -1, 32),
    ]
    for _ in range(choose.randint(5, 25)):
        pool.append(choose.choice(kinds)() if choose.random() < 0.95 else pool[-1].flip(1))
        if choose.random() < 0.8:
            del pool[choose.randrange(len(pool) - 1)]
    return pool


@pytest.mark.parametrize("least", [0, 1])
def test_random_networks_equal_eager_each_time_that_they_recur(least, monkeypatch):
    choose, ticks = random.Random(least), itertools.count()
    clock = types.SimpleNamespace(perf_counter=lambda: next(ticks) + choose.random())
    monkeypatch.setattr(parts, "time", clock)  # So that any step may be left to PyTorch.
    kernels = 0
    for turn in range(80):
        seed, tokens = turn % 10, choose.choice([17, 17, 17, 18 + turn % 10])
        tensors = randn(3, 3, tokens, 32, seed=turn), randn(3, 32, 32, seed=turn + 1) / 6
        inputs, weights = ([*x] if choose.random() < 0.7 else [x[0], x[1], x[0]] for x in tensors)
        lengths = torch.tensor([choose.randint(1, tokens) for _ in range(3)])
        mask = torch.arange(tokens) < lengths[:, None, None, None]
        if turn > 60 and choose.random() < 0.2:
            mask = mask.flip(-1)
        arguments = seed, inputs, weights, mask, choose.choice([0.5, 0.5, -0.5])
        with settings.override(fusion_min_elements=least), braze.fuse() as report:
            results = random_network(*arguments)
        torch.testing.assert_close(results, random_network(*arguments), rtol=1e-3, atol=1e-3)
        kernels += report.kernels
    assert kernels > 300


def test_what_orders_a_gpus_work_drains_the_queue(monkeypatch):
    monkeypatch.setattr(patches, "_HAS_CUDA", True)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: None)
    with braze.fuse() as report:
        y = randn(9, 31) * 2 + 1
        torch.cuda.set_stream(None)
        assert type(y) is torch.Tensor
    assert report.drains == {"torch.cuda": 1}
