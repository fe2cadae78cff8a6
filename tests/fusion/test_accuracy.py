"""Fused reductions on flat, offset, huge and tiny values."""

import pytest
import torch
import torch.nn.functional as F

import braze
from braze import settings
from tests.fusion.accuracy import hard_rows, less_accurate_than_eager


def test_layer_norm_of_a_constant_is_zero():
    x = torch.full((512, 768), 3.3)
    with settings.override(fusion_min_elements=None), braze.fuse() as report:
        y = F.layer_norm(x, (768,), eps=1e-12)
    assert report.kernels == 1
    assert not y.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_reductions_are_as_accurate_as_eager(dtype):
    for width in (7, 1031):
        assert less_accurate_than_eager(hard_rows(width, dtype)) == []


def test_the_error_does_not_grow_with_the_row():
    rows = hard_rows(20001, torch.float32)
    chosen = {name: x for name, x in rows.items() if name.endswith(("times 5", "times 1e+10"))}
    assert less_accurate_than_eager(chosen) == []
