"""Convolutions whose weight is in int8."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from braze import expr, ops
from braze.backends.base.conv_calls import Axis
from braze.backends.base.filters import PackedFilters
from braze.nn.linear import QuantizedLayer
from braze.nn.weight import PackedTensor, WeightView
from braze.ops import conv
from braze.runtime.tracing import is_tracing, is_transforming

# In a smaller layer, rounding the windows takes most of the time that int8 saves. A network's first
# layers and its depthwise ones are such, and rounding also hurts them most.
_LEAST_CHANNELS, _LEAST_DEPTH = 32, 128
_PLUS_BIAS = expr.Let((expr.Input(0), expr.Input(1), expr.Local(0) + expr.Local(1)), expr.Local(2))

Sizes = int | tuple[int, ...]


def quantized_conv(
    input: Tensor,
    weight: PackedTensor,
    bias: Tensor | None,
    kernel_size: tuple[int, ...],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """`F.conv1d` or `F.conv2d` by `PackedFilters`. Fusion sees this call as it does PyTorch's."""
    if has_torch_function((input, weight, bias)):
        arguments = input, weight, bias, kernel_size, stride, padding, dilation, groups
        return handle_torch_function(quantized_conv, arguments[:3], *arguments)
    channels, depth = weight.packed.shape
    weight_shape = channels, depth // math.prod(kernel_size), *kernel_size
    axes = conv.convolution_axes(input.shape, weight_shape, stride, padding, dilation, groups)
    is_bias_valid = bias is None or (bias.shape, bias.dtype) == ((channels,), input.dtype)
    if axes is None or not is_bias_valid:  # PyTorch names the mistake.
        convolve: Any = F.conv1d if len(kernel_size) == 1 else F.conv2d
        values = weight.unpack().view(weight_shape)
        return convolve(input, values, bias, stride, padding, dilation, groups)  # type: ignore[no-any-return]
    shape = len(input), channels, *(axis.outputs for axis in axes)
    x, (rows, columns) = input if len(axes) == 2 else input[:, :, None], (Axis(1, 1), *axes)[-2:]
    rest: Any = () if bias is None else (_PLUS_BIAS, [bias.expand(shape[:2])])
    filters: Any = weight.packed
    result = conv.convolution(x, filters, rows, columns, int(groups), *rest).view(shape)
    is_channels_last = input.ndim == 4 and input.stride(1) == 1 < input.stride(3)
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last else result


class QuantizedConv(QuantizedLayer):
    """Its weight views a packed [out, in * taps] matrix, in the shape that PyTorch gives it.

    What the kernel cannot do, such as gradients and tracing, PyTorch does on the unpacked weight.
    """

    _matrix: PackedTensor | None = None

    @staticmethod
    def obstacle(layer: Any) -> str | None:
        """Why this `nn.Conv1d` or `nn.Conv2d` stays in floats, if it does."""
        weight = layer.weight
        if min(layer.in_channels, layer.out_channels) < _LEAST_CHANNELS * layer.groups or (
            weight.shape[1:].numel() < _LEAST_DEPTH
        ):
            return "a convolution with so few channels gains little by int8"
        if not weight.is_cpu or weight.dtype != torch.float32 or weight.stride(-1) != 1:
            return "only float32 convolutions on the CPU, with channels first, are quantised"
        return None if layer.padding_mode == "zeros" else "its padding is not zeros"

    @classmethod
    def pack(cls, weight: Tensor, format: ops.WeightFormat) -> ops.PackedWeight:
        """Convolutions have one format, whichever the linear layers take."""
        values = weight.unpack() if isinstance(weight, WeightView) else weight
        return conv.pack_filters(values.flatten(1))

    @classmethod
    def wrap(cls, packed: ops.PackedWeight, like: Tensor) -> Tensor:
        return super().wrap(packed, like).view(like.shape)

    def _unpacked(self, packed: ops.PackedWeight) -> Tensor:
        matrix, shape = packed.unpack(), self.weight.shape
        return matrix.view(shape) if _is_matrix_of(packed, shape) else matrix

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer: Any = self
        packed = self.packed if weight is self._parameters.get("weight") else None
        if (
            packed is None
            or layer.padding_mode != "zeros"
            or not _is_plain_inference(input, weight, bias)
            or not (taps := _taps(weight, packed))
        ):
            if isinstance(weight, WeightView) and torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
                weight = weight.clone()  # `jit.trace` cannot record a convolution of a subclass.
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc,no-any-return]
        if self._matrix is None or self._matrix.packed is not packed:
            if not isinstance(packed, PackedFilters):  # It was restored as a linear layer's.
                packed = PackedFilters.of(packed.quantized(), packed.dtype)
                layer.weight._shared.replace(packed)
            vars(self)["_matrix"] = PackedTensor(packed, torch.float32)
        sizes = taps, layer.stride, layer.padding, layer.dilation
        return quantized_conv(input, layer._matrix, bias, *sizes, layer.groups)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_matrix": None}  # type: ignore[no-any-return,no-untyped-call]

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_format()


class Conv1d(QuantizedConv, nn.Conv1d):
    """An `nn.Conv1d` whose weight is quantised."""


class Conv2d(QuantizedConv, nn.Conv2d):
    """An `nn.Conv2d` whose weight is quantised."""


CONVOLUTIONS: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    Conv1d: Conv1d,
    Conv2d: Conv2d,
}
"""What each class of convolution becomes."""


def _is_matrix_of(packed: ops.PackedWeight, shape: torch.Size) -> bool:
    return packed.shape == (shape[0], shape[1:].numel())


def _taps(weight: Tensor, packed: ops.PackedWeight) -> tuple[int, ...]:
    """The kernel's size, or nothing if `weight` is a part of `packed` or is in another order."""
    with torch._C.DisableTorchFunction():
        is_whole = weight.is_contiguous() and _is_matrix_of(packed, weight.shape)
        return tuple(weight.shape[2:]) if is_whole else ()


def _is_plain_inference(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if is_tracing() or is_transforming() or torch._C._is_any_autocast_enabled():
        return False
    tensors = (each for each in (x, weight, bias) if each is not None)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    with torch._C.DisableTorchFunction():
        return (
            x.ndim == weight.ndim
            and x.is_cpu
            and weight.is_cpu
            and x.dtype == weight.dtype == torch.float32
        )
