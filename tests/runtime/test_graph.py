"""Launch graphs, on the tuned backend and on the reference."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import braze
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
    query = torch.ones(1, 6, 64)
    with runtime.record() as graph:
        out = ops.paged_attention(query, *caches, *buffers.values())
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
    signal.raise_signal(signal.SIGINT)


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
            ops.rms_norm(torch.empty(2, 131, requires_grad=True))


DROPPED = {
    "arithmetic": lambda x: x + 1,
    "in place": lambda x: x.mul_(2),
    "assignment": lambda x: x.__setitem__(0, 5.0),
    "out": lambda x: torch.neg(x, out=x),
    "gather": lambda x: x[[1, 0]],
    "reshape that copies": lambda x: x.T.reshape(-1),
    "contiguous that copies": lambda x: x.T.contiguous(),
    "cast": lambda x: x.half(),
    "composite": lambda x: F.linear(x, x),
    "fill": lambda x: torch.zeros(3),
    "random": torch.rand_like,
    "read": lambda x: x[0, 0].item(),
    "branch": lambda x: bool(x[0, 0]),
    "braze's copy": lambda x: runtime.copy(x[0], x[1]),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("call", DROPPED)
def test_a_call_that_a_replay_would_drop_raises_before_it_runs(call, mode):
    with mode():
        x = torch.randn(4, 6)
        before = x.clone()
        with pytest.raises(BrazeError, match="a replay would leave it out"), runtime.record():
            DROPPED[call](x)
        assert torch.equal(x, before)
        DROPPED[call](x)  # The guard has gone.


def test_a_call_is_not_hidden_by_fusion():
    x = torch.randn(512, 512)
    with torch.no_grad(), braze.fuse():
        earlier = (x + 1) * 2
        with runtime.record():
            out = ops.rms_norm(earlier)
            with pytest.raises(BrazeError, match="a replay would leave it out"):
                (out + 1) * 2
    assert_close(out, F.rms_norm((x + 1) * 2, (512,), eps=1e-6))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_views_allocations_and_host_steps_are_recorded(mode):
    x, weight = torch.randn(4, 2, 6), torch.nn.Parameter(torch.randn(6, 12))

    def viewed():
        rows = x.reshape(4, 12).contiguous().float().to("cpu").type_as(x).detach()
        return F.dropout(rows, training=False).unflatten(1, (2, 6)).flatten(1)[1:].chunk(1)[0]

    with mode(), runtime.record() as graph:
        out = torch.empty(1, 3, 6).squeeze_(0)
        ops.linear(viewed(), weight.T.T, out=out)
        doubled = torch.empty_like(out)
        submit_on_host("double", lambda: torch.add(out, out, out=doubled))
    x.normal_()
    graph.replay()
    assert_close(doubled, 2 * F.linear(viewed(), weight))


def test_other_threads_compute_during_a_recording():
    with ThreadPoolExecutor(1) as pool, runtime.record():
        assert pool.submit(lambda: torch.ones(3).sum().item()).result() == 3
