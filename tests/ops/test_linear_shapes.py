"""Plain weights of any shape share one kernel."""

import pytest
import torch
import torch.nn.functional as F

from braze import ops
from braze.backends.cpu.kernels.matmul import epilogue, linear
from braze.runtime.compiles import compile_count


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [
        (torch.float32, False),
        (torch.float32, True),
        (torch.bfloat16, False),
        pytest.param(torch.bfloat16, True, marks=pytest.mark.slow),
        pytest.param(torch.float16, False, marks=pytest.mark.slow),
        pytest.param(torch.float16, True, marks=pytest.mark.slow),
    ],
)
def test_new_shapes_compile_nothing(dtype, transposed):
    def check(rows, depth, columns):
        # NaN lies just past each row, where a kernel that pads must not look.
        x = F.pad(torch.randn(rows, depth), (0, 9), value=torch.nan).to(dtype)[:, :depth]
        weight = torch.randn(columns, depth).to(dtype)
        result = ops.linear(x, weight.T.contiguous().T if transposed else weight)
        expected = (x.double() @ weight.double().T).to(dtype)
        torch.testing.assert_close(result, expected, atol=2e-4, rtol=torch.finfo(dtype).eps)

    def counts():  # A kernel from the cache on disk is loaded, but not compiled.
        return compile_count(), len(linear.linear._loaded), len(epilogue.epilogue._loaded)

    check(30, 40, 50)
    before = counts()
    for number, depth in enumerate((2, 7, 8, 24, 95, 96, 97, 104, 192, 200, 389, 1024)):
        for columns in (1, 2, 4, 5, 16, 17, 33, 49, 64, 65, 150):
            check((1, 3, 7, 13, 70)[(number + columns) % 5], depth, columns)
    assert counts() == before


def test_a_new_epilogue_reuses_the_product():
    x, weight, bias = torch.randn(30, 40), torch.randn(50, 40), torch.randn(50)
    ops.linear(x, weight)
    before = len(linear.linear._loaded)
    result = ops.linear(x, weight, bias, activation="silu", out=torch.empty(30, 50).half())
    torch.testing.assert_close(result, F.silu(F.linear(x, weight, bias)).half())
    assert len(linear.linear._loaded) == before
