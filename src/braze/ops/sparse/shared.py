"""What the operators for sparse voxels share."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor

from braze import settings
from braze.backends.base.calls import Call
from braze.errors import ArgumentError
from braze.ops import checks, dispatch


def check_starts(name: str, starts: Tensor, length: int | str, rows: int) -> None:
    """`starts` cuts `rows` rows into spans. There may be one a voxel, so no Python loops."""
    checks.indices(name, starts, (length,))
    if not len(starts) or starts[0] != 0 or starts[-1] != rows or (starts[1:] < starts[:-1]).any():
        raise ArgumentError(f"{name} must run from 0 to the {rows} rows, and never decrease")


def run(
    call: Call, output: dispatch.Output, in_place: Sequence[Tensor] = (), *, in_pytorch: bool
) -> Tensor:
    """Carry out `call`, on the reference backend if a setting asked for PyTorch."""
    with settings.override(backend="reference") if in_pytorch else nullcontext():
        return dispatch.run(call, [output], in_place)[0]
