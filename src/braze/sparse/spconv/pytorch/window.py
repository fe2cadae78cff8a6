"""What convolutions and pools share: a window's sizes, and `indice_key`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from braze.errors import ArgumentError
from braze.ops import checks
from braze.sparse.spconv.core import ConvAlgo
from braze.sparse.spconv.pytorch.core import IndiceData, Sizes, SparseConvTensor, expand_nd
from braze.sparse.spconv.pytorch.modules import SparseModule
from braze.sparse.spconv.pytorch.ops import get_conv_output_size, get_deconv_output_size
from braze.sparse.spconv.sites import Links, Sites, Window, link

_VOXEL_COUNT = "max_num_voxels_during_training"


class WindowModule(SparseModule):
    """A layer that slides a window over `ndim` axes."""

    def __init__(
        self,
        ndim: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        indice_key: Hashable,
        algo: ConvAlgo | None,
        record_voxel_count: bool,
        name: str | None,
    ) -> None:
        super().__init__(name)
        checks.choice("ndim", ndim, (1, 2, 3, 4))
        self.ndim = ndim
        self.kernel_size = expand_nd(ndim, kernel_size, "kernel_size", low=1)
        self.stride = expand_nd(ndim, stride, "stride", low=1)
        self.padding = expand_nd(ndim, padding, "padding", low=0)
        self.dilation = expand_nd(ndim, dilation, "dilation", low=1)
        self.indice_key = indice_key
        self.algo = algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, the most rows that any result has had."""
        return self._buffers.get(_VOXEL_COUNT)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (count := self.get_max_num_voxels()) is not None:
            state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros_like(count))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _link(self, x: SparseConvTensor, output_padding: list[int] | None = None) -> Links:
        """Slide the window over `x`. With an `output_padding`, it is transposed."""
        if x.find_indice_pair(self.indice_key) is not None:
            raise ArgumentError(
                f"indice_key={self.indice_key!r} is taken; only submanifold layers may share one"
            )
        sizes = self.kernel_size, self.stride, self.padding, self.dilation
        if output_padding is None:
            shape = get_conv_output_size(x.spatial_shape, *sizes)
        else:
            shape = get_deconv_output_size(x.spatial_shape, *sizes, output_padding)
        links = link(x.sites(), Window(*map(tuple, sizes)), shape, output_padding is not None)
        if (count := self.get_max_num_voxels()) is not None:
            count.clamp_(min=len(links.target))
        return links

    def _result(
        self, x: SparseConvTensor, features: Tensor, source: Sites, links: Links | None
    ) -> SparseConvTensor:
        """The layer's output, which notes where it came from under `indice_key`."""
        result = x.on_sites(features, source if links is None else links.target)
        if self.indice_key is not None:
            result.indice_dict = x.indice_dict | {self.indice_key: IndiceData(source, links)}
        return result
