"""The kernel language, and the example in its manual."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.language import maths
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import TARGETS, probed_target

BOTH = pytest.mark.parametrize(
    "target", [probed_target(), TARGETS["generic"]], ids=lambda t: t.name
)


@kernel
def apply(k, x, out, *, function):
    for i in k.vectors(x.size(0)):
        out[i] = getattr(maths, function)(x[i]) if function else x[i]


def applied(x, dtype=torch.float32, function=None, target=None):
    out = torch.empty(len(x), dtype=dtype)
    apply(x, out, function=function, target=target)
    return out


@BOTH
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_converts_exactly(target, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_close(applied(every, target=target), every.float(), atol=0, rtol=0, equal_nan=True)

    exact = every.float().sort().values
    ties = ((exact[1:].double() + exact[:-1].double()) / 2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    x = torch.cat((exact, ties, *near, torch.tensor([65519.0, 65520, 1e9, -3e38, 1e-40])))
    assert_close(applied(x, dtype, target=target), x.to(dtype), atol=0, rtol=0, equal_nan=True)


@BOTH
@pytest.mark.parametrize(
    ("function", "oracle", "atol"),
    [
        ("exp", torch.exp, 1e-44),
        ("tanh", torch.tanh, 0),
        ("silu", F.silu, 1e-35),
        ("relu", F.relu, 0),
        ("gelu", F.gelu, 5e-7),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), 2e-7),
    ],
)
def test_elementary_functions(target, function, oracle, atol):
    sizes = torch.cat((torch.logspace(-30, 3, 3001), torch.linspace(0, 110, 20001)))
    x = torch.cat((sizes, -sizes, torch.tensor([torch.nan])))
    actual = applied(x, function=function, target=target)
    assert_close(actual, oracle(x.double()).float(), atol=atol, rtol=5e-7, equal_nan=True)


@pytest.mark.parametrize("schedule", ["static", "dynamic", "sliced", "shared"])
@pytest.mark.parametrize("count", [0, 1, 1001])
def test_each_index_is_visited_once_per_barrier(schedule, count):
    @kernel
    def visit(k, visits, *, schedule):
        with k.loop(5):
            if schedule in ("static", "dynamic"):
                loop = k.parallel(visits.size(0), dynamic=schedule == "dynamic")
            else:
                loop = k.stealing(visits.size(0), k.threads > (0 if schedule == "sliced" else 9999))
            with loop as index:
                visits.fetch_add(index)
            k.barrier()

    visits = torch.zeros(count, dtype=torch.int64)
    visit(visits, schedule=schedule)
    assert visits.tolist() == [5] * count


def test_a_workspace_is_shared_after_a_barrier():
    @kernel
    def reverse(k, x, shared, out):
        with k.parallel(x.size(0)) as index:
            shared[index] = x[index]
        k.barrier()
        with k.parallel(x.size(0)) as index:
            out[index] = shared[x.size(0) - 1 - index]

    x, out = torch.randn(100_000), torch.empty(100_000)
    reverse(x, Workspace(torch.float32, (100_000,)), out)
    assert torch.equal(out, x.flip(0))


def test_a_python_if_on_a_value_is_explained():
    @kernel
    def mistaken(k, x):
        if x[0] > 0:
            x[0] = 1

    with pytest.raises(TypeError, match=r"k\.when"):
        mistaken(torch.ones(1))


def test_the_manuals_example_runs(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text()
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    names = runpy.run_path(str(script))
    assert_close(names["out"], names["x"].softmax(-1))
