"""The spatial shapes that layers give."""

from collections.abc import Sequence

from braze.sparse.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

_Sizes = Sequence[int]


def get_conv_output_size(
    input_size: _Sizes, kernel_size: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes
) -> list[int]:
    """As for PyTorch's convolutions."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [(length + 2 * p - d * (k - 1) - 1) // s + 1 for length, k, s, p, d in axes]


def get_deconv_output_size(
    input_size: _Sizes,
    kernel_size: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    output_padding: _Sizes,
) -> list[int]:
    """As for PyTorch's transposed convolutions, except that spconv leaves dilation out."""
    axes = zip(input_size, kernel_size, stride, padding, output_padding, strict=True)
    return [(length - 1) * s - 2 * p + k + extra for length, k, s, p, extra in axes]
