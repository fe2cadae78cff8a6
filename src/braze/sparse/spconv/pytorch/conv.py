"""Submanifold, regular, transposed and inverse convolutions, in one to four dimensions."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from braze import ops
from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import sparse_conv
from braze.sparse.conv_weights import WeightPacking
from braze.sparse.spconv.core import ConvAlgo
from braze.sparse.spconv.epilogue import Epilogue, is_unobserved, take_epilogue
from braze.sparse.spconv.gradients import SparseConvFunction
from braze.sparse.spconv.pytorch.core import Sizes, SparseConvTensor, expand_nd, sparse_input
from braze.sparse.spconv.pytorch.window import WindowModule
from braze.sparse.spconv.sites import Links
from braze.sparse.triples import integer


class SparseConvolution(WindowModule):
    """The base of all convolutions, with `weight` [out, *kernel_size, in] and `bias`.

    `algo`, `fp32_accum` and `large_kernel_fast_algo` change nothing: sums are always float32.
    """

    packing = WeightPacking()

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts = record_voxel_count and not (subm or inverse)
        super().__init__(
            ndim, kernel_size, stride, padding, dilation, indice_key, algo, counts, name
        )
        checks.choice("groups", groups, (1,))
        self.in_channels = integer("in_channels", in_channels, low=1)
        self.out_channels = integer("out_channels", out_channels, low=1)
        self.output_padding = expand_nd(ndim, output_padding, "output_padding", low=0)
        self.groups, self.fp32_accum = groups, fp32_accum
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ArgumentError(f"kernel_size is {kernel_size}; a submanifold one must be odd")
        if self.conv1x1 and not subm and any(self.padding):
            raise ArgumentError(f"padding is {padding}; with size and stride 1 it must be 0")
        shape = out_channels, *self.kernel_size, in_channels
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        offsets = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """`add_input`'s features are added to the result's, row by row."""
        residual = None if add_input is None else sparse_input(add_input).features
        return self._forward(input, Epilogue(self.bias, residual=residual))

    def _forward_fused(self, input: Any, following: list[nn.Module]) -> Any:
        is_plain = type(self).forward is SparseConvolution.forward and is_unobserved(self)
        if self.conv1x1 or torch.is_grad_enabled() or not is_plain:
            return self(input)
        return self._forward(input, take_epilogue(self.bias, self.out_channels, following))

    def _forward(self, input: SparseConvTensor, epilogue: Epilogue) -> SparseConvTensor:
        x = sparse_input(input, self.ndim)
        checks.floats("features", x.features, ("voxels", self.in_channels))
        if self.conv1x1:
            # spconv reads this weight's memory as [in, out], and checkpoints were trained so.
            matrix = self.weight.reshape(self.in_channels, self.out_channels).T
            features = ops.linear(x.features, matrix, self.bias, residual=epilogue.residual)
            return x.replace_feature(features)
        if self.inverse:
            links = self._links_to_invert(x)
            return x.on_sites(self._convolve(x, links.inverse_map(), epilogue), links.source)
        if not self.subm:
            links = self._link(x, self.output_padding if self.transposed else None)
            features = self._convolve(x, links.forward_map(), epilogue)
            return self._result(x, features, links.source, links)
        if (keyed := x.find_indice_pair(self.indice_key)) is not None and not keyed.is_subm:
            raise ArgumentError(f"indice_key={self.indice_key!r} is taken by a strided layer")
        sites = x.sites(self.indice_key)
        neighbours = sites.submanifold_map(tuple(self.kernel_size), tuple(self.dilation))
        return self._result(x, self._convolve(x, neighbours, epilogue), sites, None)

    def _convolve(self, x: SparseConvTensor, neighbours: Tensor, epilogue: Epilogue) -> Tensor:
        weight = self.packing.current(self.weight, x.features)
        operands = x.features, weight, neighbours.to(x.features.device)
        if not (torch.is_grad_enabled() and isinstance(weight, Tensor)):
            return sparse_conv(*operands, **epilogue._asdict())
        result: Tensor = SparseConvFunction.apply(*operands, self.bias)  # type: ignore[no-untyped-call]
        if epilogue.residual is None:
            return result
        checks.floats("residual", epilogue.residual, result.shape)
        return result + epilogue.residual

    def _links_to_invert(self, x: SparseConvTensor) -> Links:
        keyed, layer = x.find_indice_pair(self.indice_key), f"indice_key={self.indice_key!r}"
        if keyed is None or keyed.links is None:
            raise ArgumentError(f"no regular convolution or pool with {layer} led to this tensor")
        links, sites = keyed.links, x.sites()
        if list(links.window.size) != self.kernel_size:
            raise ArgumentError(
                f"kernel_size is {self.kernel_size}, but the layer with {layer} had "
                f"{list(links.window.size)}"
            )
        if not links.target.matches(sites.indices, sites.shape):
            raise ArgumentError(f"these are not the indices that the layer with {layer} gave")
        return links


class _Fixed(SparseConvolution):
    """A convolution whose class says how many axes it has, and of what kind it is."""

    _axes: ClassVar[int]
    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        super().__init__(self._axes, *sizes, groups, bias, **self._kind | options)


class _Submanifold(_Fixed):
    """The output has the input's rows. `stride` and `padding` are not used."""

    _kind: ClassVar[dict[str, Any]] = {"subm": True}


class _Transposed(_Fixed):
    """Each voxel spreads to every site that the kernel reaches."""

    _kind: ClassVar[dict[str, Any]] = {"transposed": True}


class _Inverse(SparseConvolution):
    """Returns to the rows from before the layer that has the same `indice_key`."""

    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        super().__init__(self._axes, *sizes, bias=bias, inverse=True, **options)


class SparseConv1d(_Fixed):
    _axes = 1


class SparseConv2d(_Fixed):
    _axes = 2


class SparseConv3d(_Fixed):
    _axes = 3


class SparseConv4d(_Fixed):
    _axes = 4


class SubMConv1d(_Submanifold):
    _axes = 1


class SubMConv2d(_Submanifold):
    _axes = 2


class SubMConv3d(_Submanifold):
    _axes = 3


class SubMConv4d(_Submanifold):
    _axes = 4


class SparseConvTranspose1d(_Transposed):
    _axes = 1


class SparseConvTranspose2d(_Transposed):
    _axes = 2


class SparseConvTranspose3d(_Transposed):
    _axes = 3


class SparseConvTranspose4d(_Transposed):
    _axes = 4


class SparseInverseConv1d(_Inverse):
    _axes = 1


class SparseInverseConv2d(_Inverse):
    _axes = 2


class SparseInverseConv3d(_Inverse):
    _axes = 3


class SparseInverseConv4d(_Inverse):
    _axes = 4
