"""Which pixels a set of triangles covers, for baking a texture and for the preview."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_CANDIDATES = 1 << 20  # Pixels tested at a time, which bounds the memory.


class Fragments(NamedTuple):
    """Covered pixels, by flat index, each with its triangle and its barycentric weights."""

    pixels: Array
    triangles: Array
    weights: Array

    def interpolate(self, corner_values: Array) -> Array:
        """From [triangles, 3, width] to [fragments, width]."""
        result: Array = np.einsum("nc,ncw->nw", self.weights, corner_values[self.triangles])
        return result


def rasterize(corners: Array, size: int) -> Iterator[Fragments]:
    """The pixel centres inside `corners` [triangles, 3, 2], which are (column, row) in 0..1."""
    corners = corners.astype(np.float64) * size - 0.5
    first, second = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
    areas = _cross(first, second)
    low = np.ceil(corners.min(1)).clip(0, size).astype(np.int64)
    extents = np.floor(corners.max(1)).clip(-1, size - 1).astype(np.int64) + 1 - low
    counts = extents.prod(1) * (areas != 0)
    ends = counts.cumsum()
    total = int(counts.sum())
    for start in range(0, total, _CANDIDATES):
        numbers = np.arange(start, min(start + _CANDIDATES, total))
        triangles = np.searchsorted(ends, numbers, side="right")
        rows, columns = np.divmod(numbers - (ends - counts)[triangles], extents[triangles, 0])
        places = low[triangles] + np.column_stack((columns, rows))
        offsets = places - corners[triangles, 0]
        along_first = _cross(offsets, second[triangles]) / areas[triangles]
        along_second = _cross(first[triangles], offsets) / areas[triangles]
        weights = np.column_stack((1 - along_first - along_second, along_first, along_second))
        inside = (weights > -1e-9).all(1)
        yield Fragments(places[inside] @ (1, size), triangles[inside], weights[inside])


def _cross(first: Array, second: Array) -> Array:
    result: Array = first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]
    return result
