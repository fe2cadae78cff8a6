"""Mesh extraction from only the cubes that the surface crosses.

TRELLIS hands FlexiCubes a full grid of 256^3 cubes, with 31 floats and 8 indices each. The same
FlexiCubes gives the same mesh from the few percent of them that it uses.
"""

import copy
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from braze.errors import StateError
from braze.sparse import SparseTensor

_CORNERS = [(n & 1, n >> 1 & 1, n >> 2) for n in range(8)]  # in FlexiCubes's order


class SurfaceExtractor:
    """Takes the place of TRELLIS's `SparseFeatures2Mesh`, for inference."""

    def __init__(self, dense: Any) -> None:
        self._dense = copy.copy(dense)
        del self._dense.reg_c, self._dense.reg_v
        self.res: int = dense.res

    def __call__(self, cubes: SparseTensor, training: bool = False) -> Any:
        if training:
            raise StateError("an accelerated mesh decoder is for inference: call its eval()")
        dense, res = self._dense, self.res
        part = partial(dense.get_layout, cubes.feats)
        strides = torch.tensor([(res + 1) ** 2, res + 1, 1])
        offsets = torch.tensor(_CORNERS) @ strides
        # A grid point is known by its flat index, and a cube by that of its lowest corner.
        given = cubes.coords[:, 1:].long() @ strides
        given_corners = given[:, None] + offsets

        counts = torch.bincount(given_corners.flatten(), minlength=(res + 1) ** 3).float()
        sdf = torch.zeros_like(counts)
        sdf.index_add_(0, given_corners.flatten(), (part("sdf") + dense.sdf_bias).flatten())
        sdf = torch.where(counts > 0, sdf / counts, 1.0)  # What was not decoded is outside.
        is_crossed = _crossed_cubes((sdf < 0).view(res + 1, res + 1, res + 1))
        crossed = is_crossed.nonzero() @ strides
        points, cube_points = torch.unique(crossed[:, None] + offsets, return_inverse=True)

        point_rows = _rows_among(given_corners, points, len(counts))
        point_counts = counts[points, None].clamp_(min=1)
        deform = _sum_rows(part("deform"), point_rows, len(points)) / point_counts
        colours = None
        if dense.use_color:
            colours = _sum_rows(part("color"), point_rows, len(points)) / point_counts
        cube_rows = _rows_among(given, crossed, len(counts))
        weights = _sum_rows(part("weights")[:, None], cube_rows[:, None], len(crossed))
        places = points[:, None] // strides % (res + 1)

        flexicubes = copy.copy(dense.mesh_extractor)
        flexicubes._get_case_id = partial(_case_ids, dense.mesh_extractor, is_crossed.flatten())
        with _UniquePairs():
            vertices, faces, _, colours = flexicubes(
                voxelgrid_vertices=places / res - 0.5 + torch.tanh(deform) / (2 * res),
                scalar_field=sdf[points],
                cube_idx=cube_points,
                resolution=res,
                beta=weights[:, :12],
                alpha=weights[:, 12:20],
                gamma_f=weights[:, 20],
                voxelgrid_colors=colours,
            )
        result = sys.modules[type(dense).__module__].MeshExtractResult
        return result(vertices=vertices, faces=faces, vertex_attrs=colours, res=res)


def _crossed_cubes(inside: Tensor) -> Tensor:
    res = len(inside) - 1
    corners_inside = torch.zeros(res, res, res, dtype=torch.uint8)
    for x, y, z in _CORNERS:
        corners_inside += inside[x : x + res, y : y + res, z : z + res]
    return (corners_inside > 0) & (corners_inside < len(_CORNERS))


def _rows_among(keys: Tensor, wanted: Tensor, limit: int) -> Tensor:
    """The position of each key in `wanted`, or `len(wanted)` if it is not there."""
    table = torch.full((limit,), len(wanted))
    table[wanted] = torch.arange(len(wanted))
    return table[keys]


def _sum_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Sum `values` [cubes, parts, width] by `rows` [cubes, parts], dropping the row `count`."""
    sums = values.new_zeros(count + 1, values.shape[2])
    for index in range(values.shape[1]):
        sums.index_add_(0, rows[:, index].contiguous(), values[:, index].contiguous())
    return sums[:count]


def _case_ids(flexicubes: Any, is_crossed: Tensor, inside: Tensor, _: Tensor, res: int) -> Any:
    """The one step that looks at a cube's neighbours, and so needs the cubes' places."""
    full = inside.new_zeros(len(is_crossed), inside.shape[1])
    full[is_crossed] = inside
    return flexicubes._get_case_id(full, is_crossed, res)


class _UniquePairs(TorchFunctionMode):
    """Sorts each pair of indices as one key. PyTorch's CPU `unique` makes a tensor of each row."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.unique or kwargs.get("dim") != 0 or args[0].shape[1:] != (2,):
            return func(*args, **kwargs)
        first, second = args[0].unbind(1)
        found = func(first << 32 | second, **kwargs | {"dim": None})
        keys, *more = found if isinstance(found, tuple) else (found,)
        pairs = torch.stack((keys >> 32, keys & 0xFFFFFFFF), 1)
        return (pairs, *more) if more else pairs
