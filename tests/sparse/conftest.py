"""Random voxels, and the two backends."""

import pytest
import torch

import braze.sparse as sp
from braze import settings


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with settings.override(backend=request.param), torch.no_grad():
        yield request.param


@pytest.fixture(scope="session")
def scatter():
    def make(counts, *row, side=7, seed=0, dtype=torch.float32):
        """Items of `counts` voxels in a cube, with their rows in random order."""
        torch.manual_seed(seed)
        cube = torch.ones(side, side, side).nonzero()
        places = [cube[torch.randperm(len(cube))[:count]] for count in counts]
        items = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        coords = torch.column_stack((items, torch.cat(places))).int()
        return sp.SparseTensor(
            torch.randn(len(coords), *row).to(dtype), coords, (len(counts), *row)
        )

    return make


@pytest.fixture(scope="session")
def agree():
    def check(ours, oracle, leaves):
        """Values agree on the tuned kernels and the reference, and so do gradients."""
        with torch.no_grad():
            tuned = ours()
        actual, expected = ours(), oracle()
        torch.testing.assert_close(tuned, expected, atol=3e-5, rtol=1e-4)
        torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-4)
        seed = torch.randn_like(expected)
        gradients = (
            torch.autograd.grad(each, leaves, seed, materialize_grads=True)
            for each in (actual, expected)
        )
        torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-4)

    return check
