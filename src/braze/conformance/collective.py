"""The cases for the all-reduce. One rank runs; the others seem to have posted every round."""

import torch

from braze.conformance.data import Data
from braze.conformance.runner import Trial, variants_of
from braze.ops import RmsNorm, collective
from braze.ops.collective import DTYPES, Word


def all_reduce(
    data: Data,
    rows: int,
    width: int,
    ranks: int = 3,
    capacity: int = 2600,
    dtype: torch.dtype = torch.float32,
    fused: bool = False,
    wide: bool = True,
) -> Trial:
    x, posted = data.normal(rows, width, dtype=dtype), data.normal(2, ranks, capacity, dtype=dtype)
    norm = RmsNorm(data.normal(width), 1e-3) if fused else None
    residual = data.normal(rows, width, dtype=dtype) if fused else None

    def run() -> torch.Tensor:
        control = torch.zeros(ranks, Word.COUNT, dtype=torch.int64, device=data.device)
        control[1:, Word.ROUND] = 2**40
        signature = x.numel() * len(DTYPES) + DTYPES.index(dtype)
        control[1:, Word.SIGNATURE : Word.SIGNATURE + 2] = signature
        slots = posted.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        exchange = collective.Exchange(control, slots, rank=0, timeout=1.0, spins=0)
        scale = 0.22 if fused else 1.0
        return collective.all_reduce(
            x, exchange, norm=norm, scale=scale, residual=residual, wide=wide
        )

    return Trial(run)


CASES = tuple(
    variants_of(
        all_reduce,
        {"rows": 1, "width": 1},
        {"rows": 0, "width": 131},
        {"rows": 2, "width": 0},
        {"rows": 47, "width": 131},
        {"rows": 2, "width": 6007},
        {"rows": 47, "width": 131, "fused": True},
        {"rows": 3, "width": 2999, "fused": True},
        {"rows": 5, "width": 77, "dtype": torch.float16},
        {"rows": 5, "width": 77, "dtype": torch.bfloat16, "wide": False},
    )
)
