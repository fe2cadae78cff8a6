"""A repeated call skips the operator's Python, and none of its guarantees."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import Conv1D

import braze
from braze import BrazeError, ops, runtime, settings
from braze.ops import dispatch, launch_cache


@pytest.fixture
def checked():
    """Counts the calls that went the long way. New settings make every signature new."""
    ops.linear(*operands())  # A process's first launch fixes some settings, which renews them.
    with settings.override(), mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        yield run


def operands(rows=5):
    return torch.randn(rows, 64), torch.randn(64, 64), torch.randn(64)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


def test_new_tensors_of_a_known_signature_are_not_checked_again(checked):
    results = []
    for offset in range(3):
        _, weight, bias = operands()
        x = torch.randn(9, 2, 70)[offset : offset + 5, :, offset : offset + 64]
        results.append((ops.linear(x, weight, bias), F.linear(x, weight, bias)))
    assert checked.call_count == 1
    for pair in results:
        close(*pair)


def test_each_difference_in_a_signature_counts(checked):
    x, weight, bias = operands(64)
    gain = bias.abs()
    cases = [
        (lambda: ops.linear(x, weight), x @ weight.T),
        (lambda: ops.linear(x, x), x @ x.T),
        (lambda: ops.linear(x, weight.T), x @ weight),
        (lambda: ops.linear(x.T, weight), x.T @ weight.T),
        (lambda: ops.linear(x._neg_view(), weight), -x @ weight.T),
        (lambda: ops.linear(x, weight, residual=x), x @ weight.T + x),
        (lambda: ops.linear(x, weight, residual=weight), x @ weight.T + weight),
        (lambda: ops.linear(x, weight, activation="relu"), (x @ weight.T).relu()),
        (lambda: ops.linear(x.double(), weight.double()), x.double() @ weight.double().T),
        (lambda: ops.layer_norm(x, weight=gain), F.layer_norm(x, [64], gain)),
        (lambda: ops.layer_norm(x, weight=gain, eps=1.0), F.layer_norm(x, [64], gain, eps=1.0)),
        (lambda: ops.rms_norm(x, residual=weight), (F.rms_norm(x + weight, [64]), x + weight)),
    ]
    with pytest.warns(UserWarning, match="float64"):
        results = [(call(), expected) for call, expected in cases * 2]
    for pair in results:
        close(*pair)
    assert checked.call_count == len(cases) + 3  # Two copy their input, and one is the reference's.


def test_memory_that_was_lost_is_noticed():
    for size in (0, 16):
        for victim in range(4):
            *inputs, out = tensors = (*operands(), torch.empty(5, 64))
            ops.linear(*inputs, out=out)
            tensors[victim].untyped_storage().resize_(size)
            with pytest.raises((BrazeError, RuntimeError), match=r"lost its memory|storage"):
                ops.linear(*inputs, out=out)


def test_an_output_over_an_input_is_noticed(checked):
    x, weight, _ = operands(300)
    ops.linear(x, weight, out=torch.empty(300, 64))
    memory = torch.randn(310, 64)
    expected = memory[:300] @ weight.T
    close(ops.linear(memory[:300], weight, out=memory[10:]), expected)
    assert checked.call_count == 2


def test_a_residual_is_updated_in_place_once_and_autograd_is_told(checked):
    for _ in range(2):
        x, weight, _ = operands()
        total = torch.randn(5, 64)
        expected, version = total + x @ weight.T, total._version
        assert ops.linear(x, weight, residual=total, out=total) is total
        close(total, expected)
        assert total._version > version
    assert checked.call_count == 1


def test_gradients_recording_and_settings_still_apply():
    x, weight, _ = operands()
    with torch.no_grad():
        out = ops.linear(x, weight.requires_grad_())
    ops.linear(x, weight).sum().backward()
    close(weight.grad, x.sum(0).expand(64, 64))
    weight = weight.detach()
    close(torch.func.jvp(lambda x: ops.linear(x, weight), (x,), (x,))[1], out)
    ops.linear(x, weight, out=out)
    with runtime.record() as graph:
        ops.linear(x, weight, out=out)
    x += 1
    graph.replay()
    close(out, x @ weight.T)
    with settings.override(backend="reference"), runtime.profile() as times:
        ops.linear(x, weight)
    assert list(times) == ["reference Linear"]


def test_threads_share_a_signature():
    cases = [operands(200) for _ in range(40)]
    for case in cases[:2]:  # A process's first launch renews the settings.
        ops.linear(*case)
    with mock.patch.object(dispatch, "run") as run, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: ops.linear(*case), cases))
    run.assert_not_called()
    for result, case in zip(results, cases, strict=True):
        close(result, F.linear(*case))


def test_only_so_many_signatures_are_kept(checked):
    with mock.patch.object(launch_cache, "CAPACITY", 2):
        for rows in (1, 2, 3, 1, 1):
            ops.linear(*operands(rows))
    assert checked.call_count == 4


def test_no_argument_or_result_is_kept_alive(checked):
    for _ in range(2):
        tensors = operands()
        memory = [weakref.ref(x.untyped_storage()) for x in (*tensors, ops.linear(*tensors))]
        checked.reset_mock()  # It holds the arguments.
        del tensors
        assert [each() for each in memory] == [None] * 4


def test_quantised_layers_share_launches_and_are_not_kept_alive(checked):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), Conv1D(64, 64), Conv1D(64, 64))
    braze.quantize(layers, "int8")
    x = torch.randn(1, 64)
    with torch.no_grad():
        results = [layer(x) for layer in layers]
        assert checked.call_count == 1
        with mock.patch.object(launch_cache, "CAPACITY", 0):
            assert all(layer(x).equal(y) for layer, y in zip(layers, results, strict=True))
        with pytest.warns(UserWarning, match="written"):
            layers[1].weight.zero_()
        close(layers[1](x), layers[1].bias[None])
    checked.reset_mock()  # It holds the arguments.
    memory = weakref.ref(layers[0].packed.data.untyped_storage())
    del layers
    gc.collect()
    assert memory() is None
