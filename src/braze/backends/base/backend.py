"""The protocol between operators and backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from braze.backends.base.calls import Call
from braze.backends.base.weights import PackedWeight, WeightFormat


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
