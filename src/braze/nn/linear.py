"""The quantised linear layer, and swapping it into a model."""

from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from braze import ops
from braze.errors import ArgumentError, ArgumentTypeError, warn_once
from braze.nn.weight import PackedTensor
from braze.ops import checks

Model = TypeVar("Model", bound=nn.Module)
Format = Literal["int8", "int4"]


class Linear(nn.Module):
    """An `nn.Linear` whose weight is quantised. Its state dict holds the unpacked weight."""

    in_features: int
    out_features: int
    weight: PackedTensor
    bias: nn.Parameter | None

    @classmethod
    def convert(cls, layer: nn.Linear, format: Format) -> None:
        """Turn `layer` into one. It stays the same object, so it keeps its hooks and owners."""
        weight = PackedTensor(ops.pack_weight(layer.weight, format), layer.weight.dtype)
        del layer.weight
        layer.__class__ = cls  # type: ignore[assignment]
        vars(layer)["weight"] = weight

    def _pack(self, matrix: Tensor, format: Any, dtype: torch.dtype) -> None:
        self.weight = PackedTensor(ops.pack_weight(matrix, format), dtype)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # Dynamo cannot trace a kernel's launch.
            return torch.compiler.disable(self._multiply)(input)  # type: ignore[no-any-return,no-untyped-call]
        return self._multiply(input)

    def _multiply(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.weight.packed.format}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "weight": (self.weight.packed, self.weight.dtype)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, weight=PackedTensor(*state["weight"]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = self.weight.packed
        moved = fn(torch.empty(0, dtype=self.weight.dtype, device=packed.device))
        if moved.device == packed.device:
            self.weight = PackedTensor(packed, moved.dtype)
        else:
            self._pack(packed.unpack().to(moved.device), packed.format, moved.dtype)
        return super()._apply(fn, recurse)  # type: ignore[no-any-return,no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.unpack()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(  # type: ignore[no-untyped-def]
        self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
    ) -> None:
        key, old = f"{prefix}weight", self.weight
        matrix = state_dict.pop(key, None)
        if matrix is None:
            missing_keys.append(key)
        elif matrix.shape != old.shape:
            error_msgs.append(f"{key} has shape {list(matrix.shape)}, not {list(old.shape)}")
        else:
            self._pack(matrix.to(old.device), old.packed.format, old.dtype)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def quantize(model: Model, format: Format = "int8") -> Model:
    """Swap each `nn.Linear` of `model` for a quantised one, in place, and return the model."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")
    checks.choice("format", format, ("int8", "int4"))
    layers = [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear)]
    chosen = [(name, layer) for name, layer in layers if _is_plain(layer)]
    for name, layer in chosen:
        checks.floats(f"{name}.weight", layer.weight)
        if layer.weight.is_meta:
            raise ArgumentError(f"{name}.weight has no values yet; load the model first")
    if others := sorted({type(x).__name__ for _, x in layers if not _is_plain(x)}):
        warn_once(f"quantize left layers of type {', '.join(others)} as they are: not plain linear")
    for _, layer in chosen:
        Linear.convert(layer, format)
    return model


def _is_plain(layer: nn.Linear) -> bool:
    """Subclasses and reparametrised layers compute something else, or are read by their parent."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
