"""A write that the mode cannot see gives eager's answer, or an error."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import braze
from braze.errors import StateError
from braze.fusion.run.replay import Replay
from tests.fusion.oracle import assert_same, compared, fused, randn

LARGE = (131, 257)
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")


@pytest.fixture(params=[torch.no_grad, torch.inference_mode])
def grad_mode(request):
    with request.param():
        yield request.param


@pytest.fixture
def in_worker(grad_mode):
    """Runs a function on a thread that is older than the block."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(grad_mode()(function)).result()


def raises_overwritten():
    return pytest.raises(StateError, match="input was overwritten")


def assert_write_is_caught(x, write):
    with raises_overwritten(), braze.fuse():
        y = x * 2 + 1
        write()
    with raises_overwritten():
        y.sum()


def poke(x: torch.Tensor) -> None:
    x[5, 7] = 9.0


class Poke(nn.Module):
    def forward(self, x: torch.Tensor) -> None:
        poke(x)


def in_new_thread(x):
    thread = threading.Thread(target=torch.inference_mode()(poke), args=(x,))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "make_writer",
    [lambda: torch.jit.script(poke), lambda: torch.jit.script(Poke()), lambda: in_new_thread],
    ids=["function", "module", "thread"],
)
def test_torchscript_and_new_threads_give_eagers_answer(grad_mode, make_writer):
    write = make_writer()

    def program():
        x = randn(*LARGE)
        before = x * 2 + 1
        write(x)
        return before, x * 2 + 1

    assert fused(program, exact=True).fused_ops == 4


@pytest.mark.parametrize(
    "write",
    [poke, lambda x: poke(x.data), torch.Tensor.neg_, lambda x: x[3].copy_(x[3].flip(0))],
    ids=["element", "data", "signs", "permutation"],
)
def test_a_write_by_another_thread_raises(in_worker, write):
    inputs = [randn(9, 8), randn(*LARGE), randn(*LARGE).T, randn(*LARGE)[:, ::2][1:]]
    for x in [*inputs, randn(*LARGE, dtype=torch.bfloat16)]:
        assert_write_is_caught(x, lambda x=x: in_worker(lambda: write(x)))


def test_the_last_element_is_guarded(in_worker):
    x = randn(*LARGE)
    assert_write_is_caught(x, lambda: in_worker(x[-1, -1].zero_))


ALIASES = {
    "itself": lambda x: x,
    "data": lambda x: x.data,
    "detach": lambda x: x.detach().numpy(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "dlpack": torch.from_dlpack,
}


@pytest.mark.parametrize("is_taken_before", [False, True])
@pytest.mark.parametrize("name", ["itself", "data", "dlpack"])
def test_a_parameter_that_another_thread_updates_raises(in_worker, name, is_taken_before):
    with torch.inference_mode(False):
        weight = nn.Parameter(randn(*LARGE), requires_grad=False)
    alias = ALIASES[name](weight) if is_taken_before else None
    assert_write_is_caught(
        weight, lambda: in_worker(lambda: poke(alias if is_taken_before else ALIASES[name](weight)))
    )


@pytest.mark.parametrize("name", ALIASES)
def test_an_alias_of_a_parameter_may_be_read_but_not_written(in_worker, name):
    with torch.inference_mode(False):
        read, written = (nn.Parameter(randn(*LARGE), requires_grad=False) for _ in range(2))
    with braze.fuse():
        y = read * 2 + 1
        in_worker(lambda: ALIASES[name](read).sum())
    assert_same(y, read * 2 + 1, exact=True)
    assert_write_is_caught(written, lambda: in_worker(lambda: poke(ALIASES[name](written))))


def test_a_write_from_before_an_alias_was_taken_raises(in_worker):
    with torch.inference_mode(False):
        weight = nn.Parameter(randn(*LARGE))
    assert_write_is_caught(weight, lambda: in_worker(lambda: poke(weight) or weight.data))


def test_a_parameter_from_numpy_is_guarded_where_mappings_are_not_listed(monkeypatch, tmp_path):
    monkeypatch.setattr("braze.system.memory.Path", lambda _: tmp_path / "missing")
    array = randn(*LARGE).numpy()
    weight = nn.Parameter(torch.from_numpy(array), requires_grad=False)
    assert_write_is_caught(weight, lambda: poke(array))


@pytest.mark.filterwarnings("ignore:a quantised weight")
def test_a_quantised_weight_that_another_thread_updates_gives_eagers_answer(in_worker):
    with torch.inference_mode(False):
        model = braze.quantize(nn.Sequential(nn.Linear(64, 64, bias=False)), "int8")
    expected = model(randn(20, 64))
    with braze.fuse() as report:
        y = model(randn(20, 64))
        in_worker(model[0].weight.zero_)
    assert report.kernels == 1
    assert_same(y, expected)


def test_only_what_depends_on_the_write_is_lost(in_worker):
    x, other = randn(*LARGE), randn(*LARGE, seed=1)
    with braze.fuse():
        lost, kept = (x * 2)[1:] + other[1:], other * 2 + 1
        in_worker(x.zero_)
        with raises_overwritten():
            kept.tolist()
        with raises_overwritten():
            lost + 1
        after = x * 2 + kept
    assert_same([kept, after], [other * 2 + 1] * 2, exact=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_another_thread_may_fill_the_other_half_of_a_buffer(in_worker, dim):
    def program():
        front, back = randn(262, 256).chunk(2, dim)
        y = front * 2 + 1
        in_worker(back.zero_)
        return y

    assert fused(program, exact=True).kernels == 1


def test_a_thread_may_write_once_the_queue_is_synchronized(in_worker):
    def program():
        x = randn(*LARGE)
        y = x * 2 + 1
        braze.runtime.synchronize()
        in_worker(x.zero_)
        return y

    assert fused(program, exact=True).kernels == 1


@pytest.mark.parametrize("shape", [(9, 8), LARGE])
@pytest.mark.parametrize(
    "wrap",
    [nn.Parameter, lambda x: nn.Parameter(torch.from_numpy(x.numpy().copy()))],
    ids=["to NumPy", "from NumPy"],
)
def test_numpy_writes_to_a_parameter_give_eagers_answer(grad_mode, wrap, shape):
    def program(weight, array):
        before = weight * 2 + 1, weight.T * 2 + 1
        array[5, 7] += 1
        return before, weight * 2 + 1

    def arguments():
        weight = wrap(randn(*shape))
        return weight, weight.detach().numpy()

    given = arguments()
    with braze.fuse():
        results = program(*given)
    assert_same(results, program(*arguments()), exact=True)


@pytest.fixture
def mapped_weight(tmp_path):
    save_file({"weight": randn(*LARGE)}, tmp_path / "model.safetensors")
    return nn.Parameter(load_file(tmp_path / "model.safetensors")["weight"], requires_grad=False)


def test_numpy_writes_to_a_mapped_parameter_raise(mapped_weight):
    array = mapped_weight.detach().numpy()
    assert_write_is_caught(mapped_weight, lambda: array.__setitem__((5, 7), 9))


def test_a_dlpack_export_from_before_the_block_is_guarded(grad_mode):
    x = randn(*LARGE)
    address = np.from_dlpack(x)  # It is read-only in some versions of NumPy.
    assert_write_is_caught(x, lambda: ctypes.memset(address.ctypes.data + 404, 0, 4))


def test_a_pointer_from_before_the_block_is_guarded(grad_mode):
    x = randn(*LARGE)
    pointer, size = x.data_ptr(), x.nbytes
    assert_write_is_caught(x, lambda: ctypes.memset(pointer, 0, size))


def test_memory_that_processes_share_is_read_at_once():
    x = randn(*LARGE).share_memory_()
    assert compared(lambda: x * 2 + 1).unfused["mul", "its memory is shared, as by NumPy"] == 1


def test_inputs_are_not_read_again_unless_something_could_write(mapped_weight, monkeypatch):
    from braze.fusion.capture import guards, stream

    checked, checksum = [], guards.checksum
    monkeypatch.setattr(guards, "checksum", lambda x: checked.append(x.shape) or checksum(x))
    x, bias = randn(40, 257) / 16, randn(131)
    for has_threads, expected in ((False, []), (True, [x.shape] * 2)):
        monkeypatch.setattr(stream, "has_other_threads", lambda answer=has_threads: answer)
        report = fused(lambda: F.linear(x, mapped_weight, bias) + x @ mapped_weight.T)
        assert (report.fused_ops, checked) == (3, expected)


def test_threads_that_share_a_model_take_no_checksum_of_it(in_worker, monkeypatch):
    monkeypatch.delattr("braze.fusion.capture.guards.checksum")
    with torch.inference_mode(False):
        weight = nn.Parameter(randn(*LARGE))
    with braze.fuse():
        ours = weight * 2 + 1
        theirs = in_worker(braze.fuse(lambda: weight * 2 + 1))
    assert_same([ours, theirs], [weight * 2 + 1] * 2, exact=True)


def test_a_traced_graph_takes_no_checksum(in_worker, monkeypatch):
    from braze.fusion.dynamo import backend

    monkeypatch.delattr("braze.fusion.capture.guards.checksum")
    x = randn(*LARGE)
    with braze.runtime.profile() as times:
        y = backend(torch.fx.symbolic_trace(lambda x: x * 2 + 1), [x])(x)
    assert list(times) == ["fused"]
    assert_same(y, x * 2 + 1, exact=True)


def test_a_thread_may_start_while_the_queue_runs(monkeypatch):
    run = Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: in_new_thread(randn(9, 8)) or run(*args))
    assert fused(lambda: randn(9, 8) * 2 + 1).drains.total() == 1


def test_patches_end_with_the_last_block():
    def methods():
        return threading.Thread.start, vars(torch.ScriptMethod)["__call__"], nn.Parameter.data

    before = methods()
    with contextlib.suppress(KeyError), braze.fuse():
        with braze.fuse():
            pass
        assert methods() != before
        raise KeyError
    assert methods() == before
