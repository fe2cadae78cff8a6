"""Launch graphs, on the tuned backend and on the reference."""

import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from braze import BrazeError, ops, runtime, settings
from braze.backends.cpu import openmp
from braze.backends.cpu.launch import kernel
from braze.runtime.graph import submit_on_host


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_replay_reads_what_the_buffers_hold_now(backend):
    table, weight, ids = torch.randn(9, 131), torch.randn(262, 131) / 11, torch.tensor([1, 2])
    with settings.override(backend=backend), torch.inference_mode(), runtime.record() as graph:
        wide = ops.linear(ops.embedding(ids, table), weight)
        out = ops.rms_norm(wide[:, ::2])  # A strided input needs a copy, on each replay too.
    for new in ([8, 0], [3, 3]):
        ids.copy_(torch.tensor(new))
        graph.replay()
        assert_close(out, F.rms_norm(F.linear(table[ids], weight)[:, ::2], (131,), eps=1e-6))


def test_native_launches_replay_in_one_call_around_host_steps(monkeypatch):
    x, events = torch.randn(4, 131), []
    with runtime.record() as graph:
        for _ in range(2):
            ops.rms_norm(ops.rms_norm(ops.rms_norm(x)))
            submit_on_host("note", lambda: events.append("host"))
    run = openmp.Pool.run
    monkeypatch.setattr(openmp.Pool, "run", lambda *args: (events.append("native"), run(*args)))
    events.clear()
    with runtime.profile() as times:
        graph.replay()
    assert events == ["native", "host", "native", "host"]
    assert times.keys() == {"norm", "note"}
    assert min(times.values()) > 0


@pytest.mark.parametrize("spoiled", ["table", "starts", "lengths"])
def test_an_index_spoiled_after_recording_is_an_error(spoiled):
    buffers = {
        "table": torch.tensor([[0, 1]]),
        "starts": torch.tensor([0, 1]),
        "lengths": torch.tensor([20]),
    }
    caches = torch.zeros(2, 2, 64, 16).half(), torch.ones(2, 2, 16, 64).half()
    with runtime.record() as graph:
        out = ops.paged_attention(torch.ones(1, 6, 64), *caches, *buffers.values())
    buffers[spoiled] += 2**40
    with pytest.raises(BrazeError, match="out of range"):
        graph.replay()
    buffers[spoiled] -= 2**40
    graph.replay()
    assert_close(out, torch.ones(1, 6, 64))


@pytest.mark.parametrize("move", [lambda x: x.resize_(5000, 131), torch.Tensor.share_memory_])
def test_a_buffer_moved_after_recording_is_an_error(move):
    x = torch.ones(2, 131)
    with runtime.record() as graph:
        ops.rms_norm(x)
    move(x)
    with pytest.raises(BrazeError, match="resized or moved"):
        graph.replay()


@kernel
def tick(k, state):
    """Counts its launches in state[0], and takes state[1] pauses over each."""
    with k.when(k.thread == 0):
        state.fetch_add(0)
        with k.loop(state[1]):
            k.target.pause()


def abort(graph):
    graph.abort()


def interrupt(graph):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(("stop", "error"), [(abort, BrazeError), (interrupt, KeyboardInterrupt)])
def test_a_long_replay_stops_early_and_works_again(stop, error):
    state, launches = torch.zeros(2, dtype=torch.int64), 1000
    with runtime.record() as graph:
        for _ in range(launches):
            tick(state)
    state.copy_(torch.tensor([0, 2_000_000]))

    def stop_once_running():
        while not state[0]:
            pass
        stop(graph)

    threading.Thread(target=stop_once_running).start()
    with pytest.raises(error):
        graph.replay()
    assert 0 < state[0] < launches

    state.copy_(torch.tensor([0, 20_000]))  # Long enough to be resumed along the way.
    graph.replay()
    assert state[0] == launches


def test_recording_is_neither_nested_nor_replayed_unfinished():
    with runtime.record() as graph:
        with pytest.raises(BrazeError, match="already being recorded"), runtime.record():
            pass
        with pytest.raises(BrazeError, match="has not finished"):
            graph.replay()
        with pytest.raises(BrazeError, match="needs gradients"):
            ops.rms_norm(torch.ones(2, 131, requires_grad=True))
