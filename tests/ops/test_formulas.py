"""Formulas against PyTorch, on strided tensors and in place."""

import pytest
import torch
import torch.nn.functional as F

from braze.errors import ArgumentError
from braze.ops import formulas


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_norms_of_strided_heads_share_a_launch(rows):
    heads, gains = torch.randn(rows, 9, 37), torch.randn(3, 37)
    parts, out = [heads[:, :6:2], heads[:, 6:], heads[:, 6:]], torch.empty(rows, 9, 37)
    each_part = list(zip(parts, gains, out.split(3, dim=1), strict=True))
    formulas.run_together(
        *(formulas.rms_normed.bind(x, g, 0.1, 37, out=y) for x, g, y in each_part)
    )
    for x, gain, result in each_part:
        torch.testing.assert_close(result, F.rms_norm(x, (37,), gain, 0.1))


def test_a_row_that_is_written_in_place_does_not_depend_on_the_others():
    hidden, update, gain = torch.randn(41, 1100), torch.randn(41, 1100), torch.randn(1100)
    expected, alone = hidden + 0.3 * F.rms_norm(update, (1100,), gain, 1e-6), hidden[17:18].clone()
    formulas.add_rms_normed(hidden, update, gain, 1e-6, 1100, 0.3, out=hidden)
    formulas.add_rms_normed(alone, update[17:18], gain, 1e-6, 1100, 0.3, out=alone)
    torch.testing.assert_close(hidden, expected)
    assert alone.equal(hidden[17:18])


def test_a_result_of_another_shape_is_refused():
    with pytest.raises(ArgumentError, match="out"):
        formulas.multiply(torch.ones(3, 4), torch.ones(4), out=torch.empty(2, 4))
