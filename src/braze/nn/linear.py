"""Layers whose weight is quantised: how they print, move, save and load."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from braze import ops
from braze.nn.weight import PackedTensor, WeightView

# The attribute of a state dict's weight that holds its codes, or None for exact, written values.
# An attribute, not a key, so that the model that was not quantised can load the same dict.
_CODES = "braze_codes"
# The state dicts of 0.1.0 hold no codes, only values that were unpacked from this.
_INT4_OF_0_1 = ops.WeightFormat(
    "int4", (-45, -36, -29, -23, -17, -12, -8, -4, 0, 4, 9, 13, 18, 24, 31, 39), band_gain=1
)


class QuantizedLayer(nn.Module):
    """A layer with a quantised `weight`. It also works with any other parameter put there."""

    is_transposed: ClassVar[bool] = False
    """Whether the weight is [in, out]."""

    weight: Tensor

    @classmethod
    def wrap(cls, packed: ops.PackedWeight, like: Tensor) -> Tensor:
        """`packed` as this kind of layer holds its weight, in the dtype and shape of `like`."""
        weight: Tensor = PackedTensor(packed, like.dtype)
        return weight.t() if cls.is_transposed else weight

    @classmethod
    def pack(cls, weight: Tensor, format: ops.WeightFormat) -> ops.PackedWeight:
        """Quantise a weight of this kind of layer."""
        weight = weight.unpack() if isinstance(weight, WeightView) else weight
        return ops.pack_weight(weight.t() if cls.is_transposed else weight, format)

    @property
    def packed(self) -> ops.PackedWeight | None:
        """The packed weight, unless it has been written or replaced."""
        weight = self._parameters.get("weight")
        if isinstance(weight, WeightView) and not isinstance(weight.matrix, Tensor):
            return weight.matrix
        return None

    def _describe_format(self) -> str:
        return "" if self.packed is None else f", format={self.packed.format}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        parameters = self._parameters.items()
        views: dict[str, Any] = {name: x for name, x in parameters if isinstance(x, WeightView)}
        self._parameters.update(dict.fromkeys(views))  # PyTorch would unpack them.
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            views = {name: _converted(weight, fn) for name, weight in views.items()}
        finally:
            self._parameters.update(views)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._parameters.items():
            if isinstance(weight, WeightView) and not keep_vars:
                values = destination[prefix + name] = weight.unpack().contiguous().detach()
                codes = None if isinstance(weight.matrix, Tensor) else tuple(weight.matrix.stored())
                setattr(values, _CODES, codes)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        values, weight = state_dict.get(f"{prefix}weight"), self._parameters.get("weight")
        is_plain = isinstance(values, Tensor) and not isinstance(values, WeightView)
        if isinstance(weight, WeightView) and is_plain and values.shape == weight.shape:
            packed = self._packed_form(values.to(weight.device), vars(values))
            if packed is not None:  # `copy_` takes a packed weight's codes as they are.
                state_dict[f"{prefix}weight"] = self.wrap(packed, weight)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _packed_form(self, values: Tensor, attributes: dict[str, Any]) -> ops.PackedWeight | None:
        """What to load for `values`. Quantising values that were unpacked would move them again."""
        current = self.packed
        if _CODES in attributes:
            if attributes[_CODES] is None:
                return None
            saved = _restored(attributes[_CODES], values.device)
            is_wanted = current is None or current.format.name == saved.format.name
            if is_wanted and self._unpacks_to(saved, values):
                return saved
        if current is None or self._unpacks_to(current, values):
            return current
        if current.format not in (int4 := ops.weight_format("int4"), _INT4_OF_0_1):
            return self.pack(values, current.format)
        # Values that lie on the older format's levels stay there. Others fit both about as well.
        new, old = (self.pack(values, format) for format in (int4, _INT4_OF_0_1))
        new_error, old_error = (torch.dist(self._unpacked(x), values.float()) for x in (new, old))
        return old if old_error < new_error / 2 else new

    def _unpacked(self, packed: ops.PackedWeight) -> Tensor:
        return packed.unpack().t() if self.is_transposed else packed.unpack()

    def _unpacks_to(self, packed: ops.PackedWeight, values: Tensor) -> bool:
        matrix = self._unpacked(packed)
        if matrix.shape != values.shape or not values.is_floating_point():
            return False
        # Backends sum the rotation in different orders, and the values have been rounded since.
        rounding = 0.51 * max(torch.finfo(dtype).eps for dtype in (values.dtype, self.weight.dtype))
        noise = 1e-5 * matrix.abs().nan_to_num_(0, 0).mean().nan_to_num_().item()
        noise += torch.finfo(values.dtype).smallest_normal * rounding
        return torch.allclose(values.to(matrix.dtype), matrix, rounding, noise, equal_nan=True)


class Linear(QuantizedLayer, nn.Linear):
    """An `nn.Linear` whose weight is quantised."""

    def extra_repr(self) -> str:
        return super().extra_repr() + self._describe_format()


def _restored(stored: tuple[Any, dict[str, Tensor]], device: torch.device) -> ops.PackedWeight:
    description, tensors = stored
    return ops.restore_weight(description, {name: x.to(device) for name, x in tensors.items()})


@torch.no_grad()
def _converted(weight: WeightView, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`weight` after `to` or its like, with the same codes, and the same object if it can be."""
    matrix, like = weight.matrix, fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if isinstance(matrix, Tensor) or like.is_meta:
        moved = fn(weight.unpack())
    elif like.device == weight.device:
        moved = weight if like.dtype == weight.dtype else weight.over(matrix, like.dtype)
    else:
        moved = weight.over(_restored(matrix.stored(), like.device), like.dtype)
    grad = None if weight.grad is None else fn(weight.grad)
    if like.device != weight.device:
        weight = nn.Parameter(moved, weight.requires_grad)  # type: ignore[assignment]
    elif moved is not weight:
        weight.data = moved
    weight.grad = grad
    return weight
