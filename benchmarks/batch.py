"""`braze batch`, killed twice on its way, against `LLM.generate` on the same requests.

    python -m benchmarks.batch

A run's clock starts once its model has loaded, so it counts the work that a kill throws away.
Start-up is shown beside it. Every result must be there once, with the text that `generate` gives.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import braze
from benchmarks.harness import describe_machine, interleave, positive, progress, table

KILLS = 2
WORDS = (Path(__file__).parent / "llm" / "english.txt").read_text("utf-8").split()


def make_requests(count: int) -> list[tuple[str, int]]:
    """Prompts and their `max_tokens`. Each is shorter than a page, so nothing is ever cached."""
    draw = random.Random(0)
    starts = [draw.randrange(len(WORDS) - 12) for _ in range(count)]
    return [(" ".join(WORDS[at : at + draw.randint(3, 8)]), draw.randint(4, 10)) for at in starts]


def write_requests(path: Path, requests: list[tuple[str, int]]) -> None:
    with path.open("w") as file:
        for index, (prompt, max_tokens) in enumerate(requests):
            body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
            line = {"custom_id": str(index), "method": "POST", "url": "/v1/completions"}
            print(json.dumps(line | {"body": body}), file=file)


def run_batch(model: str, source: Path, target: Path, stop_at: int, kills: bool) -> list[float]:
    """The seconds of start-up, and those from there until `target` has `stop_at` lines."""
    command = [sys.executable, "-m", "braze", "batch", model, "-i", source, "-o", target]
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # The first line of progress comes as soon as the model has loaded.
        while " failed" not in (said := process.stderr.readline()):
            if not said or "error" in said:
                sys.exit(f"braze batch did not start: {said}")
        loaded, lines = time.perf_counter(), 0
        with target.open("rb") as file:
            while True:
                has_ended = process.poll() is not None
                if (lines := lines + file.read().count(b"\n")) >= stop_at or has_ended:
                    break
                time.sleep(0.05)
        ended = time.perf_counter()
        if kills:
            process.kill()
        if (process.wait() == 0) == kills:
            sys.exit(f"braze batch ended with {process.returncode}: {process.stderr.read()}")
    return [loaded - began, ended - loaded]


def read_texts(target: Path, count: int) -> list[str]:
    entries = list(map(json.loads, target.read_bytes().splitlines()))
    if Counter(each["custom_id"] for each in entries) != Counter(map(str, range(count))):
        sys.exit("a result is missing, or is there twice")
    entries.sort(key=lambda each: int(each["custom_id"]))
    return [each["response"]["body"]["choices"][0]["text"] for each in entries]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=positive, default=2000)
    parser.add_argument("--rounds", type=positive, default=2)
    options = parser.parse_args()
    count, requests = options.requests, make_requests(options.requests)
    prompts = [prompt for prompt, _ in requests]
    params = [braze.SamplingParams(max_tokens=most, temperature=0) for _, most in requests]
    answers, starts, sizes = [], [], []

    def generate(_: int) -> float:
        began = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - began
        answers.append([each.outputs[0].text for each in results])
        sizes[:] = (
            sum(len(each.prompt_token_ids) for each in results),
            sum(len(each.outputs[0].token_ids) for each in results),
        )
        progress(f"generate: {seconds:.1f} s")
        return seconds

    def batch(number: int) -> float:
        target, legs = Path(folder, f"results-{number}.jsonl"), KILLS + 1
        runs = [
            run_batch(options.model, source, target, count * leg // legs, kills=leg < legs)
            for leg in range(1, legs + 1)
        ]
        answers.append(read_texts(target, count))
        start, seconds = map(sum, zip(*runs, strict=True))
        starts.append(start)
        progress(f"batch: {seconds:.1f} s, and {start:.1f} s for {legs} start-ups")
        return seconds

    print(describe_machine(["braze", "torch"]), flush=True)
    with tempfile.TemporaryDirectory() as folder, braze.LLM(options.model) as llm:
        write_requests(source := Path(folder, "requests.jsonl"), requests)
        samples = interleave({"generate": generate, "batch": batch}, options.rounds)
    if any(each != answers[0] for each in answers):
        sys.exit("the texts differ")
    plain, killed = sum(samples["generate"]), sum(samples["batch"])
    rows = {
        "`generate`": plain,
        "`braze batch`, killed twice": killed,
        "The same, with its three start-ups": killed + sum(starts),
    }
    title = f"{count:,} requests: {sizes[0]:,} prompt tokens, and {sizes[1]:,} generated"
    cells = [
        [name, f"{seconds / options.rounds:.1f}", f"{plain / seconds:.0%}"]
        for name, seconds in rows.items()
    ]
    print(table(title, ["", "Seconds", "Of `generate`'s speed"], cells))
    print("Each result was there once, with the text that `generate` gave.")


if __name__ == "__main__":
    main()
