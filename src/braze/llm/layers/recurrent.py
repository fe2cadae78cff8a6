"""Mixers that keep a state of fixed size: a short convolution, Gated DeltaNet and Mamba-2."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from braze import ops
from braze.expr import Apply, Constant, Expr, Reduce
from braze.llm.cache.spec import CacheSpec
from braze.llm.cache.storage import RecurrentCache
from braze.llm.layers.batch import Batch
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.projection import Output, Projection, Rows, Split
from braze.llm.sources.config import Activation
from braze.ops.formulas import Formula, unit_rms


class Convolution(NamedTuple):
    """Causal and depthwise. Its state is the first tensor of a layer's cache."""

    weight: torch.Tensor  # [channels, taps]
    bias: torch.Tensor | None
    activation: Activation | None

    @classmethod
    def load(
        cls,
        weights: WeightLoader,
        name: str,
        channels: Rows,
        taps: int,
        activation: Activation | None = None,
        *,
        bias: bool = False,
    ) -> "Convolution":
        weight = weights.read(f"{name}.weight", channels, 1, taps)[:, 0].float()
        own_bias = weights.read(f"{name}.bias", channels).float() if bias else None
        return cls(weight.T.contiguous().T, own_bias, activation)

    @property
    def state_shape(self) -> tuple[int, int]:
        channels, taps = self.weight.shape
        return taps - 1, channels


class Decay(NamedTuple):
    """For each head, how a token's `dt` fades the state."""

    dt_bias: torch.Tensor
    rate: torch.Tensor

    @classmethod
    def load(cls, weights: WeightLoader, name: str, heads: Split) -> "Decay":
        bias, log = (weights.read(f"{name}.{each}", heads).float() for each in ("dt_bias", "A_log"))
        return cls(bias, -log.exp())


@dataclass(frozen=True, slots=True)
class _ConvolvedMixer:
    norm: ops.RmsNorm
    input: Projection
    conv: Convolution
    output: Output
    buffers: Buffers

    @property
    def weight_bytes(self) -> int:
        return self.input.nbytes + self.output.projection.nbytes

    def _buffer(self, name: str, rows: int, width: int) -> torch.Tensor:
        return self.buffers.get(name, width)[:rows]

    def _project(self, hidden: torch.Tensor) -> torch.Tensor:
        out = self._buffer("projected", len(hidden), self.input.out_features)
        return self.input(hidden, out, norm=self.norm)

    def _convolve(
        self, x: torch.Tensor, batch: Batch, cache: RecurrentCache, **gates: Any
    ) -> torch.Tensor:
        weight, bias, activation = self.conv
        states = cache.tensors[0], batch.query_starts, cache.sources, cache.targets
        out = self._buffer("convolved", *x.shape)
        return ops.causal_conv1d(x, weight, bias, *states, activation=activation, out=out, **gates)


@dataclass(frozen=True, slots=True)
class ShortConv(_ConvolvedMixer):
    """LFM2's. `input` gives the gate before the convolution, the one after it, and its inputs."""

    @property
    def cache_spec(self) -> CacheSpec:
        return CacheSpec.recurrent(self.conv.state_shape)

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: RecurrentCache) -> torch.Tensor:
        before, after, x = self._project(hidden).tensor_split(3, dim=1)
        return self._convolve(x, batch, cache, input_gate=before, output_gate=after)


@dataclass(frozen=True, slots=True)
class _ScanMixer(_ConvolvedMixer):
    """Each of `heads` has a state of [key_size, value_size], and shares its keys with a group."""

    heads: Split
    groups: Split
    key_size: int
    value_size: int
    decay: Decay
    gated_norm: ops.RmsNorm

    @property
    def cache_spec(self) -> CacheSpec:
        state = self.heads.size, self.key_size, self.value_size
        return CacheSpec.recurrent(self.conv.state_shape, state)

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a token's keys, and of its values."""
        return self.groups.size * self.key_size, self.heads.size * self.value_size


@dataclass(frozen=True, slots=True)
class GatedDeltaNet(_ScanMixer):
    """`input` gives queries, keys and values, then the norm's gate, beta and dt."""

    tiled: bool = False  # `output` takes the first head of each group, then the second, and so on.

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: RecurrentCache) -> torch.Tensor:
        (keys, values), rows, heads = self._widths, len(hidden), self.heads.size
        widths = 2 * keys + values, values, heads, heads
        qkv, gate, beta, dt = self._project(hidden).split_with_sizes(widths, dim=1)
        query, key, value = self._convolve(qkv, batch, cache).tensor_split((keys, 2 * keys), dim=1)
        query, key = _runs_of(self.key_size, query, key)
        scanned = self._buffer("scanned", rows, values)
        value, gate, out = _runs_of(self.value_size, value, gate, scanned)
        states = cache.tensors[1], batch.query_starts, cache.sources, cache.targets
        ops.gated_delta_rule(query, key, value, beta, dt, *self.decay, *states, out=out)
        if not self.tiled:
            _norm_then_gate(out, gate, *self.gated_norm, self.value_size, out=out)
            return scanned
        tiles, groups = self._buffer("tiled heads", rows, values), self.groups.size
        out, gate = (torch.unflatten(each, 1, (groups, -1)) for each in (out, gate))
        by_group = torch.unflatten(tiles, 1, (-1, groups, self.value_size)).transpose(1, 2)
        _norm_then_gate(out, gate, *self.gated_norm, self.value_size, out=by_group)
        return tiles


@dataclass(frozen=True, slots=True)
class Mamba2(_ScanMixer):
    """`input` gives the norm's gate, then x, B and C, then dt. The norm spans a group's heads."""

    skip: torch.Tensor
    dt_min: float
    dt_max: float | None
    sum_over_ranks: Callable[[torch.Tensor, torch.Tensor], None] | None
    squares: torch.Tensor  # a buffer for each group, which stays zero for those of other ranks

    def mix(self, hidden: torch.Tensor, batch: Batch, cache: RecurrentCache) -> torch.Tensor:
        (keys, values), rows = self._widths, len(hidden)
        widths = values, values + 2 * keys, self.heads.size
        gate, xbc, dt = self._project(hidden).split_with_sizes(widths, dim=1)
        x, b, c = self._convolve(xbc, batch, cache).split_with_sizes((values, keys, keys), dim=1)
        scanned = self._buffer("scanned", rows, values)
        (b, c), (x, out) = _runs_of(self.key_size, b, c), _runs_of(self.value_size, x, scanned)
        states = cache.tensors[1], batch.query_starts, cache.sources, cache.targets
        limits: dict[str, Any] = {"dt_min": self.dt_min, "dt_max": self.dt_max}
        ops.mamba2_scan(x, b, c, dt, *self.decay, self.skip, *states, **limits, out=out)
        self._normalize(*_runs_of(values // self.groups.size, scanned, gate))
        return scanned

    def _normalize(self, x: torch.Tensor, gate: torch.Tensor) -> None:
        """`x` is [tokens, groups, size]. With more ranks than groups, it holds part of one."""
        groups, (gain, eps) = self.groups, self.gated_norm
        gain, width = gain.view(x.shape[1:]), self.heads.whole * self.value_size // groups.whole
        if self.sum_over_ranks is None:
            _gate_then_norm(x, gate, gain, eps, width, out=x)
            return
        own = slice(groups.own.start, groups.own.stop)
        ours, sums = self.squares[: len(x)], self._buffer("sums of squares", len(x), groups.whole)
        _gated_squares(x, gate, out=ours[:, own, None])
        self.sum_over_ranks(ours, sums)
        _gate_then_scale(x, gate, gain, sums[:, own, None], eps, width, out=x)


def _runs_of(size: int, *matrices: torch.Tensor) -> list[torch.Tensor]:
    return [torch.unflatten(each, 1, (-1, size)) for each in matrices]


def _gated(x: Expr, gate: Expr) -> Expr:
    return x * Apply("silu", (gate,))


@Formula
def _norm_then_gate(x: Expr, gate: Expr, gain: Expr, eps: Expr, width: Expr) -> Expr:
    return _gated(unit_rms(x, eps, width) * gain, gate)


@Formula
def _gate_then_norm(x: Expr, gate: Expr, gain: Expr, eps: Expr, width: Expr) -> Expr:
    return unit_rms(_gated(x, gate), eps, width) * gain


@Formula
def _gated_squares(x: Expr, gate: Expr) -> Expr:
    return Reduce("sum", _gated(x, gate) * _gated(x, gate))


@Formula
def _gate_then_scale(x: Expr, gate: Expr, gain: Expr, sums: Expr, eps: Expr, width: Expr) -> Expr:
    return _gated(x, gate) * (Constant(1.0) / Apply("sqrt", (sums / width + eps,))) * gain
