"""`SparseConvTensor`."""

import copy
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, SupportsIndex, SupportsInt, TypeAlias

import torch
from torch import Tensor

from braze.errors import ArgumentError, ArgumentTypeError
from braze.ops import checks
from braze.sparse.spconv.sites import Links, Shape, Sites
from braze.sparse.triples import integer

__all__ = ["IndiceData", "SparseConvTensor", "expand_nd"]

Sizes: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def expand_nd(ndim: int, val: Sizes, name: str = "a size", low: int | None = None) -> list[int]:
    """One integer for each axis."""
    values = list(val) if isinstance(val, Iterable) else [val] * ndim
    if len(values) != ndim:
        raise ArgumentError(f"{name} is {val!r}; it must be one integer, or {ndim} of them")
    return [integer(name, each, low) for each in values]


class IndiceData(NamedTuple):
    """What a layer left under its `indice_key`. A submanifold one has no `links`."""

    source: Sites
    links: Links | None

    @property
    def is_subm(self) -> bool:
        return self.links is None

    @property
    def indices(self) -> Tensor:
        return self.source.indices.clone()

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.source.shape[1:])

    @property
    def out_indices(self) -> Tensor:
        return self.indices if self.links is None else self.links.target.indices.clone()


class SparseConvTensor:
    """`features` [voxels, channels] at `indices` [voxels, 1 + axes], with the batch first.

    Any attribute may be assigned or edited, so they are checked together when a layer reads them.
    The arguments after `indice_dict` tune or time spconv's CUDA kernels, and do nothing here.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[SupportsInt],
        batch_size: SupportsIndex,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        self.spatial_shape = [int(length) for length in spatial_shape]
        self.batch_size = integer("batch_size", batch_size, low=1)
        checks.indices("indices", indices, ("voxels", 1 + len(self.spatial_shape)))
        self.features, self.indices = features, indices
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark
        self.indice_dict = {} if indice_dict is None else indice_dict
        self._sites: Sites | None = None

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """The cells of `x` [batch, *axes, channels] that are not all zero."""
        present = (x != 0).any(-1)
        return cls(x[present], present.nonzero().int().contiguous(), x.shape[1:-1], len(x))

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def sites(self, indice_key: Hashable = None) -> Sites:
        """The indices as they now are, checked. Maps made for equal indices come with them."""
        checks.indices("indices", self.indices, ("voxels", 1 + len(self.spatial_shape)))
        checks.floats("features", self.features, (len(self.indices), "channels"))
        shape: Shape = (int(self.batch_size), *map(int, self.spatial_shape))
        keyed = self.find_indice_pair(indice_key)
        for known in (self._sites, keyed and keyed.source):
            if known is not None and known.matches(self.indices, shape):
                break
        else:
            known = Sites(self.indices, shape)
        self._sites = known
        return known

    def on_sites(self, features: Tensor, sites: Sites) -> "SparseConvTensor":
        """A tensor with other features and indices, and the same `indice_dict`."""
        result = self.replace_feature(features)
        if sites is not self._sites:
            result.indices, result.spatial_shape = sites.indices.clone(), list(sites.shape[1:])
            result._sites = sites
        return result

    def shadow_copy(self) -> "SparseConvTensor":
        """A new object that holds the same tensors."""
        result = copy.copy(self)
        result.spatial_shape = list(self.spatial_shape)
        return result

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        result = self.shadow_copy()
        result.features = feature
        return result

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        """Some of the rows. No inverse convolution can follow."""
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[batch, channels, *axes], or with the channels last, and zero where there is no voxel."""
        sites, channels = self.sites(), self.features.shape[1]
        batch, *axes = sites.shape
        shape = (batch, channels, *axes) if channels_first else (batch, *axes, channels)
        volume = self.features.new_zeros(shape)
        cells = volume.movedim(1, -1) if channels_first else volume
        cells[sites.indices.to(volume.device).unbind(1)] = self.features
        return volume

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self.features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        addend = other.features if isinstance(other, SparseConvTensor) else other
        return self.replace_feature(torch.add(self.features, addend))

    __radd__ = __add__


def sparse_input(value: Any, ndim: int | None = None) -> SparseConvTensor:
    """`value`, which a layer of `ndim` axes was called with."""
    if not isinstance(value, SparseConvTensor):
        raise ArgumentTypeError(f"the input must be a SparseConvTensor, not {type(value).__name__}")
    if ndim not in (None, len(value.spatial_shape)):
        raise ArgumentError(f"this layer is {ndim}D, but spatial_shape is {value.spatial_shape}")
    return value
