"""Turns a checkpoint's tensors into packed layers as they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from braze import ops
from braze.errors import ModelError, OutOfMemoryError, warn_once
from braze.llm.sources.checkpoint import Checkpoint
from braze.runtime.devices import free_bytes

Quantization = Literal["int8", "int4", "none"]

# With scales, and for int4 with some room for the tables that stay int8.
_BYTES_PER_WEIGHT = {"int8": 1.125, "int4": 0.7}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Linear:
    weight: ops.PackedWeight
    bias: torch.Tensor | None


def check_fits(
    checkpoint: Checkpoint,
    stacked_weights: int,
    quantization: Quantization,
    device: torch.device,
    share: float = 1.0,
) -> None:
    """Refuse a model that would not fit, before any of it is read. `device` holds `share` of it."""
    packed, largest, widest = 0.0, 0, 0
    for name, (count, stored) in checkpoint.sizes().items():
        if name.startswith("visual."):  # A vision tower runs in float32.
            packed += 4 * count
        else:
            packed += stored if quantization == "none" else count * _BYTES_PER_WEIGHT[quantization]
        if stored > largest:
            largest, widest = stored, stored // count
    # The largest tensor is held whole while it is packed, and a layer's experts twice over.
    needed = (packed + max(largest, 2 * stacked_weights * widest)) * share
    free = free_bytes(device)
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

    def layers(self, count: int) -> range:
        """Which of a model's `count` layers to load."""
        return range(count)

    def norm(self, name: str, width: int, eps: float) -> ops.RmsNorm:
        return ops.RmsNorm(self.read(f"{name}.weight", width).float(), eps)

    def tables(
        self, rows: int, width: int, *, tied: bool
    ) -> tuple[ops.PackedWeight, ops.PackedWeight]:
        """The embedding and the output head."""
        embedding_name, head_name = self.table_names(tied=tied)
        matrix = self.read(embedding_name, rows, width)
        embedding = ops.pack_weight(matrix, self.table_format)
        if head_name == embedding_name or (tied and self.checkpoint.holds_copy(head_name, matrix)):
            return embedding, embedding
        if tied:
            self.warn_of_untied_head()
        del matrix
        return embedding, ops.pack_weight(self.read(head_name, rows, width), self.table_format)

    @property
    def table_format(self) -> Quantization:
        """Four bits would cost the embedding and the head too much accuracy."""
        return "none" if self.quantization == "none" else "int8"

    def table_names(self, *, tied: bool) -> tuple[str, str]:
        """Of the embedding and the head. A tied pair is stored under either name, or both."""
        if _HEAD in self.checkpoint:
            return _HEAD if tied and _EMBEDDING not in self.checkpoint else _EMBEDDING, _HEAD
        if not tied:
            raise ModelError(
                f"{self.checkpoint.folder} holds no {_HEAD}, but tie_word_embeddings is not true "
                "in config.json"
            )
        return _EMBEDDING, _EMBEDDING

    def warn_of_untied_head(self) -> None:
        warn_once(
            f"tie_word_embeddings is true, but {self.checkpoint.folder} holds an {_HEAD} "
            "that differs from the embedding; using that head"
        )

    def experts(self, names: list[str], count: int, hidden: int, inner: int) -> ops.Experts:
        """`names` are the stacked gate_up and down, or each expert's gate, up and down.

        In the latter, `{}` stands for the expert's number.
        """
        if len(names) == 2:
            gate_up = self.read(names[0], count, 2 * inner, hidden)
            return ops.pack_experts(
                gate_up, self.read(names[1], count, hidden, inner), self.quantization
            )
        gate, up, down = names
        halves = (name.format(expert) for expert in range(count) for name in (gate, up))
        gate_up = torch.stack([self.read(name, inner, hidden) for name in halves])
        downs = torch.stack([self.read(down.format(n), hidden, inner) for n in range(count)])
        return ops.pack_experts(gate_up.view(count, 2 * inner, hidden), downs, self.quantization)

    def linear(
        self, outputs: dict[str, int], inputs: int, *, bias: bool, gated: bool = False
    ) -> Linear:
        """One layer that computes all of `outputs` (name: width) side by side."""
        weight = _join([self.read(f"{name}.weight", n, inputs) for name, n in outputs.items()])
        packed = ops.pack_weight(weight, self.quantization, gated=gated)
        if not bias:
            return Linear(packed, None)
        biases = [self.read(f"{name}.bias", n).float() for name, n in outputs.items()]
        return Linear(packed, _join(biases))

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self.checkpoint.read(name, *shape)
        self.on_read(tensor.numel())
        return tensor.to(self.device)


def _join(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
