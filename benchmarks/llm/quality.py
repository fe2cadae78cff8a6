"""Quality: mean KL divergence from transformers in fp32, on English text; and the weights' size."""

import functools
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import progress
from benchmarks.llm.engines import Contender
from benchmarks.llm.models import LARGE, cached
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import text_tokens

PATHS = {"prefill": "KL", "decode": "KL through decode", "long": "KL past 4,096"}


@dataclass(frozen=True)
class Sample:
    """The start of the text, cut into windows that each begin with an empty context.

    Positions before `first` are only context.
    """

    windows: int
    tokens: int
    first: int = 0

    @property
    def name(self) -> str:
        return f"{self.windows}x{self.tokens}" + (f"-from-{self.first}" if self.first else "")

    def texts(self, model: str) -> list[list[int]]:
        tokens = text_tokens(model)
        return [tokens[i * self.tokens : (i + 1) * self.tokens] for i in range(self.windows)]


def samples(model: str) -> dict[str, Sample]:
    """By path. Only the small models are quick enough to decode thousands of tokens."""
    if model in LARGE:
        return {"prefill": Sample(2, 512)}
    long = Sample(1, 5120, first=4096)
    if model == "1.7b":
        return {"prefill": Sample(4, 512), "long": long}
    return {"prefill": Sample(6, 512), "decode": Sample(6, 512), "long": long}


def reference_logits(model: str, sample: Sample) -> Path:
    def write(file: Path) -> None:
        with Worker("benchmarks.llm.oracle:Oracle", model) as oracle:
            oracle.call("save_logits", sample.texts(model), file, sample.first)

    return cached(model, f"reference-{sample.name}.npy", write)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def kl_divergence(expected_logits: np.ndarray, actual_logits: np.ndarray) -> float:
    expected, actual = log_softmax(expected_logits), log_softmax(actual_logits)
    return float((np.exp(expected) * (expected - actual)).sum())


def engine_kl(engine: object, texts: list[list[int]], reference: Path, path: str) -> float:
    """Over the last positions of each text, as many as the reference has."""
    return statistics.fmean(
        kl_divergence(*rows)
        for tokens, expected in zip(texts, np.load(reference, mmap_mode="r"), strict=True)
        for rows in zip(
            expected, engine.logits(tokens, path, len(tokens) - len(expected)), strict=True
        )
    )


def measure(model: str, contender: Contender, paths: list[str]) -> Iterator[tuple[str, float]]:
    """KL by path, and then "bytes". A peer's are measured once, and Braze's every time."""
    with ExitStack() as stack:
        worker = functools.cache(lambda: stack.enter_context(contender.start(model)))

        def mean_kl(path: str, sample: Sample) -> float:
            reference = reference_logits(model, sample)
            progress(f"{model}: measuring {contender.title}, {PATHS[path]}")
            through = "decode" if path == "decode" else "prefill"
            return worker().call(engine_kl, sample.texts(model), reference, through)

        figures = {
            path: functools.partial(mean_kl, path, sample)
            for path, sample in samples(model).items()
            if path in paths and path in contender.paths
        }
        figures["bytes"] = lambda: worker().call("weight_bytes")
        setting = next(iter(contender.settings.values()))
        for key, figure in figures.items():
            if contender.is_peer:
                inputs = samples(model).get(key), setting
                yield key, contender.remembered(model, f"quality-{key}", inputs, figure)
            else:
                yield key, figure()
