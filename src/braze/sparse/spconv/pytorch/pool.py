"""Max and average pooling, by windows or over each item."""

from collections.abc import Hashable
from typing import Any, ClassVar

from torch import Tensor

from braze.backends.reference.layers import widen
from braze.sparse.spconv.core import ConvAlgo
from braze.sparse.spconv.pytorch.core import Sizes, SparseConvTensor, sparse_input
from braze.sparse.spconv.pytorch.modules import SparseModule
from braze.sparse.spconv.pytorch.window import WindowModule


def _reduce(rows: Tensor, groups: Tensor, count: int, how: str) -> Tensor:
    """The "amax" or "mean" of each group's rows. A group with none gives zero."""
    wide, groups = widen(rows), groups.to(rows.device).long()
    if how == "mean":
        sizes = groups.bincount(minlength=count).clamp(min=1)
        result = wide.new_zeros(count, rows.shape[1]).index_add_(0, groups, wide) / sizes[:, None]
    else:
        # PyTorch shares a maximum's gradient with a starting value that equals it.
        start = wide.new_full((count, rows.shape[1]), -float("inf"))
        result = start.scatter_reduce(0, groups[:, None].expand_as(rows), wide, how)
        result = result.masked_fill(groups.bincount(minlength=count)[:, None] == 0, 0)
    return result.to(rows.dtype)


class _Pool(WindowModule):
    _reduction: ClassVar[str]

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes = 3,
        stride: Sizes | None = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Hashable = None,
        *,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(ndim, *sizes, indice_key, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        x = sparse_input(input, self.ndim)
        links = self._link(x)
        rows = x.features.index_select(0, links.rows.to(x.features.device))
        features = _reduce(rows, links.sites, len(links.target), self._reduction)
        if self._reduction == "amax":
            features = features.relu()
        return self._result(x, features, links.source, links)


class SparseMaxPool(_Pool):
    """The largest value in each window, or zero if that is larger: spconv starts from zero."""

    _reduction = "amax"


class SparseAvgPool(_Pool):
    """The mean of the voxels that are present in each window."""

    _reduction = "mean"


class _Fixed(_Pool):
    """A pool whose class says how many axes it has. The stride defaults to the kernel's size."""

    _axes: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        **options: Any,
    ) -> None:
        sizes = kernel_size, stride, padding, dilation
        super().__init__(self._axes, *sizes, indice_key, algo=algo, **options)


class _GlobalPool(SparseModule):
    _reduction: ClassVar[str]

    def forward(self, input: SparseConvTensor) -> Tensor:
        sites = sparse_input(input).sites()
        return _reduce(input.features, sites.indices[:, 0], sites.shape[0], self._reduction)


class SparseGlobalMaxPool(_GlobalPool):
    """[batch, channels]: the largest value over each item's voxels."""

    _reduction = "amax"


class SparseGlobalAvgPool(_GlobalPool):
    """[batch, channels]: the mean over each item's voxels."""

    _reduction = "mean"


class SparseMaxPool1d(_Fixed, SparseMaxPool):
    _axes = 1


class SparseMaxPool2d(_Fixed, SparseMaxPool):
    _axes = 2


class SparseMaxPool3d(_Fixed, SparseMaxPool):
    _axes = 3


class SparseMaxPool4d(_Fixed, SparseMaxPool):
    _axes = 4


class SparseAvgPool1d(_Fixed, SparseAvgPool):
    _axes = 1


class SparseAvgPool2d(_Fixed, SparseAvgPool):
    _axes = 2


class SparseAvgPool3d(_Fixed, SparseAvgPool):
    _axes = 3
