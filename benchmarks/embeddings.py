"""Embedding and reranking beside sentence-transformers: speed, and how close the results are."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import braze
from benchmarks.harness import cores, describe_machine, interleave, positive, progress, table

EMBEDDERS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "e5": "intfloat/e5-small-v2"}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
WORDS = (Path(__file__).parent / "llm" / "english.txt").read_text().split()
QUERIES = (
    "can I sell copies of the program?",
    "what happens if I violate the license",
    "is there any warranty",
    "do I have to publish my source code?",
    "patent rights of contributors",
)
# They count for accuracy only, as do single words, whose errors do not average out.
UNUSUAL = ["", ".", "a", "404", "😀", "東京は日本の首都です。", "x = f(y[0]) ** 2;", "the " * 300]


def mixed_texts(count: int) -> list[str]:
    """Runs of 3 to 300 words, with as many from 3 to 30 as from 30 to 300."""
    chance = random.Random(0)
    lengths = [round(3 * 100 ** chance.random()) for _ in range(count)]
    starts = [chance.randrange(len(WORDS) - length) for length in lengths]
    return [" ".join(WORDS[x : x + length]) for x, length in zip(starts, lengths, strict=True)]


def seconds(work: Callable[[], object], _round: int = 0) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(ours: Callable, theirs: Callable, items: list, rounds: int) -> list[str]:
    """The peer runs at its two best batch sizes in a trial, and the faster counts."""
    ours(items), theirs(items[:16])
    trial = {size: seconds(partial(theirs, items, batch_size=size)) for size in BATCH_SIZES}
    sizes = sorted(trial, key=trial.__getitem__)[:2]
    works = {0: partial(ours, items)} | {x: partial(theirs, items, batch_size=x) for x in sizes}
    samples = interleave({name: partial(seconds, work) for name, work in works.items()}, rounds)
    speeds = {name: len(items) / statistics.median(each) for name, each in samples.items()}
    own = speeds.pop(0)
    best = max(speeds, key=speeds.__getitem__)

    query = min(items, key=lambda each: abs(len(str(each)) - 80))
    works = {0: partial(ours, [query]), 1: partial(theirs, [query])}
    samples = interleave({name: partial(seconds, work) for name, work in works.items()}, 50)
    alone = " and ".join(f"{statistics.median(each) * 1e3:.1f}" for each in samples.values())
    return [f"{own:,.0f}", f"{speeds[best]:,.0f} ({best})", f"{own / speeds[best]:.2f}", alone]


def measure_embedder(name: str, texts: list[str], options: argparse.Namespace) -> list[str]:
    llm = braze.LLM(name, device="cpu", quantization=options.quantization)
    peer = SentenceTransformer(name, device="cpu")

    def embed(texts: list[str]) -> list[list[float]]:
        return [each.outputs.embedding for each in llm.embed(texts, truncate_prompt_tokens=-1)]

    checked = texts + UNUSUAL + sorted(set(WORDS))[::3]
    ours, theirs = torch.tensor(embed(checked)), torch.tensor(peer.encode(checked))
    worst = torch.cosine_similarity(ours.double(), theirs.double()).min()
    return [*race(embed, peer.encode, texts, options.rounds), f"lowest cosine {worst:.5f}"]


def measure_reranker(name: str, texts: list[str], options: argparse.Namespace) -> list[str]:
    llm = braze.LLM(name, device="cpu", quantization=options.quantization)
    peer = CrossEncoder(name, device="cpu")
    pairs = [(query, text) for query in QUERIES for text in texts[: len(texts) // len(QUERIES)]]

    def score(pairs: list[tuple[str, str]]) -> list[float]:
        results = llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)
        return [each.outputs.score for each in results]

    ours, theirs = (np.reshape(each(pairs), (len(QUERIES), -1)) for each in (score, peer.predict))
    same_best = ((-ours).argsort()[:, :5] == (-theirs).argsort()[:, :5]).all(1).sum()
    gaps = [each[:, :, None] - each[:, None] for each in (ours, theirs)]
    swapped = gaps[0] * gaps[1] < 0
    accuracy = (
        f"same top 5 for {same_best} of {len(QUERIES)}; {swapped.mean():.2%} of pairs swap, "
        f"none over {np.abs(gaps[1] * swapped).max():.3f} apart on a range of {np.ptp(theirs):.1f}"
    )
    return [*race(score, peer.predict, pairs, options.rounds), accuracy]


def main() -> None:
    names = EMBEDDERS | {"reranker": RERANKER}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=list(names))
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--texts", type=positive, default=125)
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    torch.set_num_threads(cores())
    rows, texts = [], mixed_texts(options.texts)
    for model in options.models:
        progress(names[model])
        measure = measure_embedder if model in EMBEDDERS else measure_reranker
        rows.append([names[model].split("/")[1], *measure(names[model], texts, options)])
    print(describe_machine(["torch", "transformers", "sentence-transformers"]), end="\n\n")
    header = ["Model", "Braze", "Peer (batch size)", "Ratio", "One short text, ms", "Accuracy"]
    print(table(f"Texts a second, quantization {options.quantization}", header, rows))


if __name__ == "__main__":
    main()
