"""What the engine relies on to notice numbers that are not finite, in every backend."""

import pytest
import torch

from braze import ops, settings

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, params=["triton", "cpu", "reference"])
def _backend(request, device):
    with settings.override(backend=request.param):
        with device if request.param == "triton" else torch.device("cpu"):
            yield


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_no_distribution_gives_minus_one(temperature):
    logits = torch.randn(5, 203)
    logits[0, 202], logits[1, 7], logits[2] = torch.nan, torch.inf, -torch.inf
    logits[3, 1:], logits[4, 9] = -torch.inf, 100
    options = [torch.tensor([each] * 5) for each in (temperature, 3, 0.9, 0.0, 0.5)]
    assert ops.sample(logits, *options).tolist() == [-1, -1, -1, 0, 9]


def attend(keys, values, table, window=None):
    caches = (
        torch.full((4, 1, 16, 16), torch.nan).half(),
        torch.full((4, 1, 16, 16), torch.nan).half(),
    )
    ops.write_kv(keys, values, *caches, torch.arange(len(keys)))
    lengths = torch.tensor([len(keys)])
    return ops.paged_attention(
        torch.ones(1, 1, 16),
        *caches,
        torch.tensor([table]),
        torch.tensor([0, 1]),
        lengths,
        window=window,
    )


@pytest.mark.parametrize("number", [-65520.0, 1e6, -torch.inf])
def test_a_key_beyond_the_caches_range_spoils_the_result(number):
    keys, values = torch.randn(2, 5, 1, 16)
    keys[2, 0, 3] = -65519
    assert attend(keys, values, [0]).isfinite().all()
    keys[2, 0, 3] = number
    assert attend(keys, values, [0]).isnan().all()


def test_pages_before_the_window_may_hold_anything():
    keys, values = torch.randn(2, 40, 1, 16)
    assert attend(keys, values, [3, 1, 2], window=24).equal(
        attend(keys, values, [0, 1, 2], window=24)
    )
