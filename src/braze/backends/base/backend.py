"""The protocol between operators and backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from braze.backends.base.calls import Call
from braze.backends.base.formats import WeightFormat
from braze.backends.base.quantized import QuantizedMatrix
from braze.backends.base.weights import Facts, PackedWeight
from braze.errors import ArgumentError
from braze.runtime.graph import Step


class Backend(ABC):
    """Carries out operator calls whose arguments have already been checked."""

    name: str

    @abstractmethod
    def describe(self) -> str:
        """One line for `braze info`."""

    @abstractmethod
    def serves(self, device: torch.device) -> bool:
        """Whether the backend runs on this device at all."""

    @abstractmethod
    def declines(self, call: Call) -> str | None:
        """Why the backend cannot honour every argument of `call`, or None if it can."""

    @abstractmethod
    def run(self, call: Call, outs: Sequence[torch.Tensor]) -> None:
        """Submit steps (see `braze.runtime.graph`) that write the results of `call` to `outs`."""

    @abstractmethod
    def pack_weight(self, weight: torch.Tensor, format: WeightFormat, gated: bool) -> PackedWeight:
        """Copy an [out, in] matrix into the layout that this backend multiplies fastest."""

    def relocatable(
        self, steps: Sequence[Step], tensors: Sequence[torch.Tensor]
    ) -> Callable[[Sequence[int]], None] | None:
        """What runs `steps` again with `tensors` at other addresses, and holds no memory."""
        return None

    def fast_key_codes(self) -> tuple[torch.dtype, ...]:
        """The dtypes of keys in an integer KV cache that beat float16 here, the fastest first."""
        return ()

    def warm_up_rows(self, most: int) -> list[int]:
        """Counts of rows that between them take every kernel which up to `most` rows can take.

        Empty if the count does not choose the kernel.
        """
        return []

    def pack_quantized(
        self, matrix: QuantizedMatrix, gated: bool, dtype: torch.dtype
    ) -> PackedWeight:
        """The same for codes and scales, which stay as they are. `dtype` is that of the result."""
        raise ArgumentError(f"the {self.name} backend takes no weights that are already quantised")

    def restore_weight(
        self, facts: Facts, layout: Any, tensors: Mapping[str, torch.Tensor]
    ) -> PackedWeight:
        """Rebuild a weight that was stored in a layout of this backend's own."""
        raise ArgumentError(f"the weight was stored in a layout that the {self.name} backend lacks")
