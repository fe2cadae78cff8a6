"""The team's size follows PyTorch, the setting, the affinity and the cores that it really gets."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from braze import LLM, SamplingParams, ops, runtime, settings
from braze.backends.cpu import contention, openmp, team
from braze.backends.cpu.launch import kernel
from braze.runtime.processor import usable_cores
from tests.llm.checkpoints import prompt_of, write_checkpoint

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or usable_cores() < 2, reason="needs two cores, and Linux's affinity"
)


@kernel
def note_team(k, size):
    size[0] = k.threads


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(contention.Backoff, "limit", lambda self, threads: threads)


def recorded_step():
    """A function that replays a step of many barriers, and returns its team's size and result."""
    size, x = torch.zeros(1, dtype=torch.int64), torch.randn(1, 131)
    weight = ops.pack_weight(torch.randn(131, 131) / 11, "int8")
    with runtime.record() as graph:
        for _ in range(100):
            x = ops.linear(x, weight)
        note_team(size)

    def step():
        graph.replay()
        return size.item(), x.tolist()

    return step


def shrinks(step):
    """Whether the team comes down to one thread, with the same result all the way."""
    expected, deadline = step()[1], time.monotonic() + 20
    while time.monotonic() < deadline:
        size, result = step()
        assert result == expected
        if size == 1:
            return True
    return False


@needs_two_cores
@pytest.mark.parametrize("recorded_on", [1, 2])
def test_a_graph_follows_set_num_threads(two_threads, no_backoff, recorded_on):
    torch.set_num_threads(recorded_on)
    step = recorded_step()
    expected = step()[1]
    for threads in (1, 2, 1):
        torch.set_num_threads(threads)
        assert step() == (threads, expected)


@needs_two_cores
@pytest.mark.parametrize("units", [1, 2])
def test_a_graph_keeps_the_setting_that_it_was_recorded_under(two_threads, no_backoff, units):
    torch.set_num_threads(3 - units)
    with settings.override(compute_units=units):
        step = recorded_step()
    assert step()[0] == units


@needs_two_cores
def test_a_loaded_model_follows_set_num_threads(two_threads, no_backoff, monkeypatch, tmp_path):
    teams, answers, run = set(), [], openmp.Pool.run
    monkeypatch.setattr(openmp.Pool, "run", lambda *args: (teams.add(args[-1]), run(*args)))
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=2, ignore_eos=True)
    with LLM(write_checkpoint(tmp_path), device="cpu", enable_prefix_caching=False) as llm:
        for threads in (2, 1, 2):
            torch.set_num_threads(threads)
            teams.clear()
            answer = llm.generate(prompt_of(9, 9), params)[0].outputs[0]
            answers.append((answer.token_ids, answer.logprobs))
            assert teams == {threads}
    assert answers[0] == answers[1] == answers[2]


def test_a_graph_has_room_for_a_larger_team_than_recorded_it(monkeypatch):
    x, weight = torch.randn(1, 3001), ops.pack_weight(torch.randn(900, 3001), "none")
    monkeypatch.setattr(team, "team_size", lambda _: 1)
    with runtime.record() as graph:
        out = ops.linear(x, weight)
    expected = out.clone()
    monkeypatch.setattr(team, "team_size", lambda _: 5)
    graph.replay()
    assert torch.equal(out, expected)


@needs_two_cores
def test_a_graph_follows_a_narrower_affinity(two_threads, no_backoff):
    def narrowed():  # On a thread of its own, so that no other is left bound.
        step = recorded_step()
        assert step()[0] == 2
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return shrinks(step)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(narrowed).result()


@needs_two_cores
def test_the_team_shrinks_beside_busy_neighbours(two_threads):
    cpus = sorted(os.sched_getaffinity(0))[:2]

    def crowded():
        os.sched_setaffinity(0, cpus)  # The workers and the neighbours inherit this.
        step = recorded_step()
        neighbours = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in cpus]
        try:
            return shrinks(step)
        finally:
            for neighbour in neighbours:
                neighbour.kill()
                neighbour.wait()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(crowded).result()


def simulate(monkeypatch, threads, free_cores):
    """The team's size at each step of 10 ms, where `free_cores` lists the cores left at each."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(contention, "time", clock)
    backoff, sizes = contention.Backoff(), []
    for free in free_cores:
        sizes.append(backoff.limit(threads))
        clock.now += 0.01
        if sizes[-1] > free:
            backoff.report(0.01 * (sizes[-1] - free), sizes[-1])
    return sizes


@pytest.mark.parametrize(("threads", "free", "kept"), [(2, 0.7, 1), (16, 12.5, 12), (2, 1.8, 2)])
def test_backoff_keeps_the_cores_that_it_gets_and_takes_the_rest_back(
    monkeypatch, threads, free, kept
):
    sizes = simulate(monkeypatch, threads, [free] * 3000 + [threads] * 400)
    assert min(sizes) == kept
    assert sizes[:3000].count(kept) > 0.9 * 3000
    assert sizes[-50:] == [threads] * 50


def test_one_hiccup_is_soon_forgotten(monkeypatch):
    sizes = simulate(monkeypatch, 8, [8] * 50 + [0] * 15 + [8] * 100)
    assert min(sizes) == 1
    assert sizes[80:] == [8] * 85
