"""Seeded random arguments, in any layout, with poison around them."""

import math
from typing import Literal

import torch
from torch import Tensor

Layout = Literal["dense", "padded", "strided"]
"""Contiguous; with gaps between rows; or with gaps between all elements."""


class Data:
    """Makes a case's tensors. The same seed gives the same values on any device."""

    def __init__(self, seed: int, device: torch.device, layout: Layout) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device
        self.layout = layout

    def place(self, values: Tensor) -> Tensor:
        """`values` on the device, in the case's layout. Reading a gap gives NaN or a bad index."""
        if self.layout == "dense" or not values.ndim:
            return values.to(self.device)
        step = 2 if self.layout == "strided" else 1
        width = values.shape[-1] * step
        poison = math.nan if values.is_floating_point() else -(2**30)
        room = values.new_full((*values.shape[:-1], width + 5), poison, device=self.device)
        return room[..., 3 : 3 + width : step].copy_(values)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1) -> Tensor:
        return self.place((torch.randn(shape, generator=self.generator) * scale).to(dtype))

    def uniform(self, *shape: int) -> Tensor:
        return self.place(torch.rand(shape, generator=self.generator))

    def below(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return self.place(torch.randint(limit, shape, generator=self.generator, dtype=dtype))

    def shuffled(self, count: int) -> Tensor:
        """The numbers below `count`, on the host, in random order."""
        return torch.randperm(count, generator=self.generator)

    def integers(self, values: list[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return self.place(torch.tensor(values, dtype=dtype))
