"""Prefill of a long prompt, and decode after it, beside another checkout of Braze."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import TITLES
from benchmarks.llm.speed import tokens_per_second
from benchmarks.llm.worker import ROOT, Worker
from benchmarks.llm.workloads import WARM_UP, Workload, prompts

DECODE_STEPS = 64
DECODE_ROUNDS_PER_PREFILL = 3  # They are short, so drift would show in fewer.


def start(stack: ExitStack, model: str, engine: str, checkout: Path) -> Worker:
    source = checkout.resolve() / "src"
    worker = stack.enter_context(CONTENDERS[engine].start(model, imports=source))
    if Path(worker.call("source_folder")).parent != source:
        raise SystemExit(f"{checkout} is not a checkout of Braze: it has no src/braze.")
    tokens_per_second(model, worker, WARM_UP, 0)
    return worker


def compare(
    workers: dict[str, Worker], workload: Workload, prompt: list[list[int]], rounds: int
) -> list[str]:
    def run(name: str, _round_number: int) -> float:
        speed = workload.timed_tokens / workers[name].call("seconds", workload, prompt)
        progress(f"{workload.title}, {name}: {speed:.1f} tokens/s")
        return speed

    ours, theirs = medians(interleave({x: partial(run, x) for x in workers}, rounds)).values()
    return [workload.title, f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}**"]


def main() -> None:
    engines = [name for name, contender in CONTENDERS.items() if not contender.is_peer]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.llm.long_prompt", description=__doc__
    )
    parser.add_argument("checkout", type=Path, help="the other checkout's folder")
    parser.add_argument("--model", choices=list(TITLES), default="360m", help="default: 360m")
    parser.add_argument("--engine", choices=engines, default="braze-int8", help="default: int8")
    parser.add_argument("--tokens", type=positive, default=8000, help="default: 8000")
    parser.add_argument("--rounds", type=positive, default=3, help="default: 3")
    arguments = parser.parse_args()
    model, tokens, rounds = arguments.model, arguments.tokens, arguments.rounds

    # Each prefill starts from nothing. Decode finds the last one in the prefix cache.
    prefill = Workload(f"Prefill {tokens:,}", tokens)
    decode = Workload(f"Decode after {tokens:,}", tokens, steps=DECODE_STEPS, kept=tokens)
    prompt = prompts(model, prefill, 0)
    checkouts = {"This checkout": ROOT, "The other": arguments.checkout}
    with ExitStack() as stack:
        workers = {x: start(stack, model, arguments.engine, path) for x, path in checkouts.items()}
        rows = [
            compare(workers, prefill, prompt, rounds),
            compare(workers, decode, prompt, rounds * DECODE_ROUNDS_PER_PREFILL),
        ]
    print(describe_machine(["torch"]) + "\n")
    title = f"{TITLES[model]}, {CONTENDERS[arguments.engine].title}: tokens per second"
    print(table(title, ["", *checkouts, "Ratio"], rows))


if __name__ == "__main__":
    main()
