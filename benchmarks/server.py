"""`braze serve` against the offline engine, with a cached prefix, over time, and at its limits."""

import argparse
import asyncio
import http.client
import json
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import describe_machine, interleave, medians, positive, table
from benchmarks.llm.models import REPOSITORIES, TITLES, cached, checkpoint
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import text_tokens

CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 64
PREFIX_TOKENS, QUESTION_TOKENS = 1000, 16
CROWD, SHORT_CACHE = 64, 1024
REQUESTS, READINGS = 2000, 8
LONG_ANSWER, LONG_PROMPT = 8000, 7673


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

        self.llm = braze.LLM(
            checkpoint(model),
            device="cpu",
            enable_prefix_caching=False,
            speculative_config={"method": "none"},
        )
        self.params = braze.SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)

    def seconds(self, prompts: list[list[int]]) -> float:
        began = time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], self.params)
        return time.perf_counter() - began


@contextmanager
def serving(model: str | Path, *options: object) -> Iterator[Server]:
    folder = model if isinstance(model, Path) else checkpoint(model)
    command = [sys.executable, "-m", "braze", "serve", folder, "--port", 0, *options]
    command += "--speculative-config", '{"method": "none"}'  # Answers to random tokens repeat.
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if line.startswith("Serving on"):
                    # The log is on, as it is for users, so it must be read.
                    threading.Thread(target=process.stderr.read, daemon=True).start()
                    yield Server(int(line.rpartition(":")[2]), psutil.Process(process.pid))
                    return
                sys.stderr.write(line)
            raise RuntimeError("The server did not start.")
        finally:
            process.terminate()


async def ask(
    server: Server, prompt: list[int], tokens: int, stream: bool = True, n: int = 1
) -> Answer:
    """A bare client, since it shares the processor with the server."""
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(
        fields | {"n": n, "stream": stream, "stream_options": {"include_usage": True}}
    )
    began, first, replies = time.perf_counter(), None, []
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    async for line in reader:
        if line.startswith((b"data: {", b"{")):
            first = first or time.perf_counter()
            replies.append(json.loads(line.removeprefix(b"data: ")))
    writer.close()
    if replies[-1].get("usage", {}).get("completion_tokens") != tokens * n:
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


def fairness(model: str, _rounds: int) -> list[list[str]]:
    """Short requests, one after another, for as long as large ones run."""

    async def waits(server: Server, large: list[list[int]], tokens: int, **fields: int) -> str:
        others = asyncio.gather(*(ask(server, each, tokens, **fields) for each in large))
        seconds = []
        while not others.done():
            [prompt] = passages(model, 1, QUESTION_TOKENS, len(seconds))
            seconds.append((await ask(server, prompt, 1)).first_token_seconds)
            await asyncio.sleep(0.3)
        await others
        return f"{statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at most"

    long = [(text_tokens(model) * 2)[:LONG_PROMPT]]
    many = passages(model, 4, PROMPT_TOKENS, "many")
    with serving(model) as server:
        return [
            [f"A prompt of {LONG_PROMPT:,} tokens", asyncio.run(waits(server, long, 1))],
            ["Four requests of 16 choices", asyncio.run(waits(server, many, 128, n=16))],
        ]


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
    with serving(model, "--kv-cache-tokens", 8192) as server:
        while done < REQUESTS:
            prompts = passages(model, 10, 33, done)
            ask_all(server, prompts, 2, stream=done % 20 == 0)
            done += len(prompts)
            if done % (REQUESTS // READINGS) == 0:
                resident = server.process.memory_info().rss
                rows.append([f"After {done} requests, MB", f"{resident / 1e6:.1f}"])
    return rows


def status_of(server: Server, path: str, body: bytes | None = None) -> int:
    """Reads the whole answer, and keeps none of it."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return response.status


def strain(server: Server, path: str, fields: dict, count: int = 1) -> str:
    """Send `count` requests at once, and watch /health and the memory until they are answered."""
    body = json.dumps(fields).encode()
    start = peak = server.process.memory_info().rss
    began, slowest = time.perf_counter(), 0.0
    with ThreadPoolExecutor(count + 1) as pool:
        calls = [pool.submit(status_of, server, path, body) for _ in range(count)]
        while not all(call.done() for call in calls):
            asked = time.perf_counter()
            health = pool.submit(status_of, server, "/health")
            while not health.done():
                peak = max(peak, server.process.memory_info().rss)
                time.sleep(0.005)
            health.result()
            slowest = max(slowest, time.perf_counter() - asked)
            time.sleep(0.02)
    statuses = sorted(Counter(call.result() for call in calls).items())
    return (
        f"{', '.join(f'{number} x {status}' for status, number in statuses)} in "
        f"{time.perf_counter() - began:.1f} s; {(peak - start) / 1e6:.0f} MB more; "
        f"/health within {slowest:.2f} s"
    )


def bodies(model: str, _rounds: int) -> list[list[str]]:
    cases = {
        "16 prompts of 16 MB": ({"prompt": "word " * 3_200_000}, 16),
        "16 bodies of 16 MB in 990,000 strings": ({"prompt": ["twelve bytes"] * 990_000}, 16),
        "16 bodies of 490,000 objects": ({"prompt": [{"a": 0}] * 490_000}, 16),
        "A prompt of 2,700,000 control characters": ({"prompt": "\x04" * 2_700_000}, 1),
        "16 prompts of 500,000 # in one": ({"prompt": ["#" * 500_000] * 16, "max_tokens": 1000}, 1),
    }
    with serving(model) as server:
        return [[name, strain(server, "/v1/completions", *case)] for name, case in cases.items()]


def routes(model: str, _rounds: int) -> list[list[str]]:
    """Requests near the limits that are taken, or that fail only after much of the work."""
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    field = {"type": "string", "maxLength": 40}
    keys = [f"key{index}" for index in range(2000)]
    schema = {"type": "object", "properties": dict.fromkeys(keys, field), "required": keys}
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 4}] * 3800
    batch = {"prompt": [[index] for index in range(2048)], "max_tokens": 1}
    cases = {
        "A schema of 2,000 keys": (
            "/v1/chat/completions",
            hello | {"structured_outputs": {"json": schema}},
        ),
        "15,200 blocks in 3,800 messages": ("/v1/messages", hello | {"messages": turns}),
        "2,048 prompts in one": ("/v1/completions", batch),
        "260,000 tokens to tokenise": ("/tokenize", {"prompt": "word " * 260_000}),
        "260,000 tokens to detokenise": ("/detokenize", {"tokens": [1000] * 260_000}),
    }
    with serving(model) as server:
        return [[name, strain(server, *case)] for name, case in cases.items()]


def answers(model: str, _rounds: int) -> list[list[str]]:
    """The model's tokenizer on one thin random layer, so that the time is the server's."""

    def write(folder: Path) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        vocabulary = AutoConfig.from_pretrained(checkpoint(model)).vocab_size
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 1, "max_position_embeddings": 8192}
        config = AutoConfig.for_model("llama", vocab_size=vocabulary, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint(model) / name, folder / name)

    fields = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}
    fields |= {"n": 16, "max_tokens": LONG_ANSWER, "logprobs": True, "top_logprobs": 20}
    with serving(cached(model, "thin", write), "--kv-cache-tokens", 16 * 8192) as server:
        return [["One chat", strain(server, "/v1/chat/completions", fields)]]


PARTS = {
    "throughput": (
        f"{CLIENTS} clients, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out",
        throughput,
    ),
    "prefix": (f"Time to first token after {PREFIX_TOKENS} + {QUESTION_TOKENS} tokens", prefix),
    "pressure": (f"{CROWD} clients on a KV cache of {SHORT_CACHE} tokens, unquantised", pressure),
    "fairness": ("Time to a short request's first token, beside others", fairness),
    "memory": ("Resident memory", memory),
    "bodies": ("Large bodies that are refused", bodies),
    "routes": ("Large requests on the other routes", routes),
    "answers": (f"16 choices of {LONG_ANSWER} tokens, with 20 logprobs each", answers),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--model", choices=list(REPOSITORIES), default="135m")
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
