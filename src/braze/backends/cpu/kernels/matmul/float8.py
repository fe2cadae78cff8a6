"""Products with float8 weights. No integer holds their range, so the arithmetic is float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from braze.backends.base.quantized import QuantizedMatrix
from braze.backends.cpu.kernels.matmul.codes import QuantizedScheme, widen_scale
from braze.backends.cpu.kernels.matmul.prefetch import Prefetcher
from braze.backends.cpu.kernels.matmul.scheme import Panel, Reader, Record, Scheme
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.language import Array, Int, Kernel, Lanes, Value, fma, storage

_CODE_PLANES = 4
# An E4M3's bits, moved into place in a float16, read as this many times too small.
_REBIAS = 2.0**8


@dataclass(frozen=True)
class Float8Scheme(QuantizedScheme):
    """A step is a group. Its weights are dealt out over planes, as float32 if `is_wide`."""

    is_wide: bool = False

    @property
    def step_size(self) -> int:
        return self.format.group

    @property
    def row_step(self) -> Record:
        return Record(torch.float32, self.step_size)

    @property
    def planes(self) -> tuple[Record, ...]:
        dtype = torch.float32 if self.is_wide else torch.int8
        codes = Record(dtype, self.step_size // _CODE_PLANES * self.width)
        return *[codes] * _CODE_PLANES, Record(self.format.scale_dtype, self.width)

    @property
    def tile_heights(self) -> tuple[int, ...]:
        return self.target.tile_rows, 4, 2, 1

    @property
    def adds_each_step(self) -> bool:
        return True

    @property
    def widened(self) -> Scheme:
        return replace(self, is_wide=True)

    def to_planes(self, matrix: QuantizedMatrix) -> list[Tensor]:
        codes = matrix.codes.view(torch.int8)
        return [*(codes[:, plane::_CODE_PLANES] for plane in range(_CODE_PLANES)), matrix.scales]

    def from_planes(self, planes: Sequence[Tensor]) -> dict[str, Tensor]:
        codes = torch.stack(list(planes[:-1]), 2).flatten(1)
        return {"codes": codes.view(torch.uint8), "scales": planes[-1]}

    def stage_row(self, k: Kernel, read: Reader, row: Array) -> None:
        for i in k.vectors(self.stored_depth):
            row[i] = read(i) * _REBIAS

    def widen(self, k: Kernel, panel: Panel, steps: Int, wide: Panel) -> None:
        with k.loop(steps) as step:
            (*codes, scales), (*floats, wide_scales) = panel.at(step), wide.at(step)
            wide_scales[Lanes(0, self.width)] = scales[Lanes(0, self.width)]
            for i in k.vectors(self.planes[0].size, self.width):
                for source, plane in zip(codes, floats, strict=True):
                    plane[i] = self._load(source, i)

    def multiply(
        self,
        k: Kernel,
        rows: Sequence[Array],
        panel: Panel,
        steps: Int,
        sums: Sequence[Array],
        ahead: Prefetcher,
    ) -> None:
        with k.loop(steps) as step:
            *planes, scales = panel.at(step)
            tile = Tile(k, len(rows), len(self.vectors))
            with k.loop(self.step_size // _CODE_PLANES) as place:
                ahead.fetch(len(rows), _CODE_PLANES / self.step_size)
                for number, plane in enumerate(planes):
                    weights = self._load(plane, Lanes(place * self.width, self.width))
                    inputs = [row[step, place * _CODE_PLANES + number] for row in rows]
                    starts = range(0, self.width, k.lanes)
                    tile.add(inputs, [weights[start : start + k.lanes] for start in starts])
            for vector, i in enumerate(self.vectors):
                scale = widen_scale(scales[i])
                for row, total in enumerate(sums):
                    total[i] = fma(tile[row, vector], scale, total[i])

    def unpack(
        self, k: Kernel, panel: Panel, column: Value, write: Callable[[Lanes, Value], None]
    ) -> None:
        with k.loop(self.steps) as step, k.loop(self.step_size // _CODE_PLANES) as place:
            *planes, scales = panel.at(step)
            for number, plane in enumerate(planes):
                level = self._load(plane, Lanes(place * self.width + column, 1)) * _REBIAS
                index = step * self.step_size + place * _CODE_PLANES + number
                write(Lanes(index, 1), level * widen_scale(scales[Lanes(column, 1)]))

    def _load(self, plane: Array, i: Lanes) -> Value:
        """Weights over `_REBIAS`. By way of float16, subnormal ones cost no more than others."""
        if self.is_wide:
            return plane[i]
        return storage.widen(plane[i].to(torch.int16) << 7 & ~0x4000, torch.float16)
