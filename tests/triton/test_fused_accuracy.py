"""Fused reductions on flat, offset, huge and tiny values."""

import pytest
import torch

from tests.fusion.accuracy import REDUCTIONS, hard_rows, less_accurate_than_eager

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reductions_are_as_accurate_as_eager(device, dtype):
    rows = hard_rows(768, dtype)
    if dtype == torch.bfloat16:  # The interpreter misreads it when it is subnormal.
        rows = {name: x for name, x in rows.items() if x.abs().max() > 1e-35}
    assert less_accurate_than_eager(rows, device) == []


def test_the_error_does_not_grow_with_the_number_of_tiles(device, gpu_tiles):
    rows = {"flat": torch.full((1, 300_001), 3.3)}
    chosen = {name: REDUCTIONS[name] for name in ("sum", "layer_norm")}
    assert less_accurate_than_eager(rows, device, chosen) == []
