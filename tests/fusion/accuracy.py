"""Holding fused reductions to eager PyTorch's accuracy, with float64 as the judge of both."""

import math

import torch
import torch.nn.functional as F

import braze
from braze import settings
from tests.fusion.oracle import randn

# A reduction alone is left to PyTorch, so some follow a product by 1.
REDUCTIONS = {
    "sum": lambda x: (x * 1).sum(-1, keepdim=True),
    "mean": lambda x: (x * 1).mean(-1, keepdim=True),
    "amax": lambda x: (x * 1).amax(-1, keepdim=True),
    "var": lambda x: x.var(-1, keepdim=True),
    "std": lambda x: x.std(-1, keepdim=True),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-12),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-12),
}


def hard_rows(width, dtype):
    """Flat, offset and random rows, from subnormal magnitudes to the largest."""
    noise = randn(3, width, dtype=torch.float64).clamp(-1.5, 1.5)
    flat = torch.tensor([[0.66], [-1.0], [1.37]], dtype=torch.float64).expand(3, width)
    spike = flat / 1000
    spike[:, 0] = 1
    kinds = {"flat": flat, "random": noise, "spike": spike}
    kinds |= {f"offset by {ratio}": flat + noise / ratio for ratio in (1e2, 1e4, 1e6)}
    limits = torch.finfo(dtype)
    scales = (limits.tiny, 1e-30, 1e-3, 5, 1e10, 1e19, 1e30, limits.max / 1.6)
    return {
        f"{kind}, times {scale:.2g}": (rows * scale).to(dtype)
        for kind, rows in kinds.items()
        for scale in scales
        if limits.tiny <= scale < limits.max
    }


def _error(result, exact):
    """For each row. The rounded exact value has none, even if it is infinite."""
    error = (result.double() - exact).abs().nan_to_num(math.inf, math.inf)
    return error.where(result != exact.to(result.dtype), 0).amax(-1)


def less_accurate_than_eager(groups, device="cpu", reductions=REDUCTIONS):
    """The reductions and groups of rows whose error passes twice eager's by 4 ulps."""
    x = torch.cat(list(groups.values()))
    with settings.override(fusion_min_elements=0), braze.fuse() as report:
        on_device = x.to(device)
        results = {name: reduce(on_device) for name, reduce in reductions.items()}
    assert report.fused_ops >= len(reductions)
    assert not [name for name, _ in report.unfused if name in reductions]

    failures = []
    for name, reduce in reductions.items():
        exact, eager = reduce(x.double()), reduce(x)
        limits = torch.finfo(eager.dtype)
        # A sum that cancels is only as exact as its terms.
        size = reduce(x.double().abs()) if name in ("sum", "mean") else exact.abs()
        ulp = limits.eps * size.amax(-1).clamp(limits.tiny, limits.max)
        is_worse = _error(results[name].cpu(), exact) > 2 * _error(eager, exact) + 4 * ulp
        by_group = is_worse.view(len(groups), -1).any(-1)
        failures += [(name, group) for group, bad in zip(groups, by_group, strict=True) if bad]
    return failures
