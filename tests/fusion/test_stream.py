"""The life of pending tensors: bounds, exceptions, threads, autograd, and ways around the mode."""

import contextlib
import copy
import ctypes
import gc
import itertools
import pickle
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import braze
from braze.errors import ArgumentTypeError, BrazeWarning
from braze.fusion import internals
from braze.fusion.capture import stream
from braze.fusion.capture.pending import Pending
from tests.fusion.oracle import assert_same, compared, fused, randn

X = randn(9, 31)


def test_metadata_and_views_do_not_drain():
    with braze.fuse() as report:
        y = (X * 2).T
        facts = y.shape, y.stride(), y.dtype, y.device, len(y), y.dim(), y.is_contiguous()
        z = y[None].to("cpu").float() + torch.ones(9)
        assert not report.drains
    assert facts == ((31, 9), (1, 31), torch.float32, torch.device("cpu"), 31, 2, False)
    assert type(y) is type(z) is torch.Tensor


def test_views_of_a_pending_tensor_share_its_memory():
    with braze.fuse() as report:
        y = X * 2 + 1
        row = y[3]
    assert report.fused_ops == 2
    row.zero_()
    assert not y[3].any()


def test_an_exception_leaves_every_tensor_usable():
    def program(kept):
        with braze.fuse():
            kept.append(X * 2 + 1)
            kept.append(kept[0][2:])
            assert type(kept[1]) is Pending
            raise KeyError

    kept = []
    with pytest.raises(KeyError):
        program(kept)
    assert_same(kept, [X * 2 + 1, (X * 2 + 1)[2:]])
    assert type(X + 1) is torch.Tensor


def test_a_block_goes_on_after_ctrl_c_at_any_line_of_the_queue():
    def interrupt(frame, event, arg):
        nonlocal lines_left
        if frame.f_code.co_name not in ("push", "_number_of", "_finish"):
            return None
        lines_left -= event == "line"
        if not lines_left:
            raise KeyboardInterrupt
        return interrupt

    other, later, tracer = randn(9, 31, seed=1), randn(9, 31, seed=2), sys.gettrace()
    for lines in itertools.count(1):
        with braze.fuse() as report:
            lines_left, first = lines, other * 2 + 1
            sys.settrace(interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                (X * 2 + 1).tolist()
            sys.settrace(tracer)
            results = first, later * 2 + 1, X * 2 + 1
        assert_same(results, (other * 2 + 1, later * 2 + 1, X * 2 + 1))
        assert report.fused_ops
        if lines_left > 0:
            break
    assert lines > 30


def test_a_queue_that_is_never_read_is_bounded():
    with braze.fuse() as report:
        y = X
        for _ in range(3 * stream.MAX_OPERATIONS):
            y = y + 1
    assert report.drains["the queue was full"] == 2
    torch.testing.assert_close(y, X + 3 * stream.MAX_OPERATIONS)


def test_a_queue_does_not_hoard_its_inputs(monkeypatch):
    monkeypatch.setattr(stream, "MAX_HELD_BYTES", 4 * X.nbytes)
    with braze.fuse() as report:
        for _ in range(20):
            torch.ones(9, 31) * 2
    assert report.drains["the queue was full"] == 3
    assert (report.dropped_ops, report.kernels) == (20, 0)


def test_memory_stays_flat_and_inputs_are_let_go():
    def traced_after(iterations):
        for _ in range(iterations):
            x = X.clone()
            memory = weakref.ref(x.untyped_storage())
            with braze.fuse() as report:
                (x * 2 + 1)[0].sum().item()
            assert report.fused_ops
            del x
            assert memory() is None
        gc.collect()
        sys._clear_type_cache()  # It holds on to a bounded number of names.
        return tracemalloc.get_traced_memory()[0]

    traced_after(5)
    tracemalloc.start()
    try:
        before = traced_after(20)
        assert traced_after(500) - before < 500 * 16
    finally:
        tracemalloc.stop()


def test_threads_fuse_side_by_side_and_read_each_others_tensors():
    start = threading.Barrier(3)
    shared = [None] * 3

    def work(number):
        with braze.settings.override(fusion_min_elements=0), braze.fuse() as report:
            for _ in range(30):
                shared[number] = X * float(number) + 1
                start.wait()
                result = shared[number - 1] * 2.0 + 1
                start.wait()
        assert report.fused_ops >= 60
        return result

    with ThreadPoolExecutor(3) as pool:
        for number, result in enumerate(pool.map(work, range(3))):
            assert_same(result, (X * ((number - 1) % 3) + 1) * 2 + 1)


def test_gradients_are_right_with_one_warning():
    def program():
        weight = X.clone().requires_grad_()
        (((X * 2 + 1) * weight).tanh() * weight).sum().backward()
        return weight.grad

    with pytest.warns(BrazeWarning, match="needs gradients") as caught:
        report = fused(program)
    assert len(caught) == 1
    assert report.unfused["tanh", "it needs gradients"] == 1


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class Tagged(torch.Tensor):
    pass


def custom_function():
    weight = X.clone().requires_grad_()
    Scale.apply(weight, X * 2 + 1).sum().backward()
    return weight.grad


def input_is_replaced():
    x = X.clone()
    x.data_ptr()
    y = x * 2 + 1
    x.set_(torch.zeros(3))
    return y, x


def numpy_writes_between_reads(size):
    x = torch.ones(size)
    shared = x.numpy()
    before = x * 2 + 1
    shared[:] = 5
    return before, x.clone() * 2 + 1


def set_from_pending():
    return torch.empty(0).set_(X * 2 + 1)


def autocast_starts_later():
    y = X @ X.T
    with torch.autocast("cpu"):
        return y.cumsum(0), X @ X.T


def flops_are_counted():
    y = X.round() @ X.round().T
    with FlopCounterMode(display=False) as counter:
        z = y @ y
    return z, torch.tensor(counter.get_total_flops())


def inference_mode_changes():
    y = X * 2 + 1
    with torch.inference_mode():
        z = X * 2 + 1
    return y, z, torch.tensor([y.is_inference(), z.is_inference()])


@pytest.mark.filterwarnings("ignore:code that needs gradients")
@pytest.mark.parametrize(
    "program",
    [
        custom_function,
        input_is_replaced,
        set_from_pending,
        lambda: numpy_writes_between_reads(9),
        lambda: numpy_writes_between_reads(90000),
        autocast_starts_later,
        flops_are_counted,
        inference_mode_changes,
        lambda: torch.nn.ParameterList([torch.nn.Parameter(X * 2 + 1)])[0] * 2,
        lambda: torch.reshape(input=X * 2 + 1, shape=(-1,)),
        lambda: (X * 2 + 1).as_subclass(torch.Tensor),
        lambda: (X * 2 + 1).as_subclass(Tagged),
        lambda: torch.Tensor(X * 2 + 1),
        lambda: copy.deepcopy(X * 2 + 1),
        lambda: pickle.loads(pickle.dumps(X * 2 + 1)),
        lambda: torch.vmap(lambda row: row * 2 + 1)(X * 2 + 1),
        lambda: torch.func.grad(lambda x: (x * x).sum())(X * 2 + 1),
        lambda: torch.tensor([(X * 2).amax(), (X * 2).amin()]),
        lambda: X[(X * 2 + 1) > 0],
        lambda: (X * 2 + 1)[: (X[0] > 1).sum()],
        lambda: torch.stack(list(X * 2 + 1)),
        lambda: braze.ops.rms_norm(X * 2 + 1),
    ],
)
def test_ways_around_the_mode_equal_eager(program):
    fused(program)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("size", [9, 90000])
@pytest.mark.parametrize(
    ("take", "write"),
    [
        (np.from_dlpack, lambda array: ctypes.memset(array.ctypes.data, 0, 8)),
        (lambda x: x[:2].data_ptr(), lambda pointer: ctypes.memset(pointer, 0, 8)),
        (lambda x: x.untyped_storage(), lambda storage: storage.fill_(0)),
        (lambda x: x.storage(), lambda storage: storage.fill_(0)),
    ],
)
def test_memory_that_was_lent_out_is_read_at_once(take, write, size):
    def program():
        x = torch.ones(size)
        handle = take(x)
        before = x * 2 + 1
        write(handle)
        return before, x * 2 + 1

    report = compared(program)
    shared = report.unfused["mul", "its memory is shared, as by NumPy"]
    assert (report.fused_ops, shared) == ((4, 0) if size == 9 else (0, 2))


def test_the_default_dtype_is_that_of_the_call():
    def program():
        y = torch.arange(100) / 7 + 1
        torch.set_default_dtype(torch.float16)
        try:
            return y.cumsum(0), torch.arange(100) / 7 + 1
        finally:
            torch.set_default_dtype(torch.float32)

    assert fused(program, exact=True).fused_ops == 4


def test_an_outer_mode_sees_every_call_but_a_default_device_fuses():
    class Subtract(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sub if func is torch.add else func)(*args, **kwargs or {})

    with Subtract():
        report = compared(lambda: torch.add(X * 2, 1))
    assert report.unfused["add", "another function mode is active"] == 1
    with torch.device("cpu"):
        assert fused(lambda: X * 2 + 1).kernels == 1


def test_blocks_may_end_out_of_order():
    def task(x):
        with braze.fuse():
            yield x * 2 + 1

    x = X.clone()
    first, second = task(x), task(x)
    results = [next(first), next(second)]
    assert type(results[1]) is Pending
    first.close()
    x.zero_()
    second.close()
    assert_same(results, [X * 2 + 1] * 2)


def test_taking_a_pointer_without_dispatch_raises():
    with braze.fuse(), pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(X * 2 + 1)


def test_blocks_nest_and_the_outer_report_has_both():
    with braze.fuse() as outer:
        y = X * 2 + 1
        with braze.fuse() as inner:
            z = y * 2 + 1
    assert (inner.fused_ops, outer.fused_ops) == (2, 4)
    assert_same(z, (X * 2 + 1) * 2 + 1)


def test_a_wrapped_model_keeps_its_attributes_and_is_left_alone():
    model = torch.nn.LayerNorm(31).requires_grad_(False)
    fast = braze.fuse(model)
    with braze.runtime.profile() as times:
        model(X)
        assert not times
        assert_same(fast(X), model(X))
    assert list(times) == ["fused"]
    assert fast.eps == model.eps
    assert fast.state_dict().keys() == model.state_dict().keys()


def test_a_wrapped_model_takes_attributes_and_loads_inside_another():
    saved, model = torch.nn.LayerNorm(31), torch.nn.LayerNorm(31)
    torch.nn.init.normal_(saved.weight)
    fast = braze.fuse(model)
    fast.eps = 0.5
    assert model.eps == 0.5
    torch.nn.Sequential(fast).load_state_dict(torch.nn.Sequential(braze.fuse(saved)).state_dict())
    assert torch.equal(model.weight, saved.weight)
    assert copy.deepcopy(fast).eps == 0.5


def test_without_pytorchs_internals_code_runs_unfused(monkeypatch):
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    monkeypatch.setattr(internals, "missing", internals.missing.__wrapped__)
    with pytest.warns(BrazeWarning, match="lacks _C._swap_tensor_impl"):
        assert compared(lambda: X * 2 + 1).fused_ops == 0


def test_bad_arguments_are_named():
    with pytest.raises(ArgumentTypeError, match="not int"):
        braze.fuse(3)
    with pytest.raises(ArgumentTypeError, match="builders must be"):
        braze.fuse(builders=[object()])


@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "pre_dispatch"])
def test_a_tracer_sees_a_pending_tensor_as_its_values(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.randn(9, 8)
    with braze.fuse():
        pending = x * 2 + 1
        assert type(pending) is Pending
        if tracer == "jit":
            traced = torch.jit.trace(lambda y: y + pending, x, check_trace=False)
        else:
            traced = make_fx(lambda y: y + pending, pre_dispatch=tracer == "pre_dispatch")(x)
    assert torch.equal(traced(-x), -x + (x * 2 + 1))
