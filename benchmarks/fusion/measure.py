"""Timing a version of a model, and comparing its answers with eager PyTorch's."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from benchmarks.harness import interleave, table

if TYPE_CHECKING:
    from benchmarks.fusion.cases import Case

Result = TypeVar("Result")
# A version's mean seconds on some turns, and its answer on the last of them.
Run = Callable[[range], tuple[float, np.ndarray]]

# Adding in another order errs by a hundredth of this, and bf16 by several times as much.
FP32_TOLERANCE = 5e-4
SHORTEST_ROUND = 0.04


def timed(call: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    began = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - began, result


def run(case: "Case", model: Any, turns: range) -> tuple[float, np.ndarray]:
    inputs = [case.inputs(turn) for turn in turns]
    if not case.generation:  # Wake the threads, and refill the caches after another version.
        case.call(model, case.inputs(-1))
    began = time.perf_counter()
    for each in inputs:
        answer = case.call(model, each)
    return (time.perf_counter() - began) / len(turns), answer.numpy(force=True)


def warm_up(case: "Case", model: Any, compiles: Callable[[], int]) -> float:
    """Call until nothing has been compiled for a while. Gives the seconds to the last compile."""
    # Fusion decides in a dozen calls whether to step aside, and `generate` makes many steps.
    patience = 3 if case.generation else 14
    turn = still = 0
    elapsed = compiling = 0.0
    while still < patience:
        turn, before = turn - 1, compiles()
        if turn < -200:
            raise RuntimeError("It is still compiling after 200 calls.")
        elapsed += timed(case.call, model, case.inputs(turn))[0]
        still, compiling = (still + 1, compiling) if compiles() == before else (0, elapsed)
    return compiling


@dataclass
class Samples:
    """What a version took and answered in each round."""

    seconds: list[float] = field(default_factory=list)
    answers: list[np.ndarray] = field(default_factory=list)

    @property
    def milliseconds(self) -> str:
        median = 1e3 * statistics.median(self.seconds)
        return f"{median:.3g}" if median < 100 else f"{median:.0f}"

    def speed_over(self, other: "Samples") -> str:
        """The median of the rounds' ratios, since a round's inputs are its own."""
        return f"{np.median(np.divide(other.seconds, self.seconds)):.2f}"


def race(case: "Case", runs: dict[str, Run], rounds: int) -> dict[str, Samples]:
    """Interleave the versions. All get the same inputs in a round, and no input comes twice."""
    once = min(runs["eager"](range(-1, 0))[0] for _ in range(1 if case.generation else 3))
    calls = min(200, 1 + int(SHORTEST_ROUND / once))
    samples = {name: Samples() for name in runs}

    def take_turns(name: str, number: int) -> float:
        seconds, answer = runs[name](range(number * calls, (number + 1) * calls))
        samples[name].answers.append(answer)
        return seconds

    timers = {name: lambda number, name=name: take_turns(name, number) for name in runs}
    for name, seconds in interleave(timers, rounds // 2 + 1 if case.generation else rounds).items():
        samples[name].seconds = seconds
    return samples


def largest_error(answers: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """As a share of the largest expected value. NaN in an answer gives NaN."""
    pairs = zip(answers, expected, strict=True)
    return float(np.max([abs(got - wanted).max() / abs(wanted).max() for got, wanted in pairs]))


def cosine(answers: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Of values less their mean, since logits share an offset that would hide their errors."""
    got, wanted = (
        np.concatenate([each - each.mean() for each in x], axis=None, dtype=np.float64)
        for x in (answers, expected)
    )
    return float(got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted))


def agrees(case: "Case", samples: Samples, eager: Samples) -> bool:
    """Whether every round gave eager's tokens, or its values as nearly as fp32 should."""
    if case.generation:
        return all(map(np.array_equal, samples.answers, eager.answers))
    return largest_error(samples.answers, eager.answers) < FP32_TOLERANCE


@contextlib.contextmanager
def onednn_matmul() -> Iterator[None]:
    """Send fp32 products to oneDNN, which is far faster than MKL on AMD's processors.

    The switch permits bf16, but oneDNN takes that up only where there are matrix units.
    """
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def onednn_is_faster_in_fp32() -> bool:
    x, weight = torch.randn(2, 512, 512)

    def best() -> tuple[float, torch.Tensor]:
        return min((timed(functional.linear, x, weight) for _ in range(9)), key=lambda x: x[0])

    usual_seconds, expected = best()
    with onednn_matmul():
        seconds, product = best()
    error = largest_error([product.numpy()], [expected.numpy()])
    return seconds < usual_seconds and error < 1e-5


def print_header(title: str, header: Sequence[str]) -> None:
    print(f"\n{table(title, header, [])}", end="", flush=True)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
