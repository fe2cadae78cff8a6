"""Running convolutions on quantised copies of their weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from braze.backends.base.formats import WeightFormat, weight_format
from braze.errors import ArgumentTypeError
from braze.ops.sparse import PackedConvWeight, pack_conv_weight

_SAMPLED_WEIGHTS = 251


class _Packed(NamedTuple):
    """A packed weight, and how to tell that its floats have changed.

    PyTorch counts no version for edits through `.data`, so some values are compared too.
    """

    weight: PackedConvWeight
    facts: tuple[object, ...]
    sample: Tensor


class WeightPacking:
    """A layer's choice of format, and its weight packed so. A layer holds one as `packing`.

    One with no format holds nothing, so a class may share it among its layers.
    """

    def __init__(self, format: WeightFormat | None = None) -> None:
        self.format = format
        self._packed: _Packed | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return WeightPacking, (self.format,)  # The packed layout suits one processor only.

    def current(self, weight: Tensor, feats: Tensor) -> Tensor | PackedConvWeight:
        """What `sparse_conv` takes for `weight` [out, *kernel, in]. Gradients need the floats."""
        needs_gradient = torch.is_grad_enabled() and (weight.requires_grad or feats.requires_grad)
        if self.format is None or needs_gradient:
            self._packed = None
            return weight.flatten(1, -2)
        version = 0 if weight.is_inference() else weight._version
        facts = weight.data_ptr(), weight.device, weight.dtype, weight.shape, version
        floats, packed = weight.detach().flatten(1, -2), self._packed
        sample = floats.flatten()[:: weight.numel() // _SAMPLED_WEIGHTS | 1]
        if packed is None or packed.facts != facts or not torch.equal(packed.sample, sample):
            packed = _Packed(pack_conv_weight(floats, self.format), facts, sample.clone())
            self._packed = packed
        return packed.weight


def quantize_convolutions(model: nn.Module, format: str | WeightFormat | None = "int8") -> None:
    """Make the sparse convolutions in `model` use this weight format when no gradient is needed.

    The float weights stay, so checkpoints are as ever, and a weight is packed again after it
    changes. `None` returns to the floats.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    chosen = None if format is None else weight_format(format)
    for module in model.modules():
        if isinstance(getattr(module, "packing", None), WeightPacking):
            vars(module)["packing"] = WeightPacking(chosen)
