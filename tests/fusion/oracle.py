"""Running a program with and without fusion, and comparing the two."""

import torch

import braze


def assert_same(actual, expected, exact=False):
    """Dtype, shape, strides and values. `exact` includes the sign of zero."""
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted, exact)
        return
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    for size, got, wanted in zip(expected.shape, actual.stride(), expected.stride(), strict=True):
        assert size <= 1 or got == wanted
    if exact:
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | actual.isnan())


def compared(program, *args, exact=False, builders=()):
    """Check `program` against eager PyTorch. The caller checks the report for what fused."""
    expected = program(*args)
    with braze.fuse(builders=builders) as report:
        actual = program(*args)
    assert_same(actual, expected, exact)
    return report


def fused(program, *args, **options):
    """`compared`, for a program of which something must fuse."""
    report = compared(program, *args, **options)
    assert report.fused_ops, f"nothing was fused:\n{report}"
    return report


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
