"""Projections made of plain ones. Most are for a file's own codes, which are not freely cut."""

from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.layers.projection import Output, Projection
from braze.ops import formulas
from braze.ops.scaling import scaled_sum


@dataclass(frozen=True, slots=True, kw_only=True)
class SideBySide(Projection):
    """Parts of different formats, each of which writes its own columns of the result."""

    parts: tuple[Projection, ...]

    @property
    def out_features(self) -> int:
        return sum(part.out_features for part in self.parts)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        widths = [part.out_features for part in self.parts]
        for part, columns in zip(self.parts, torch.split(out, widths, dim=1), strict=True):
            part(x, columns, norm=norm, activation=activation)
        return out


@dataclass(frozen=True, slots=True, kw_only=True)
class GateAndUp(SideBySide):
    """A gated projection whose two parts differ in format."""

    ups: torch.Tensor  # a buffer

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        gate, up = self.parts
        gate(x, out, norm=norm, activation=activation)
        return formulas.multiply(out, up(x, self.ups[: len(x)], norm=norm), out=out)


@dataclass(frozen=True, slots=True, kw_only=True)
class PaddedInputs(Projection):
    """Holds whole blocks of columns, though its inputs start or end inside one."""

    blocks: Projection
    columns: slice  # of the blocks: those that have inputs
    padded: torch.Tensor  # a buffer whose other columns stay zero

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        return self.blocks(self._pad(x), out, norm=norm, activation=activation)

    def accumulate(self, x: torch.Tensor, hidden: torch.Tensor, output: Output) -> None:
        self.blocks.accumulate(self._pad(x), hidden, output)

    def _pad(self, x: torch.Tensor) -> torch.Tensor:
        padded = self.padded[: len(x)]
        scaled_sum(x, 1.0, out=padded[:, self.columns])
        return padded


@dataclass(frozen=True, slots=True, kw_only=True)
class SoftCapped(Projection):
    """A head whose logits are `cap * tanh(logits / cap)`."""

    uncapped: Projection
    cap: float

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        logits = self.uncapped(x, out, norm=norm, activation=activation)
        return formulas.soft_capped(logits, self.cap, out=out)
