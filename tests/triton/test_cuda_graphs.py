"""Capture and replay: PyTorch's own `torch.cuda.graph`, over a double of what it drives."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from braze import ops, runtime
from braze.errors import BrazeWarning, StateError
from braze.runtime.graph import submit

steps = pytest.importorskip("braze.backends.triton.steps")
pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")


@pytest.fixture
def cuda(monkeypatch):
    """`events` lists launches and captures. `capture_end` raises `failures`, one at a time."""

    class Stream:
        def __init__(self, device=None):
            self.device = device

    state = SimpleNamespace(events=[], pools=[], failures=[], stream=Stream(), Stream=Stream)
    alive = weakref.WeakSet()

    class Graph:
        def capture_begin(self, pool=None, **options):
            assert not gc.isenabled()
            assert pool is None or pool in {each.pool() for each in alive}  # So does PyTorch.
            self._pool = pool or object()
            alive.add(self)
            state.pools.append((self._pool, state.stream))
            state.events.append("begin")

        def capture_end(self):
            state.events.append("end")
            if state.failures:
                raise state.failures.pop()

        def pool(self):
            return self._pool

        def replay(self):
            state.events.append("replay")

    class OnStream:
        def __init__(self, stream):
            self._stream = stream

        def __enter__(self):
            self._before, state.stream = state.stream, self._stream

        def __exit__(self, *_):
            state.stream = self._before

    stand_ins = {"CUDAGraph": Graph, "Stream": Stream, "stream": OnStream}
    stand_ins |= {"current_stream": lambda device: state.stream, "synchronize": lambda: None}
    stand_ins["is_current_stream_capturing"] = lambda: False
    for name, each in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, each)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(steps, "_running_on", lambda device: contextlib.nullcontext())
    return state


def recorded(cuda, names, buffer=None, work=None):
    """A step for each letter. A capital goes to BLAS."""
    buffer = torch.ones(1) if buffer is None else buffer
    with runtime.record() as graph:
        for name in names:
            kind = steps.BlasStep if name.isupper() else steps.DeviceStep
            step = kind(name, work or (lambda name=name: cuda.events.append(name)), [buffer])
            step.device = torch.device("cuda:0")
            submit(step)
    cuda.events.clear()
    return graph


def test_steps_are_captured_once_and_then_replayed(cuda):
    buffer = torch.ones(1)
    graph = recorded(cuda, "ab", buffer)
    graph.replay()
    graph.replay()
    assert cuda.events == ["begin", "a", "b", "end", "replay", "replay"]
    assert gc.isenabled()
    buffer.resize_(1 << 20)
    with pytest.raises(StateError, match="resized"):
        graph.replay()


def test_graphs_share_a_pool_for_as_long_as_one_lives(cuda):
    graphs = [recorded(cuda, "a") for _ in range(4)]
    graphs[0].replay()
    graphs[1].replay()
    del graphs[0]
    graphs[1].replay()
    assert len(cuda.pools) == 3
    assert len(set(cuda.pools)) == 1
    del graphs[:2]
    graphs[0].replay()
    assert len(set(cuda.pools)) == 2


def test_streams_that_may_run_at_once_share_no_scratch(cuda):
    graph = recorded(cuda, "a")
    graph.replay()
    with torch.cuda.stream(cuda.Stream()):
        graph.replay()
    graph.replay()
    first, second = (pool for pool, _ in cuda.pools)
    assert first is not second


def test_a_callers_own_capture_gets_the_launches(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    recorded(cuda, "ab").replay()
    assert cuda.events == ["a", "b"]


def test_blas_stays_out_of_a_capture(cuda):
    recorded(cuda, "aBc").replay()
    assert " ".join(cuda.events) == "begin a end replay B begin c end replay"


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "has_bias"), [(1, False), (3, False), (3, True)])
def test_the_steps_that_call_blas_are_marked(device, monkeypatch, rows, has_bias):
    from braze.backends.triton import backend

    x, weight = torch.ones(rows, 8, device=device), torch.ones(8, 8, device=device)
    submitted, products = [], []
    monkeypatch.setattr(backend, "submit", submitted.append)
    ops.linear(x, weight, weight[0] if has_bias else None)
    monkeypatch.setattr(torch, "mm", lambda *arguments, out: products.append(out))
    [step] = submitted
    step.run()
    assert isinstance(step, steps.BlasStep) == bool(products) == (rows == 3 and not has_bias)


def test_a_capture_with_no_memory_gives_way_to_launches_and_is_tried_again(cuda, monkeypatch):
    monkeypatch.setattr(steps, "_REPLAYS_UNTIL_RETRY", 1)
    is_full = [True]

    def work():
        if is_full[0] and not gc.isenabled():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB")
        cuda.events.append("a")

    graph = recorded(cuda, "a", work=work)
    with pytest.warns(BrazeWarning, match="one by one.*out of memory.*kv_cache_tokens"):
        graph.replay()
    is_full[0] = False
    graph.replay()
    graph.replay()
    assert " ".join(cuda.events) == "begin end a a begin a end replay"


def test_a_spoiled_capture_leaves_the_thread_on_its_stream(cuda):
    graph, stream = recorded(cuda, "a"), cuda.stream
    cuda.failures.append(RuntimeError("CUDA error: operation failed during capture\nCompile with"))
    with pytest.warns(BrazeWarning, match="failed during capture$"):
        graph.replay()
    assert cuda.events == ["begin", "a", "end", "a"]
    assert cuda.stream is stream
    assert gc.isenabled()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real CUDA graph")
@torch.no_grad()
def test_real_graphs_take_the_scratch_of_one(device):
    x, weight = torch.randn(4096, 4096, device=device), torch.randn(16, 4096, device=device)
    packed, graphs, outs = ops.pack_weight(weight, "int8"), [], []
    for _ in range(8):
        with runtime.record() as graph:
            outs.append(ops.linear(x, packed))  # It stages `x` in 32 MB.
        graphs.append(graph)
    expected = outs[0].clone()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    for graph, out in zip(graphs, outs, strict=True):
        out.zero_()
        graph.replay()
    assert all(out.equal(expected) for out in outs)
    assert torch.cuda.memory_reserved(device) - before < 100e6
