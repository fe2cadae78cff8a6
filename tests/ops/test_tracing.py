"""The operators under PyTorch's tracers and transforms, against their eager results."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from braze import ops, settings
from braze.conformance import CASES
from braze.conformance.data import Data
from braze.errors import ArgumentError, StateError
from braze.ops import flatten
from braze.runtime import record

OPERATORS = [name for name in ops.__all__ if hasattr(getattr(ops, name), "__wrapped__")]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def outline(tensors):
    return [(x.shape, x.dtype) for x in tree_leaves(tensors)]


def test_every_function_that_takes_out_is_registered():
    defaults = {name: getattr(getattr(ops, name), "__kwdefaults__", None) for name in ops.__all__}
    assert [name for name, each in defaults.items() if "out" in (each or {})] == []
    assert {"linear", "write_kv"} <= set(OPERATORS)
    assert all(hasattr(torch.ops.braze, name) for name in OPERATORS)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "write_kv"])
@torch.no_grad()
def test_a_traced_case_gives_the_same_bits_and_the_declared_shapes(name, monkeypatch):
    monkeypatch.setattr("braze.conformance.sparse.ops", ops)
    operator = "norm" if name in ("rms_norm", "layer_norm") else name
    cases = [case for case in CASES if case.operator == operator]
    case = next(x for x in cases if x.parameters.get("centred", False) == (name == "layer_norm"))
    with settings.override(backend="reference"):  # It compiles nothing.
        trial = case.make(Data(case.seed, torch.device("cpu"), case.layout), **case.parameters)
        graph = make_fx(trial.run, tracing_mode="fake", _allow_non_fake_inputs=True)()
        expected = trial.run()
        assert_same(graph(), expected)
    assert f"braze.{name}" in graph.code
    (results,) = graph.graph.output_node().args
    assert outline([node.meta["val"] for node in tree_leaves(results)]) == outline(expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@torch.no_grad()
def test_a_block_compiles_whole_and_writes_its_buffers(backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    gain, slots = torch.randn(70), torch.tensor([3, 17, 4])

    def block(x, weight, keys, values, out):
        key = ops.linear(x, weight, norm=ops.RmsNorm(gain, 1e-5), out=out).view(3, 1, 16)
        ops.write_kv(key, -key, keys, values, slots)

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with settings.override(backend=backend):
        for format in ("int8", "int8", "int4"):
            x, weight = torch.randn(3, 70), ops.pack_weight(torch.randn(16, 70), format)
            ours, expected = (
                [*torch.zeros(2, 2, 1, 16, 16).unbind(), torch.zeros(3, 16)] for _ in range(2)
            )
            ours = [each.clone() for each in ours]
            compiled(x, weight, *ours)
            block(x, weight, *expected)
            assert expected[1].any()
            assert_same(ours, expected)


def test_forward_and_traced_gradients_are_pytorch_s():
    x, tangent, gain = torch.randn(3, 5, 70, generator=torch.Generator().manual_seed(0))
    functions = (
        lambda x: ops.rms_norm(x, gain[0], 1e-5),
        lambda x: torch.nn.functional.rms_norm(x, (70,), gain[0], 1e-5),
    )
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        torch.testing.assert_close(*(forward_ad.unpack_dual(f(dual)).tangent for f in functions))
    x.requires_grad_()
    graphs = (make_fx(f)(x) for f in functions)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, tangent) for f in graphs))


def test_what_a_tracer_would_miss_raises():
    with pytest.raises(StateError, match="cannot be traced"):
        make_fx(lambda x: ops.linear(x, ops.pack_weight(x, "int8")))(torch.ones(2, 70))


def test_unpacking_and_replaying_cannot_be_traced():
    weight, x = ops.pack_weight(torch.randn(9, 70), "int8"), torch.ones(2, 70)
    with record() as graph:
        out = ops.linear(x, weight)
    for function in (lambda x: x @ weight.unpack().T, lambda x: graph.replay() or out + 1):
        with pytest.raises(StateError, match="cannot be traced"):
            make_fx(function)(x)


def test_a_graph_s_packed_weight_is_checked(monkeypatch):
    weight = ops.pack_weight(torch.randn(9, 70), "int4")
    tensors, layout = flatten.flatten_matrix(weight)
    monkeypatch.setattr(flatten, "_templates", {})  # As in a process that loads a saved graph.
    assert_same(flatten.unflatten_matrix(tensors, layout).unpack(), weight.unpack())
    with pytest.raises(ArgumentError, match="not the tensors"):
        flatten.unflatten_matrix([tensors[0][:, 1:], *tensors[1:]], layout)
    monkeypatch.setattr(flatten, "_templates", {})
    with settings.override(backend="reference"), pytest.raises(ArgumentError, match="another"):
        flatten.unflatten_matrix(tensors, layout)
