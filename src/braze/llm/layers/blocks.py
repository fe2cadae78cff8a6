"""The two halves of a layer: a mixer, which looks across tokens, and an MLP, which does not."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from braze import ops
from braze.llm.cache.spec import CacheSpec
from braze.llm.layers.batch import Batch
from braze.llm.layers.projection import Output, Projection
from braze.llm.sources.config import Activation


class Mixer(Protocol):
    """Attention, or anything in its place. All that it remembers is in the cache."""

    @property
    def cache_spec(self) -> CacheSpec | None: ...

    @property
    def output(self) -> Output:
        """Takes the result of `mix`. In the last layer, it gets only the rows that are wanted."""

    @property
    def weight_bytes(self) -> int:
        """The packed bytes that one token reads."""

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: Any) -> torch.Tensor:
        """A row for each token. `cache` is the kind of `LayerCache` that the spec asks for."""


class Mlp(Protocol):
    @property
    def weight_bytes(self) -> int:
        """The packed bytes that one token reads."""

    def __call__(self, hidden: torch.Tensor) -> None:
        """Add the block's result to `hidden`."""


@dataclass(frozen=True, slots=True)
class GatedMlp:
    norm: ops.RmsNorm | None
    gate_up: Projection
    down: Output
    activation: Activation
    inner: torch.Tensor  # a buffer

    @property
    def weight_bytes(self) -> int:
        return self.gate_up.nbytes + self.down.projection.nbytes

    def __call__(self, hidden: torch.Tensor) -> None:
        self.down(self.activations(hidden), hidden)

    def activations(self, hidden: torch.Tensor) -> torch.Tensor:
        """The input of `down`."""
        inner = self.inner[: len(hidden)]
        return self.gate_up(hidden, inner, norm=self.norm, activation=self.activation)
