"""Running convolutions on quantised copies of their weights."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from braze.backends.base.formats import WeightFormat, weight_format
from braze.errors import ArgumentTypeError
from braze.ops.sparse import PackedConvWeight, pack_conv_weight


class WeightPacking:
    """A layer's choice of format, and its weight packed so. A layer holds one as `packing`."""

    def __init__(self, format: WeightFormat | None = None) -> None:
        self.format = format
        self._packed: tuple[Hashable, Tensor, PackedConvWeight] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return WeightPacking, (self.format,)  # The packed layout suits one processor only.

    def current(self, weight: Tensor, feats: Tensor) -> Tensor | PackedConvWeight:
        """What `sparse_conv` takes for `weight` [out, *kernel, in]. Gradients need the floats."""
        needs_gradient = torch.is_grad_enabled() and (weight.requires_grad or feats.requires_grad)
        if self.format is None or needs_gradient:
            self._packed = None  # An optimiser may edit the weight without counting a version.
            return weight.flatten(1, -2)
        state = weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version
        if (packed := self._packed) is None or packed[0] != state:
            # The source is kept, so that no later weight can come to lie at its address.
            source = weight.detach()
            with torch.inference_mode(False):
                packed = state, source, pack_conv_weight(source.flatten(1, -2), self.format)
            self._packed = packed
        return packed[2]


def quantize_convolutions(model: nn.Module, format: str | WeightFormat | None = "int8") -> None:
    """Make the sparse convolutions in `model` use this weight format when no gradient is needed.

    The float weights stay, so checkpoints are as ever, and a weight is packed again after it
    changes. PyTorch does not count edits through `.data`, or in inference mode: call this again
    after those. `None` returns to the floats.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    chosen = None if format is None else weight_format(format)
    for module in model.modules():
        if isinstance(vars(module).get("packing"), WeightPacking):
            vars(module)["packing"] = WeightPacking(chosen)
