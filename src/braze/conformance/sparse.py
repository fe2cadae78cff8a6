"""The cases for sparse voxels."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, product

import torch

from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of
from braze.ops import sparse as ops

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The reference multiplies a packed weight by inputs that it has not rounded.
_INPUT_ROUNDING = 0.02


def neighbour_map(
    data: Data,
    voxels: int,
    sites: int,
    corner: int = 0,
    reach: int = 1,
    index_dtype: torch.dtype = torch.int32,
    axes: int = 3,
    grid_size: int = 1024,
) -> Trial:
    """Voxels fall in a cube of 11 at `corner`, some of them twice. Sites stray outside it."""

    def scatter(count: int, low: int, high: int) -> torch.Tensor:
        shape = count, 1 + axes
        coords = torch.randint(low, high, shape, generator=data.generator, dtype=index_dtype)
        coords[:, 0] %= 3
        return data.place(coords)

    coords, near = scatter(voxels, corner, corner + 11), scatter(sites, corner - 2, corner + 13)
    steps = [*product((-reach, 0, reach), repeat=axes)]
    offsets = data.place(torch.tensor(steps, dtype=index_dtype))
    return Trial(lambda: ops.neighbour_map(coords, near, offsets, grid_size=grid_size))


def sparse_conv(
    data: Data,
    voxels: int,
    sites: int,
    depth: int,
    columns: int,
    taps: int = 5,
    dtype: torch.dtype = F32,
    bias: bool = True,
    format: str | None = None,
    activation: str | None = None,
    residual: bool = False,
    scale: bool = False,
) -> Trial:
    """About half of the neighbours are absent. With a `format`, the weight is packed."""
    x = data.normal(voxels, depth, dtype=dtype)
    plain = data.normal(columns, taps, depth, dtype=dtype, scale=max(depth * taps, 1) ** -0.5)
    weight = plain if format is None else ops.pack_conv_weight(plain, format)
    rows = torch.randint(-voxels - 1, voxels, (taps, sites), generator=data.generator)
    neighbours = data.place(rows.clamp(min=-1).int())
    offsets = data.normal(columns, dtype=dtype) if bias else None
    factors = data.uniform(columns) if scale else None
    skip = data.normal(sites, columns, dtype=dtype) if residual else None
    return Trial(
        lambda: ops.sparse_conv(
            x, weight, neighbours, offsets, scale=factors, activation=activation, residual=skip
        ),
        0.0 if format in (None, "none") else _INPUT_ROUNDING,
    )


def indexed_attention(
    data: Data,
    lengths: Sequence[tuple[int, int]],
    size: int,
    value_size: int,
    dtype: torch.dtype = F32,
) -> Trial:
    """`lengths` has each window's numbers of queries and of keys."""
    query_starts, key_starts = ([0, *accumulate(pair[i] for pair in lengths)] for i in (0, 1))
    query = data.normal(query_starts[-1], 3, size, dtype=dtype)
    key, value = (data.normal(97, 3, each, dtype=dtype) for each in (size, value_size))
    rows = data.place(data.shuffled(len(query))), data.below(len(key), key_starts[-1])
    starts = data.integers(query_starts), data.integers(key_starts)
    return Trial(lambda: ops.indexed_attention(query, key, value, *rows, *starts))


def group_norm(
    data: Data,
    lengths: Sequence[int],
    width: int,
    groups: int,
    dtype: torch.dtype = F32,
    affine: bool = True,
) -> Trial:
    x = data.normal(sum(lengths), width, dtype=dtype).add_(3)
    starts = data.integers([0, *accumulate(lengths)])
    weight, bias = (data.normal(width) if affine else None for _ in range(2))
    return Trial(lambda: ops.group_norm(x, starts, groups, weight, bias))


def head_norm(
    data: Data, rows: int, size: int, dtype: torch.dtype = F32, scale: float = 1
) -> Trial:
    x, weight = data.normal(rows, 3, size, dtype=dtype, scale=scale), data.normal(3, size)
    return Trial(lambda: ops.head_norm(x, weight))


def activate(data: Data, rows: int, activation: str, dtype: torch.dtype = F32) -> Trial:
    x = data.normal(rows, 37, dtype=dtype, scale=3)
    return Trial(lambda: ops.activate(x, activation))


def _convolution() -> Iterator[Case]:
    yield from variants_of(
        neighbour_map,
        {},
        {"voxels": 0},
        {"sites": 0},
        {"voxels": 1},
        {"corner": 1013, "reach": 3},
        {"reach": 1024, "index_dtype": torch.int64},
        {"corner": 40_000, "grid_size": 40_011},
        {"axes": 2, "corner": 5, "grid_size": 16},
        {"axes": 4, "sites": 99},
        voxels=1500,
        sites=1100,
    )
    yield from variants_of(
        sparse_conv,
        {},
        {"voxels": 0},
        {"sites": 0},
        {"sites": 1, "columns": 1, "taps": 1},
        {"taps": 0},
        {"sites": 1500, "taps": 27},
        {"columns": 601},
        {"depth": 0},
        {"depth": 1, "bias": False},
        {"depth": 601, "dtype": F16},
        {"depth": 64, "columns": 64, "dtype": BF16},
        {"depth": 231, "dtype": BF16},
        {"depth": 32, "activation": "relu", "residual": True, "scale": True},
        {"format": "none", "columns": 130, "dtype": BF16, "bias": False, "residual": True},
        {"format": "int8", "depth": 450, "columns": 70, "taps": 3, "activation": "silu"},
        voxels=90,
        sites=71,
        depth=19,
        columns=37,
    )


def _attention() -> Iterator[Case]:
    yield from variants_of(
        indexed_attention,
        {},
        {"lengths": ()},
        {"lengths": ((1, 1),) * 40},
        {"size": 19, "value_size": 37},
        {"dtype": F16},
        lengths=((1, 1), (0, 9), (70, 70), (4, 0), (33, 290), (230, 17), (50, 256), (200, 257)),
        size=64,
        value_size=64,
    )


def _rows() -> Iterator[Case]:
    yield from variants_of(
        group_norm,
        {},
        {"lengths": ()},
        {"lengths": (0, 0)},
        {"groups": 1, "affine": False},
        {"width": 96, "groups": 32, "dtype": F16},
        lengths=(5, 0, 1, 64, 333, 0),
        width=21,
        groups=3,
    )
    yield from variants_of(
        head_norm,
        {},
        {"rows": 0},
        {"scale": 0},
        {"scale": 1e-14},
        {"size": 64, "dtype": F16},
        rows=11,
        size=19,
    )
    yield from variants_of(
        activate,
        {"activation": "silu"},
        {"activation": "silu", "rows": 0},
        {"activation": "gelu"},
        {"activation": "gelu_tanh", "dtype": BF16},
        {"activation": "relu"},
        rows=9,
    )


CASES: tuple[Case, ...] = (*_convolution(), *_attention(), *_rows())
