"""How the matmul core multiplies a convolution's plain weight, which it packs during the call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from braze.backends.cpu.kernels.matmul.floats import FloatScheme
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel
from braze.backends.cpu.language import Array, Int, Kernel, Var, constant
from braze.backends.cpu.target import current_target
from braze.runtime.arithmetic import cdiv

_UNROLL = 4


@dataclass(frozen=True)
class NarrowScheme(FloatScheme):
    """Panels of `panel_vectors` vectors, which fit layers of 16, 32 or 96 channels exactly."""

    panel_vectors: int

    @property
    def width(self) -> int:
        return self.panel_vectors * self.target.lanes


@dataclass(frozen=True)
class PairScheme(NarrowScheme):
    """Each float32 of the rows and weights is really two bfloat16, which staging only moves.

    Products of bfloat16 are exact in float32, so this is twice as fast and no less accurate.
    """

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        dot, zero = self.target.bfloat16_dot, constant(0, torch.float32, k.lanes)
        assert dot is not None
        tile = [[Var(zero) for _ in self.vectors] for _ in rows]
        with k.loop(0, steps, _UNROLL) as first:
            ahead.fetch(len(rows), _UNROLL)
            for step in range(_UNROLL):
                words = panel.planes[0].offset(first).at(step).view(torch.int32, self.width)
                weights = [words[i] for i in self.vectors]
                for row, totals in zip(rows, tile, strict=True):
                    pair = row.offset(first).view(torch.int32, _UNROLL)[step]
                    for total, vector in zip(totals, weights, strict=True):
                        total.value = dot.step(total.value, vector, pair)
        for totals, row_sums in zip(tile, sums, strict=True):
            for i, total in zip(self.vectors, totals, strict=True):
                row_sums[i] += total.value


def plain_scheme(x: Tensor, weight: Tensor) -> tuple[FloatScheme, Tensor, Tensor]:
    """The scheme for `x` [voxels, in] and `weight` [out, taps, in], and both as it reads them."""
    target, kind = current_target(), NarrowScheme
    if target.bfloat16_dot is not None and _is_in_pairs(x) and _is_in_pairs(weight):
        kind, x, weight = PairScheme, x.view(torch.float32), weight.view(torch.float32)
    vectors = cdiv(len(weight), target.lanes)
    panel_vectors = cdiv(vectors, cdiv(vectors, target.tile_vectors))
    return kind(target, x.shape[1], torch.float32, panel_vectors), x, weight


def _is_in_pairs(tensor: Tensor) -> bool:
    counts = tensor.shape[-1], tensor.storage_offset(), *tensor.stride()[:-1]
    is_even = tensor.shape[-1] > 0 and not any(count % 2 for count in counts)
    return tensor.dtype == torch.bfloat16 and is_even
