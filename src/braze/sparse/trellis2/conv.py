"""Submanifold convolution, with FlexGEMM's keys and weight layout."""

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

from torch import nn

from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import sparse_conv
from braze.sparse import maps
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.conv import _Filter
from braze.sparse.triples import Sizes, triple

__all__ = ["SparseConv3d", "SparseInverseConv3d", "config"]

config = SimpleNamespace(
    SPCONV_ALGO="auto", FLEX_GEMM_ALGO="masked_implicit_gemm_splitk", FLEX_GEMM_HASHMAP_RATIO=2.0
)
"""The tuning of TRELLIS.2's backends. Programs may set it, and it changes nothing."""


class SparseConv3d(_Filter):
    """The output voxels are the input's. Keys are `weight` [out, kx, ky, kz, in] and `bias`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Sizes | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias)
        self.stride = triple("stride", stride)
        self.dilation = triple("dilation", dilation, low=1)
        is_odd = all(size % 2 for size in self.kernel_size)
        if not is_odd or self.stride != (1, 1, 1) or padding is not None:
            raise ArgumentError(
                "as with FlexGEMM, this convolution needs an odd kernel_size, stride=1 and "
                f"padding=None, not {kernel_size}, {stride} and {padding}; "
                "braze.sparse.SparseConv3d takes others"
            )

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        checks.floats("feats", sparse("x", x).feats, ("voxels", self.in_channels))
        neighbours = x.grid.voxels.derive(maps.submanifold_map, self.kernel_size, self.dilation)
        weight = self.packing.current(self.weight, x.feats)
        return x.replace(sparse_conv(x.feats, weight, neighbours, self.bias))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # TRELLIS.2 loads with strict=False, which would leave these layers random in silence.
        for key in (f"{prefix}conv.weight", f"{prefix}conv.kernel"):
            if key in state_dict:
                raise ArgumentError(
                    f"{key} was saved with SPARSE_CONV_BACKEND=spconv or torchsparse; these layers "
                    f"take FlexGEMM's {prefix}weight [out, kx, ky, kz, in] and {prefix}bias"
                )
        super()._load_from_state_dict(state_dict, prefix, *args)


class SparseInverseConv3d(nn.Module):
    """FlexGEMM has no such layer, but TRELLIS.2 names the class in `isinstance`."""

    def __init__(self, *_: object, **__: object) -> None:
        raise ArgumentError(
            "as with FlexGEMM, there is no inverse convolution; braze.sparse.SparseInverseConv3d "
            "undoes a braze.sparse.SparseConv3d"
        )
