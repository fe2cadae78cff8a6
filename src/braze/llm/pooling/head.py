"""From a text's last hidden states to its embedding or score.

This is NumPy on one text at a time, with no BLAS, so nothing in it depends on the batch or threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from braze.llm.sources.checkpoint import Checkpoint

Floats = NDArray[np.float32]
Module = Callable[[Floats], Floats]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU"]  # as in torch.nn
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
}


def activate(name: Activation, x: Floats) -> Floats:
    return x if name == "Identity" else _ACTIVATIONS[name](torch.from_numpy(x)).numpy()


def normalize(x: Floats) -> Floats:
    length: np.float32 = np.sqrt((x * x).sum())
    unit: Floats = x / np.maximum(length, np.float32(1e-12))
    return unit


def similarity(name: Similarity, first: Floats, second: Floats) -> float:
    """Larger is closer, so distances are negated."""
    match name:
        case "cosine":
            return float((normalize(first) * normalize(second)).sum())
        case "dot":
            return float((first * second).sum())
        case "euclidean":
            return -float(np.sqrt(np.square(first - second).sum()))
        case "manhattan":
            return -float(np.abs(first - second).sum())


def pool(modes: Sequence[Mode], rows: Floats, skipped: int) -> Floats:
    """Each mode's summary of `rows` [tokens, width] past the first `skipped`, side by side."""
    rows = rows[skipped:]

    def summary(mode: Mode) -> Floats:
        match mode:
            case "cls":
                result = rows[0]
            case "lasttoken":
                result = rows[-1]
            case "max":
                result = rows.max(0)
            case "mean":
                result = rows.sum(0) / np.float32(len(rows))
            case "mean_sqrt_len_tokens":
                result = rows.sum(0) / np.float32(len(rows) ** 0.5)
            case "weightedmean":
                weights = np.arange(skipped + 1, skipped + 1 + len(rows), dtype=np.float32)
                result = np.einsum("t,tw->w", weights, rows) / weights.sum()
        return np.asarray(result, np.float32)

    return np.concatenate([summary(mode) for mode in modes], dtype=np.float32)


def read_floats(checkpoint: Checkpoint, name: str, *shape: int) -> Floats:
    return np.array(checkpoint.read(name, shape, [range(size) for size in shape]).float().numpy())


@dataclass(frozen=True)
class Dense:
    weight: Floats
    bias: Floats | None = None
    activation: Activation = "Identity"
    residual: Module | None = None

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        name: str,
        shape: tuple[int, int],
        activation: Activation = "Identity",
        *,
        bias: bool = True,
    ) -> "Dense":
        biases = read_floats(checkpoint, f"{name}.bias", shape[0]) if bias else None
        return cls(read_floats(checkpoint, f"{name}.weight", *shape), biases, activation)

    def __call__(self, x: Floats) -> Floats:
        product = np.einsum("oi,i->o", self.weight, x)
        y = activate(self.activation, product if self.bias is None else product + self.bias)
        return y if self.residual is None else y + self.residual(x)


@dataclass(frozen=True)
class LayerNorm:
    weight: Floats
    bias: Floats

    def __call__(self, x: Floats) -> Floats:
        y: Floats = (x - x.mean()) / np.sqrt(x.var() + np.float32(1e-5)) * self.weight + self.bias
        return y


@dataclass(frozen=True)
class Head:
    """Pooling, then `modules`, which give `width` values, and then a last step that can be off."""

    modes: tuple[Mode, ...]
    modules: Sequence[Module]
    width: int
    activation: Activation | None  # of a score; None for an embedding
    normalizes: bool
    truncate_dim: int | None  # cuts after normalising, as sentence-transformers does

    def __call__(
        self, rows: Floats, skipped: int, dimensions: int | None, activates: bool | None
    ) -> Floats:
        x = pool(self.modes, rows, skipped)
        for module in self.modules:
            x = module(x)
        if self.activation is not None:
            return x if activates is False else activate(self.activation, x)
        x = x[:dimensions]
        if self.normalizes if activates is None else activates:
            x = normalize(x)
        return x if dimensions else x[: self.truncate_dim]
