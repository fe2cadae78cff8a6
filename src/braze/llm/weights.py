"""Turns a checkpoint's tensors into packed layers as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from braze import ops
from braze.errors import OutOfMemoryError
from braze.llm.checkpoint import Checkpoint
from braze.runtime.devices import free_bytes

Quantization = Literal["int8", "int4", "none"]

# With scales, and for int4 with some room for the tables that stay int8.
_BYTES_PER_WEIGHT = {"int8": 1.125, "int4": 0.7}


@dataclass(frozen=True, slots=True)
class Linear:
    weight: ops.PackedWeight
    bias: torch.Tensor | None


def check_fits(checkpoint: Checkpoint, quantization: Quantization, device: torch.device) -> None:
    """Refuse a model that would not fit, before any of it is read."""
    counts, stored = zip(*checkpoint.sizes(), (0, 0), strict=True)
    packed = (
        sum(stored) if quantization == "none" else sum(counts) * _BYTES_PER_WEIGHT[quantization]
    )
    # The largest tensor is held whole while it is packed.
    needed, free = packed + max(stored), free_bytes(device)
    if needed > free:
        raise OutOfMemoryError(
            f"the model needs {needed / 1e6:,.1f} MB with quantization={quantization!r}, "
            f"but {device} has {free / 1e6:,.1f} MB free"
        )


@dataclass(frozen=True)
class WeightLoader:
    checkpoint: Checkpoint
    quantization: Quantization
    device: torch.device
    on_read: Callable[[int], None]  # told the element count of each tensor

    def norm(self, name: str, width: int, eps: float) -> ops.RmsNorm:
        return ops.RmsNorm(self._read(f"{name}.weight", width).float(), eps)

    def table(self, name: str, rows: int, width: int) -> ops.PackedWeight:
        """An embedding or an output head. Four bits would cost these too much accuracy."""
        weight = self._read(f"{name}.weight", rows, width)
        return ops.pack_weight(weight, "none" if self.quantization == "none" else "int8")

    def linear(
        self, outputs: dict[str, int], inputs: int, *, bias: bool, gated: bool = False
    ) -> Linear:
        """One layer that computes all of `outputs` (name: width) side by side."""
        weight = _join([self._read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        packed = ops.pack_weight(weight, self.quantization, gated=gated)
        if not bias:
            return Linear(packed, None)
        biases = [self._read(f"{name}.bias", n).float() for name, n in outputs.items()]
        return Linear(packed, _join(biases))

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.checkpoint.read(name, *shape)
        self.on_read(tensor.numel())
        return tensor.to(self.device)


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
