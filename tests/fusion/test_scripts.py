"""A compiled graph that recurs runs from a script, and gives eager's answers on new data."""

import copy
import gc
import math
import operator
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import braze
from braze import settings
from braze.fusion.capture.stream import Stream
from braze.fusion.dynamo import backend
from braze.fusion.run.client import Client
from tests.fusion.oracle import assert_same, randn
from tests.fusion.programs import Program


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def counts(monkeypatch):
    """Operations that were captured, and queues that were run."""
    counts = {"push": 0, "run": 0}

    def count(owner, name):
        def counted(*args, original=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, name, counted)

    count(Stream, "push")
    count(Client, "run")
    return counts


def check(counts, program, calls, is_scripted=True, **options):
    """Compare each call, with what it does to its inputs; and see how the last one ran."""
    compiled = torch.compile(program, backend="braze", fullgraph=True, **options)
    for seed, inputs in enumerate(calls):
        counts.update(push=0, run=0)
        copies, results = copy.deepcopy(inputs), []
        for function, arguments in ((compiled, inputs), (program, copies)):
            torch.manual_seed(seed)
            results.append(function(*arguments))
        assert_same(*results)
        for ours, theirs in zip(inputs, copies, strict=True):
            torch.testing.assert_close(ours, theirs)
    assert counts["run"]
    assert (counts["push"] == 0) == is_scripted


def pairs(*rows):
    return [(randn(n, 37, seed=i), randn(n, 37, seed=i + 99)) for i, n in enumerate(rows)]


def in_place(x, y):
    total = x * 2
    alias = total
    total += y
    x.add_(total.relu_())
    return alias, x * y


def views_across_a_drain(x, y):
    total = x + y
    left, right = total[:, :9], total.T
    left.sort(0).values.cumsum(0)
    left.mul_(3)
    return total, right + 1


def autocast_inside(x, y):
    total = x + y
    with torch.autocast("cpu"):
        product = total @ y.T
    return product.float() * 2


def new_memory(x, y):
    sums = x.cumsum(0)
    before = sums * 2
    sums.set_(y)
    return before + sums


def long_chain(x, y):
    for _ in range(150):
        x = x.tanh() + y
    return x


PROGRAMS = {
    "chain": lambda x, y: (x * y + 1).softmax(-1),
    "PyTorch between": lambda x, y: (x + y).cumsum(1).exp().sort().values * x,
    "random": lambda x, y: F.dropout(x * 2, 0.5) + torch.randn_like(y),
    "split": lambda x, y: torch.cat([each * 2 for each in (x + y).split(20, 1)][::-1], 1),
    "several results": lambda x, y: (*torch.var_mean(x + y, -1), (x - y).T, x),
    "unused": lambda x, y: [x * 3, y + 1][1],
    "sizes": lambda x, y: (z := x + y).reshape((*z.shape[:1], 37, 1)) / math.sqrt(z.size(0) * 2),
    "in place": in_place,
    "views across a drain": views_across_a_drain,
    "autocast": autocast_inside,
    "new memory": new_memory,
    "long": long_chain,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_script_gives_eagers_answers(counts, name, mode):
    with mode():
        check(counts, PROGRAMS[name], pairs(11, 11, 11, 11))


@pytest.mark.parametrize("name", ["chain", "sizes", "in place"])
def test_each_size_has_a_script_of_its_own(counts, name):
    check(counts, PROGRAMS[name], pairs(*[11, 5, 23] * 3), dynamic=True)


def test_inputs_that_shared_memory_need_not_later(counts):
    shared = [(x, x.view(11, 37)) for x, _ in pairs(11, 11)]
    check(counts, lambda x, y: x * 2 - y, shared + pairs(11, 11))


def test_an_input_is_read_before_its_data_is_replaced(counts):
    def program(x, y):
        before = x * 2
        x.data = y
        return before + x

    check(counts, program, pairs(11, 11, 11, 11))


def test_integers_are_in_the_key(counts):
    calls = [(randn(11, 37, seed=seed), n) for seed, n in enumerate([2, 2, 2, 3, 3, 3, 2])]
    check(counts, lambda x, n: x * (n + 1) - n, calls, dynamic=True)


def test_floats_are_in_the_key(counts):
    calls = [(randn(11, 37), scale) for scale in (0.5, 0.5, 0.5, 1.5, 2.5, 1.5, 1.5, 0.5)]
    check(counts, lambda x, scale: x * (scale * 2) + scale, calls, dynamic=True)


def test_an_input_that_is_written_and_then_read_as_a_number(counts):
    calls = [(randn(11, 37), torch.tensor(float(n))) for n in (1, 1, 1, 2)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(counts, lambda x, n: [n.add_(x[0, 0]), x * n.item() + 1], calls, is_scripted=False)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: x * y.sum().item() + 1,
        lambda x, y: x[y > 0] * 2 + 1,
        lambda x, y: x * checkpoint(lambda z: z.nonzero(), y > 0, use_reentrant=False).size(0),
    ],
    ids=["number", "shape", "shape in a subgraph"],
)
def test_what_a_script_could_not_repeat_is_captured_each_time(counts, program):
    options = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(options):
        check(counts, program, pairs(11, 11, 11, 11), is_scripted=False)


def test_python_that_is_allowed_in_a_graph_runs_each_time():
    scales = []
    scaled = torch.compiler.allow_in_graph(lambda x: x * len(scales))
    compiled = torch.compile(lambda x, y: scaled(x) + y, backend="braze", fullgraph=True)
    for x, y in pairs(11, 11, 11, 11):
        scales.append(None)
        assert torch.equal(compiled(x, y), x * len(scales) + y)


def test_a_subgraph_that_passes_a_tensor_on_still_draws(counts):
    def program(x, y):
        same, _ = checkpoint(lambda z: (z, torch.rand(3)), x * y, use_reentrant=False)
        return same + 1, torch.rand(3)

    check(counts, program, pairs(11, 11, 11, 11))


def test_a_broadcast_result_may_change_its_strides(counts):
    def program(x, y):
        heads = x.view(1, 11, 4, 8).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, y).expand(3, -1, -1, -1) * 2

    compiled = torch.compile(program, backend="braze")
    for seed, kernel in enumerate([SDPBackend.FLASH_ATTENTION] * 3 + [SDPBackend.MATH]):
        x, y = randn(11, 32, seed=seed), randn(11, 11, seed=seed)
        with sdpa_kernel(kernel):
            torch.testing.assert_close(compiled(x, y), program(x, y))


def test_pytorch_may_change_the_strides_of_a_result(counts):
    flips = [False, False, False, True]

    @torch.library.custom_op("scripts::copy", mutates_args=())
    def copied(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T if flips.pop(0) else x.clone()

    copied.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x, y: copied(x) * y, backend="braze")
    for x, y in pairs(11, 11, 11, 11):
        counts["push"] = 0
        assert torch.equal(compiled(x, y), x * y)
    assert not flips
    assert not counts["push"]


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_script_reads_the_weights_anew_and_keeps_no_tensor(counts, quantization):
    model = nn.Sequential(nn.Linear(64, 70), nn.GELU(), nn.LayerNorm(70)).eval()
    model = braze.quantize(model, quantization) if quantization else model
    compiled = torch.compile(model, backend="braze")
    for seed in range(5):
        model[2].weight.data = randn(70, seed=seed)
        model[0].bias.add_(1)
        x, counts["push"] = randn(11, 64, seed=seed), 0
        result = compiled(x)
        torch.testing.assert_close(result, model(x), atol=1e-4, rtol=1e-4)
        assert not result.requires_grad
        kept = weakref.ref(x), weakref.ref(result)
        del x, result
        gc.collect()
        assert [each() for each in kept] == [None, None]
    assert counts["run"]
    assert not counts["push"]


def test_gradients_flow_after_calls_without_them():
    model, x = nn.Sequential(nn.Linear(64, 70), nn.GELU()), randn(11, 64)
    compiled = torch.compile(model, backend="braze")
    for _ in range(3):
        compiled(x)
    with torch.enable_grad():
        ours, theirs = (
            [torch.autograd.grad(each(x).sum(), model[0].weight) for _ in range(3)]
            for each in (compiled, model)
        )
    assert_same(ours, theirs)


class Traced(Program, TorchFunctionMode):
    """A random program's calls as a graph, whose inputs are its fresh tensors."""

    def __init__(self, seed):
        self.graph, self.nodes, self.inputs = fx.Graph(), {}, []
        super().__init__(seed)
        with self:
            results = self.run(16)
        self.graph.output(tuple(map(self.node_of, results)))

    def node_of(self, value):
        return self.nodes[id(value)][1] if torch.is_tensor(value) else value

    def fresh(self, shape):
        with torch._C.DisableTorchFunction():
            tensor = super().fresh(shape)
            self.inputs.append(tensor.clone())
        self.nodes[id(tensor)] = tensor, self.graph.placeholder(f"x{len(self.inputs)}")
        return tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        parts = result if isinstance(result, tuple) else [result]
        if parts and torch.is_tensor(parts[0]):
            args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self.node_of)
            if getattr(torch.Tensor, func.__name__, None) is func:
                node = self.graph.call_method(func.__name__, args, kwargs)
            else:
                node = self.graph.call_function(func, args, kwargs)
            for at, part in enumerate(parts):
                item = (
                    self.graph.call_function(operator.getitem, (node, at))
                    if parts is result
                    else node
                )
                self.nodes[id(part)] = part, item
        return result


@pytest.mark.parametrize(("name", "seeds"), [("reference", range(200)), ("cpu", range(500, 510))])
def test_random_graphs_equal_eager_on_new_data(counts, name, seeds):
    scripted = 0
    for seed in seeds:
        traced = Traced(seed)
        graph = fx.GraphModule(nn.Module(), traced.graph)
        compiled = backend(graph, traced.inputs)
        for turn in range(4):
            counts.update(push=0, run=0)
            inputs = [torch.empty_like(x).copy_(x.roll(turn)) for x in traced.inputs]
            copies = [x.clone() for x in inputs]
            with settings.override(backend=name):
                results = [*compiled(*inputs), *inputs]
            torch.testing.assert_close(
                results, [*graph(*copies), *copies], rtol=0, atol=0, equal_nan=True, msg=str(seed)
            )
        scripted += counts["run"] and not counts["push"]
    assert scripted > len(seeds) / 2
