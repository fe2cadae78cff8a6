"""The innermost loop of every float product: a tile of sums held in registers."""

from collections.abc import Sequence

import torch

from braze.backends.cpu.language import Kernel, Value, Var, constant, fma


class Tile:
    """`rows` by `vectors` running sums, which start at zero."""

    def __init__(self, k: Kernel, rows: int, vectors: int) -> None:
        zero = constant(0, torch.float32, k.lanes)
        self._sums = [[Var(zero) for _ in range(vectors)] for _ in range(rows)]

    def add(self, scalars: Sequence[Value], vectors: Sequence[Value]) -> None:
        """Add `scalars[row] * vectors[column]` to each sum."""
        for scalar, sums in zip(scalars, self._sums, strict=True):
            spread = scalar.broadcast(vectors[0].lanes)
            for vector, total in zip(vectors, sums, strict=True):
                total.value = fma(spread, vector, total.value)

    def __getitem__(self, index: tuple[int, int]) -> Value:
        row, vector = index
        return self._sums[row][vector].value
