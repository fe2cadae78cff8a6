"""Plans are reused and restored, and a user's builder competes for them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import braze
from benchmarks import fusion_chains as chains
from braze.errors import StateError
from braze.fusion import Optimization
from tests.fusion.oracle import assert_same, fused, randn

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/fusion.md").read_text()
EXAMPLE = re.search(r"## A builder of your own.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]
X, Y, Z = (randn(9, 31, seed=seed) for seed in range(3))


@pytest.fixture
def builder():
    """The manual's example."""
    names = {}
    exec(EXAMPLE.partition("\nx, y, z")[0], names)
    return names["MultiplyAddBuilder"]


def multiply_add():
    return X * Y + Z


def test_new_sizes_and_scalars_reuse_a_plan():
    def program(x, scale):
        return chains.softmax(chains.rotary(x, x[0], x[1]) * scale, x > scale)

    fused(program, randn(9, 30), 0.5)
    compiles = braze.runtime.compile_count()
    for rows, columns, scale in [(9, 30, 2.5), (40, 6, -0.25), (3, 1000, 3.0)]:
        report = fused(program, randn(rows, columns), scale)
        assert (report.plans_built, report.fused_ops) == (0, 14)
    assert braze.runtime.compile_count() == compiles


def test_a_plan_serves_wherever_its_operations_recur():
    def layers(count):
        x = randn(5, 7)
        for _ in range(count):
            x = (x @ torch.eye(7)).softmax(-1) - 0.25
        return x

    fused(layers, 3)
    report = fused(layers, 8)
    assert (report.plans_built, report.kernels) == (0, 16)


def test_the_builder_with_the_higher_score_wins(builder):
    report = fused(multiply_add, builders=[builder()])
    assert list(report.fused) == [("multiply-add", ("mul", "add"))]
    modest = type("Modest", (builder,), {"score": 1})
    assert list(fused(multiply_add, builders=[modest()]).fused) == [("elementwise", ("mul", "add"))]
    longer = fused(lambda: multiply_add().exp(), builders=[builder()])
    assert list(longer.fused) == [("elementwise", ("mul", "add", "exp"))]


def test_a_builder_set_up_differently_does_not_inherit_plans(builder):
    class Choosy(builder):
        def __init__(self, names):
            self.names = names

        def add(self, operation):
            self.is_open = operation.name in self.names
            if self.is_open:
                super().add(operation)

    for names, winner in [({"mul", "add"}, "multiply-add"), ({"mul"}, "elementwise")]:
        report = fused(multiply_add, builders=[Choosy(names)])
        assert list(report.fused) == [(winner, ("mul", "add"))]


@pytest.mark.parametrize("error", [KeyboardInterrupt, StateError])
def test_a_failing_optimization_leaves_every_tensor_usable(builder, error):
    class Broken(Optimization):
        def prepare(self, operations):
            def run(frame):  # It gives no result, if it gets that far.
                if error is KeyboardInterrupt:
                    raise error

            return run

    def program(kept):
        with braze.fuse(builders=[broken()]):
            kept.append(multiply_add())

    broken = type(f"Raises{error.__name__}", (builder,), {"build": lambda self: Broken()})
    kept = []
    with pytest.raises(error):
        program(kept)
    assert_same(kept, [multiply_add()])


def test_a_second_process_restores_plans_with_no_builder_run_and_no_compile(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""{EXAMPLE}
import sys
x = torch.randn(int(sys.argv[1]), 600)
with braze.fuse(builders=[MultiplyAddBuilder()]) as second:
    y = (x * 2).softmax(-1)
torch.testing.assert_close(y, (x * 2).softmax(-1))
print(report.plans_built + second.plans_built, braze.runtime.compile_count(), second.kernels)
"""
    )
    environment = os.environ | {"BRAZE_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        subprocess.check_output([sys.executable, script, rows], env=environment, text=True)
        for rows in ("500", "700")
    )
    assert "multiply-add: mul, add" in second
    assert (first.splitlines()[-1], second.splitlines()[-1]) == ("2 2 1", "0 0 1")
