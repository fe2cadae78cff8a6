"""Running one case on a backend and on the reference, and comparing the two."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze import settings
from braze.conformance.data import Data, Layout
from braze.ops import dispatch
from braze.runtime import resolve_device, synchronize

# Both sides compute in float32, so they differ by that rounding and one step of the result's.
_ROUNDING = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


class Trial(NamedTuple):
    """Operator calls on fixed arguments. `slack` is the error that quantising may add."""

    run: Callable[[], Tensor | tuple[Tensor, ...]]
    slack: float = 0.0


@dataclass(frozen=True)
class Case:
    """`make(data, **parameters)` builds the trial."""

    make: Callable[..., Trial]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = "dense"
    seed: int = 0

    @property
    def operator(self) -> str:
        return self.make.__name__

    def __str__(self) -> str:
        details = (f"{name}={value}" for name, value in self.parameters.items())
        return " ".join((self.operator, self.layout, *details)).replace("torch.", "")


def variants_of(
    make: Callable[..., Trial], *variants: dict[str, Any], **shared: Any
) -> Iterator[Case]:
    """A case for each variant, taking the layouts in turn."""
    layouts: tuple[Layout, ...] = ("padded", "dense", "strided")
    for number, variant in enumerate(variants):
        yield Case(make, shared | variant, layouts[number % len(layouts)], seed=number)


class Outcome(NamedTuple):
    """The worst error, relative to the size of the results, and what it may be."""

    error: float
    allowed: float
    backends: frozenset[str]  # Those that ran the trial's calls.

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def run_case(case: Case, backend: str = "auto", device: str | torch.device = "cpu") -> Outcome:
    """Compare `backend` with the reference. Both read the weights that `backend` packed."""
    with torch.no_grad(), settings.override(backend=backend):
        trial = case.make(Data(case.seed, torch.device(device), case.layout), **case.parameters)
        with dispatch.watch() as ran:
            actual = _as_tuple(trial.run())
        with settings.override(backend="reference"):
            expected = _as_tuple(trial.run())
    outcomes = [
        Outcome(_error(got, wanted), _ROUNDING.get(wanted.dtype, 0.0) + trial.slack, frozenset(ran))
        for got, wanted in zip(actual, expected, strict=True)
    ]
    return max(outcomes, key=lambda outcome: outcome.error - outcome.allowed)


def time_case(
    case: Case, backend: str, device: str | torch.device, rounds: int = 3
) -> tuple[float, float]:
    """The best seconds of `backend` and of the reference, in turns, each on its own weights."""
    device = resolve_device(device)
    sides = []
    for name in (backend, "reference"):
        with torch.no_grad(), settings.override(backend=name) as snapshot:
            trial = case.make(Data(case.seed, device, case.layout), **case.parameters)
            sides.append((trial, snapshot))
    times = [[_seconds(*side, device) for side in sides] for _ in range(rounds)]
    return min(ours for ours, _ in times), min(theirs for _, theirs in times)


def _seconds(trial: Trial, snapshot: settings.Settings, device: torch.device) -> float:
    with torch.no_grad(), settings.pinned(snapshot):
        synchronize(device)
        start = time.perf_counter()
        trial.run()
        synchronize(device)
        return time.perf_counter() - start


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest expected value or 1. NaN counts as infinite."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if not expected.numel():
        return 0.0
    actual, expected = actual.cpu().double(), expected.cpu().double()
    worst = (actual - expected).abs().nan_to_num(math.inf).max()
    return float((worst / expected.abs().max().clamp(min=1)).nan_to_num(math.inf))
