"""`braze serve` against the offline engine, with and without a cached prefix, and over time."""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from benchmarks.harness import describe_machine, interleave, medians, positive, table
from benchmarks.llm.models import TITLES, TRAINED, checkpoint
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import text_tokens

CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 64
PREFIX_TOKENS, QUESTION_TOKENS = 1000, 16
CROWD, SHORT_CACHE = 64, 1024
REQUESTS, READINGS = 2000, 8


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Answer(NamedTuple):
    text: str
    first_token_seconds: float


class Offline:
    """`LLM.generate`, in a process of its own."""

    def __init__(self, model: str) -> None:
        import braze

        self.llm = braze.LLM(checkpoint(model), device="cpu", enable_prefix_caching=False)
        self.params = braze.SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)

    def seconds(self, prompts: list[list[int]]) -> float:
        began = time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], self.params)
        return time.perf_counter() - began


@contextmanager
def serving(model: str, *options: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "braze", "serve", checkpoint(model), "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("Serving on"):
                    yield Server(int(line.rpartition(":")[2]), psutil.Process(process.pid))
                    return
                sys.stderr.write(line)
            raise RuntimeError("The server did not start.")
        finally:
            process.terminate()


async def ask(server: Server, prompt: list[int], tokens: int, stream: bool = True) -> Answer:
    """A bare client, since it shares the processor with the server."""
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": stream, "stream_options": {"include_usage": True}})
    began, first, replies = time.perf_counter(), None, []
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    async for line in reader:
        if line.startswith((b"data: {", b"{")):
            first = first or time.perf_counter()
            replies.append(json.loads(line.removeprefix(b"data: ")))
    writer.close()
    if replies[-1].get("usage", {}).get("completion_tokens") != tokens:
        raise RuntimeError(f"An answer is not whole: {replies[-1]}")
    text = "".join(choice["text"] for reply in replies for choice in reply["choices"])
    return Answer(text, first - began)


def ask_all(server: Server, prompts: list[list[int]], tokens: int, stream: bool) -> list[Answer]:
    async def together() -> list[Answer]:
        return await asyncio.gather(*(ask(server, each, tokens, stream) for each in prompts))

    return asyncio.run(together())


def passages(model: str, count: int, length: int, seed: object) -> list[list[int]]:
    tokens = text_tokens(model)
    starts = random.Random(repr(seed)).sample(range(len(tokens) - length), count)
    return [tokens[start : start + length] for start in starts]


def throughput(model: str, rounds: int) -> list[list[str]]:
    with (
        serving(model, "--no-enable-prefix-caching") as server,
        Worker("benchmarks.server:Offline", model) as offline,
    ):

        def speed(way: str, number: int) -> float:
            prompts = passages(model, CLIENTS, PROMPT_TOKENS, number)
            if way == "Offline":
                return CLIENTS * NEW_TOKENS / offline.call("seconds", prompts)
            began = time.perf_counter()
            ask_all(server, prompts, NEW_TOKENS, stream=way == "Streamed")
            seconds = time.perf_counter() - began
            time.sleep(0.05)  # Its threads spin for a moment.
            return CLIENTS * NEW_TOKENS / seconds

        runs = {way: lambda n, way=way: speed(way, n) for way in ("Offline", "Streamed", "Whole")}
        for way in ("Offline", "Streamed"):  # Each records its graphs.
            speed(way, -1)
        samples = interleave(runs, rounds)
    rows = [[f"{way}, tokens/s", f"{value:.0f}"] for way, value in medians(samples).items()]
    for way in ("Streamed", "Whole"):
        shares = [a / b for a, b in zip(samples[way], samples["Offline"], strict=True)]
        spread = f"{min(shares):.0%}-{max(shares):.0%}"
        rows.append([f"{way} over offline", f"{statistics.median(shares):.0%} ({spread})"])
    return rows


def prefix(model: str, rounds: int) -> list[list[str]]:
    samples: dict[str, list[float]] = {"New prefix": [], "Repeated prefix": []}
    with serving(model) as server:
        for number in range(-1, rounds):
            [shared] = passages(model, 1, PREFIX_TOKENS, number)
            for name, times in samples.items():
                [question] = passages(model, 1, QUESTION_TOKENS, (name, number))
                [answer] = ask_all(server, [shared + question], 1, stream=True)
                if number >= 0:  # The first round warms up.
                    times.append(answer.first_token_seconds)
    new, repeated = medians(samples).values()
    rows = [[f"{name}, ms", f"{value * 1e3:.0f}"] for name, value in medians(samples).items()]
    return [*rows, ["Ratio", f"{new / repeated:.1f}"]]


def pressure(model: str, _rounds: int) -> list[list[str]]:
    prompts = passages(model, CROWD, 24, 0)
    with serving(model, "--quantization", "none", "--kv-cache-tokens", SHORT_CACHE) as server:
        crowded = ask_all(server, prompts, 16, stream=True)
        alone = [ask_all(server, [prompt], 16, stream=False)[0] for prompt in prompts]
    same = sum(a.text == b.text for a, b in zip(crowded, alone, strict=True))
    return [["Whole answers", str(len(crowded))], ["The same as alone", str(same)]]


def memory(model: str, _rounds: int) -> list[list[str]]:
    """Each prompt fills a page, so the prefix cache turns over all the while."""
    rows, done = [], 0
    with serving(model) as server:
        while done < REQUESTS:
            prompts = passages(model, 10, 33, done)
            ask_all(server, prompts, 2, stream=done % 20 == 0)
            done += len(prompts)
            if done % (REQUESTS // READINGS) == 0:
                resident = server.process.memory_info().rss
                rows.append([f"After {done} requests, MB", f"{resident / 1e6:.1f}"])
    return rows


PARTS = {
    "throughput": (
        f"{CLIENTS} clients, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out",
        throughput,
    ),
    "prefix": (f"Time to first token after {PREFIX_TOKENS} + {QUESTION_TOKENS} tokens", prefix),
    "pressure": (f"{CROWD} clients on a KV cache of {SHORT_CACHE} tokens, unquantised", pressure),
    "memory": ("Resident memory", memory),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--model", choices=list(TRAINED), default="135m")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    arguments = parser.parse_args()
    print(describe_machine(["braze", "torch", "uvicorn", "fastapi"]), end="\n\n")
    for part in arguments.parts:
        title, measure = PARTS[part]
        rows = measure(arguments.model, arguments.rounds)
        print(table(title, ["", TITLES[arguments.model]], rows), flush=True)


if __name__ == "__main__":
    main()
