"""Quality: mean KL divergence from transformers in fp32, over every position of English text."""

import functools
from pathlib import Path

import numpy as np

from benchmarks.harness import progress, version
from benchmarks.llm.engines import CONTENDERS, Contender
from benchmarks.llm.models import cached, checkpoint, read_config
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import text_tokens

WINDOWS = 6
WINDOW_TOKENS = 512
SAMPLE = f"{WINDOWS}x{WINDOW_TOKENS}"


def windows(model: str) -> list[list[int]]:
    """The start of the text, cut into windows that each begin with an empty context."""
    tokens = text_tokens(model)
    return [tokens[i * WINDOW_TOKENS : (i + 1) * WINDOW_TOKENS] for i in range(WINDOWS)]


class Oracle:
    def __init__(self, model: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(checkpoint(model), dtype=torch.float32)

    def logits(self, tokens: list[int]) -> np.ndarray:
        import torch

        with torch.inference_mode():
            return self.model(torch.tensor([tokens])).logits[0].numpy()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    total = np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)
    return shifted - np.log(total).astype(np.float32)


def write_reference(model: str, path: Path) -> None:
    shape = (WINDOWS, WINDOW_TOKENS, read_config(model)["vocab_size"])
    reference = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    with Worker(f"{__name__}:Oracle", model) as oracle:
        for index, window in enumerate(windows(model)):
            reference[index] = log_softmax(oracle.call("logits", window))
    reference.flush()


def mean_kl(model: str, contender: Contender, path: str) -> float:
    file = cached(model, f"reference-{SAMPLE}.npy", functools.partial(write_reference, model))
    total = 0.0
    with contender.start(model) as worker:
        for window, expected in zip(windows(model), np.load(file, mmap_mode="r"), strict=True):
            actual = log_softmax(worker.call("logits", window, path))
            total += (np.exp(expected) * (expected - actual)).sum(dtype=np.float64)
    return float(total) / (WINDOWS * WINDOW_TOKENS)


def peer_kl(model: str, name: str, path: str) -> float:
    """A peer's KL changes only with its version, so it is measured once."""
    contender = CONTENDERS[name]
    key = f"kl-{SAMPLE}-{name}-{version(contender.package)}-{path}.txt"
    file = cached(model, key, lambda file: file.write_text(repr(mean_kl(model, contender, path))))
    return float(file.read_text())


def measure(model: str, names: list[str], paths: list[str]) -> dict[str, dict[str, float]]:
    """KL by contender, then by path."""
    results: dict[str, dict[str, float]] = {}
    for name in names:
        contender = CONTENDERS[name]
        for path in (path for path in contender.paths if path in paths):
            if contender.is_peer:
                kl = peer_kl(model, name, path)
            else:
                progress(f"{model}: KL of {contender.title} through {path}")
                kl = mean_kl(model, contender, path)
            results.setdefault(name, {})[path] = kl
    return results
