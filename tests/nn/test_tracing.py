"""Tracing and transforming a quantised model gives what running it gives."""

import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

import braze
from tests.nn.models import IDS, X, make_gpt2, make_model, with_twin

pytestmark = pytest.mark.filterwarnings("ignore::braze.errors.BrazeWarning")

OTHER = torch.randn(X.shape, generator=torch.Generator().manual_seed(2))


def export_to_a_file(model):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), file)
    file.seek(0)
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": lambda model: make_fx(model)(X),
    "jit": lambda model: torch.jit.trace(model, X),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "strict export": lambda model: torch.export.export(model, (X,), strict=True).module(),
    "decomposed": lambda model: torch.export.export(model, (X,)).run_decompositions({}).module(),
    "saved export": export_to_a_file,
    "dynamo": lambda model: torch.compile(model, fullgraph=True, backend="eager"),
    "aot": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_a_traced_model_gives_the_same_bits(tracer):
    model = braze.quantize(make_model(), "int4")
    expected = model(OTHER)
    assert torch.equal(TRACERS[tracer](model)(OTHER), expected)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@torch.no_grad()
def test_weights_can_be_a_graph_s_inputs(mode):
    first, second = (braze.quantize(nn.Linear(70, 9)) for _ in range(2))
    graph = make_fx(lambda *args: functional_call(first, *args), tracing_mode=mode)(
        dict(first.named_parameters()), X
    )
    assert torch.equal(graph(dict(second.named_parameters()), OTHER), second(OTHER))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_model_follows_new_sizes_loads_and_writes(mode):
    model = braze.quantize(nn.Sequential(nn.Linear(70, 9)))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with mode():
        assert torch.equal(compiled(X), model(X))
        model.load_state_dict(nn.Sequential(nn.Linear(70, 9)).state_dict())
        assert torch.equal(compiled(X), model(X))
        assert torch.equal(compiled(X[:2]), model(X[:2]))
        model[0].weight[0] = 0
        torch.testing.assert_close(compiled(X), model(X))


@torch.no_grad()
def test_gpt2_s_layers_compile_whole():
    model = braze.quantize(make_gpt2())
    mlp = model.transformer.h[0].mlp
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="aot_eager")(X), mlp(X))
    options = {"use_cache": False}
    exported = torch.export.export(model, (IDS,), options).module()
    assert torch.equal(exported(IDS + 1, **options).logits, model(IDS + 1).logits)


@torch.no_grad()
def test_compiled_code_reads_a_weight_and_never_loses_a_write():
    layer, twin = with_twin(nn.Linear(70, 9))
    read = torch.compile(lambda x: x @ layer.weight[2:].T, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(read(X), X @ twin.weight[2:].T)
    write = torch.compile(lambda x: layer.weight[0].copy_(-x), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="cannot be written in traced code"):
        write(X[0, 0])


def test_a_compiled_model_has_all_its_gradients():
    model, twin = with_twin(make_model())
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), twin):
        each(X).sum().backward()
    for ours, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad - expected.grad).norm() < 0.02 * expected.grad.norm()


def dual_input(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(X, OTHER))).tangent


def dual_weight(model):
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(model[3].weight, OTHER[0, :9])
        return forward_ad.unpack_dual(functional_call(model, {"3.weight": weight}, X)).tangent


def weight_gradient(model):
    loss = torch.func.grad(lambda x: functional_call(model, {"3.weight": x}, X).square().sum())
    return loss(model[3].weight.detach())


TRANSFORMS = [
    dual_input,
    dual_weight,
    weight_gradient,
    lambda model: torch.func.jvp(model, (X,), (OTHER,))[1],
    lambda model: torch.func.jacrev(model)(X[0, 0]),
    lambda model: torch.vmap(model)(X),
]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_give_what_they_give_for_plain_weights(transform):
    model, twin = with_twin(make_model().requires_grad_(False))
    actual, expected = transform(model), transform(twin)
    assert (actual - expected).norm() < 0.02 * expected.norm()
