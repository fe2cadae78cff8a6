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
        places = [(row, column) for row in range(len(scalars)) for column in range(len(vectors))]
        # The shorter side stays in registers while the longer one passes through a single register.
        if len(scalars) < len(vectors):
            places.sort(key=lambda place: place[1])
        spread = [scalar.broadcast(vectors[0].lanes) for scalar in scalars]
        for row, column in places:
            total = self._sums[row][column]
            total.value = fma(spread[row], vectors[column], total.value)

    def __getitem__(self, index: tuple[int, int]) -> Value:
        row, vector = index
        return self._sums[row][vector].value
