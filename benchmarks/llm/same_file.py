"""Run Braze and llama.cpp on the same GGUF files: speed, token ids, and KL on their weights."""

import argparse
import functools
import json
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import describe_machine, interleave, medians, positive, progress, version
from benchmarks.llm import quality
from benchmarks.llm.engines import braze_with, llama_cpp_with
from benchmarks.llm.models import CACHE, REPOSITORIES, cached
from benchmarks.llm.report import from_columns
from benchmarks.llm.speed import tokens_per_second
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import TEXT, WARM_UP, WORKLOADS, Workload

FORMATS = {"Q4_K_M": 4, "Q8_0": 8, "Q4_0": 4}
TIMED = [WORKLOADS["prefill"], Workload("Decode", 8, steps=64)]
SAMPLE = quality.Sample(2, 512)
AWKWARD = [
    *("a", "The", " the", "'s", "'LL", " ", "   ", "\n", "\r\n", "\t", "\xa0", "\x04", "1", "2024"),
    *(".", "=", "->", "é", "e\u0301", "日本語", "Привет", "😀", "\u200d", "<|im_end|>", "<|im_"),
]

Workers = dict[tuple[str, str], Worker]  # by engine and setting


def reference_logits(model: str, format: str, texts: list[list[int]]) -> Path:
    def write(file: Path) -> None:
        with Worker("benchmarks.llm.oracle:FileOracle", model, format) as oracle:
            oracle.call("save_logits", texts, file)

    return cached(model, f"reference-{format}-{len(texts)}x{len(texts[0])}.npy", write)


def compare_quality(model: str, format: str, workers: Workers) -> dict[str, str]:
    ours, theirs = workers["Braze", "default"], next(iter(workers.values()))
    generator = random.Random(0)
    texts = ["".join(generator.choices(AWKWARD, k=generator.randint(1, 12))) for _ in range(1000)]
    texts.append(TEXT.read_text())
    pairs = zip(*(worker.call("token_ids", texts) for worker in (ours, theirs)), strict=True)
    equal = sum(one == other for one, other in pairs)

    windows = SAMPLE.texts(model)
    reference = reference_logits(model, format, windows)
    request = quality.engine_kl, windows, reference, "prefill"
    # llama.cpp's KL changes only with its version.
    name = f"kl-{reference.stem}-llama-{version('llama-cpp-python')}.txt"
    kept = cached(model, name, lambda file: file.write_text(repr(theirs.call(*request))))
    our_kl, their_kl = ours.call(*request), float(kept.read_text())
    return {
        "Texts with equal token ids": f"{equal} of {len(texts)}",
        "KL, Braze": f"{our_kl:.3g}",
        "KL, llama.cpp": f"{their_kl:.3g}",
        "KL, ratio": f"{our_kl / their_kl:.2f}",
    }


def compare_speed(model: str, workers: Workers, rounds: int) -> Iterator[tuple[str, str]]:
    for worker in workers.values():
        tokens_per_second(model, worker, WARM_UP, 0)
    for workload in TIMED:
        runs = {
            label: functools.partial(tokens_per_second, model, worker, workload)
            for label, worker in workers.items()
        }
        samples: dict[str, dict[str, list[float]]] = {}
        for (engine, setting), speeds in interleave(runs, rounds).items():
            samples.setdefault(engine, {})[setting] = speeds
        best = {engine: max(medians(settings).values()) for engine, settings in samples.items()}
        for engine, speed in best.items():
            yield f"{workload.title}, {engine}, tokens/s", f"{speed:.1f}"
        yield f"{workload.title}, ratio", f"{best['Braze'] / best['llama.cpp']:.2f}"


def measure(model: str, format: str, parts: list[str], rounds: int) -> dict[str, str]:
    bits = FORMATS[format]
    # llama.cpp starts first, since its quantiser makes the file.
    contenders = {
        "llama.cpp": llama_cpp_with(format, bits),
        "Braze": replace(braze_with(format, bits), settings={"default": {"from_gguf": True}}),
    }
    cells = {}
    with ExitStack() as stack:
        workers = {
            (engine, setting): stack.enter_context(contender.start(model, setting))
            for engine, contender in contenders.items()
            for setting in list(contender.settings)[: None if "speed" in parts else 1]
        }
        if "speed" in parts:
            cells.update(compare_speed(model, workers, rounds))
        if "quality" in parts:
            cells.update(compare_quality(model, format, workers))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.llm.same_file",
        description=__doc__,
        epilog=f"The files, the reference's logits and llama.cpp's KL are kept in {CACHE}.",
    )
    parts = ["speed", "quality"]
    parser.add_argument("--model", choices=["135m", "360m", "1.7b"], default="1.7b")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the table here")
    arguments, columns = parser.parse_args(), {}
    try:
        for format in arguments.formats:
            began = time.perf_counter()
            columns[format] = measure(arguments.model, format, arguments.parts, arguments.rounds)
            progress(f"{format} took {time.perf_counter() - began:.0f} s")
    finally:  # A failure or Ctrl-C keeps what was already measured.
        machine = describe_machine(["braze", "torch", "llama-cpp-python"])
        print(f"{machine} Speeds are medians of {arguments.rounds} interleaved rounds.\n")
        print(from_columns(REPOSITORIES[arguments.model], columns))
        if arguments.json:
            arguments.json.write_text(json.dumps(columns, indent=1) + "\n")


if __name__ == "__main__":
    main()
