"""Quality: mean KL divergence from transformers in fp32, over every position of English text."""

import functools
import statistics
from pathlib import Path

import numpy as np

from benchmarks.harness import progress, version
from benchmarks.llm.engines import CONTENDERS, Contender
from benchmarks.llm.models import LARGE, cached, checkpoint
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import text_tokens

WINDOW_TOKENS = 512


def window_count(model: str) -> int:
    return 2 if model in LARGE else 6


def sample(model: str) -> str:
    return f"{window_count(model)}x{WINDOW_TOKENS}"


def windows(model: str) -> list[list[int]]:
    """The start of the text, cut into windows that each begin with an empty context."""
    tokens = text_tokens(model)
    return [tokens[i * WINDOW_TOKENS : (i + 1) * WINDOW_TOKENS] for i in range(window_count(model))]


def widen_while_running(layer: object) -> None:
    """The same arithmetic as in a float32 model, in half the memory."""
    stored = [(weight, weight.data) for weight in layer.parameters()]

    def widen(*_: object) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def narrow(*_: object) -> None:
        for weight, data in stored:
            weight.data = data

    layer.register_forward_pre_hook(widen)
    layer.register_forward_hook(narrow)


class Oracle:
    def __init__(self, model: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(model))
        decoder = self.model.model
        for module in (decoder.embed_tokens, decoder.norm, self.model.lm_head):
            module.float()
        for layer in decoder.layers:
            widen_while_running(layer)

    def save_logits(self, texts: list[list[int]], file: Path) -> None:
        import torch

        shape = (len(texts), WINDOW_TOKENS, self.model.config.vocab_size)
        saved = np.lib.format.open_memmap(file, "w+", np.float32, shape)
        for index, tokens in enumerate(texts):
            with torch.no_grad():
                saved[index] = self.model(torch.tensor([tokens])).logits[0].numpy()
        saved.flush()


def write_reference(model: str, file: Path) -> None:
    with Worker(f"{__name__}:Oracle", model) as oracle:
        oracle.call("save_logits", windows(model), file)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def kl_divergence(expected_logits: np.ndarray, actual_logits: np.ndarray) -> float:
    expected, actual = log_softmax(expected_logits), log_softmax(actual_logits)
    return float((np.exp(expected) * (expected - actual)).sum())


def engine_kl(engine: object, texts: list[list[int]], reference: Path, path: str) -> float:
    return statistics.fmean(
        kl_divergence(*rows)
        for tokens, expected in zip(texts, np.load(reference, mmap_mode="r"), strict=True)
        for rows in zip(expected, engine.logits(tokens, path), strict=True)
    )


def mean_kl(model: str, contender: Contender, path: str) -> float:
    name = f"reference-{sample(model)}.npy"
    file = cached(model, name, functools.partial(write_reference, model))
    with contender.start(model) as worker:
        return worker.call(engine_kl, windows(model), file, path)


def peer_kl(model: str, name: str, path: str) -> float:
    """A peer's KL changes only with its version, so it is measured once."""
    contender = CONTENDERS[name]
    key = f"kl-{sample(model)}-{name}-{version(contender.package)}-{path}.txt"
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
