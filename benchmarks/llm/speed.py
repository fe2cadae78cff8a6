"""Tokens per second of every engine, and the machine's limits, in the same rounds."""

import functools
import time
from contextlib import ExitStack

from benchmarks.harness import interleave, progress
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import prefill_operations, read_config
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import WARM_UP, Workload, prompts, workloads_for


def tokens_per_second(
    model: str, worker: Worker, workload: Workload, round_number: int, *options: object
) -> float:
    rows = prompts(model, workload, round_number)
    return workload.timed_tokens / worker.call("seconds", workload, rows, *options)


def limit(model: str, braze: Worker, workload: Workload, _round_number: int) -> float:
    """Tokens per second if decode only read the weights, or prefill only did its arithmetic."""
    if workload.steps:
        return braze.call("memory_bandwidth") / braze.call("weight_bytes")
    operations = prefill_operations(read_config(model), workload.prompt_tokens)
    return workload.prompt_tokens * braze.call("peak_arithmetic") / operations


def measure(model: str, plan: dict[str, list[str]], rounds: int) -> dict:
    """`plan` lists the contenders for each workload.

    Returns each round's tokens per second, by workload, then contender, then setting. Braze has
    a further entry beside its one setting: "limit".
    """
    with ExitStack() as stack:
        workers = {}
        for name in dict.fromkeys(name for names in plan.values() for name in names):
            for setting in CONTENDERS[name].settings:
                worker = stack.enter_context(CONTENDERS[name].start(model, setting))
                tokens_per_second(model, worker, WARM_UP, 0)
                workers[name, setting] = worker
        results = {}
        for key, names in plan.items():
            began = time.perf_counter()
            chosen = {label: worker for label, worker in workers.items() if label[0] in names}
            results[key] = measure_workload(model, key, chosen, rounds)
            progress(f"{model}: {key} took {time.perf_counter() - began:.0f} s")
        return results


def measure_workload(
    model: str, key: str, workers: dict[tuple[str, str], Worker], rounds: int
) -> dict[str, dict[str, list[float]]]:
    workload = workloads_for(model)[key]
    runs = {}
    for (name, setting), worker in workers.items():
        runs[name, setting] = functools.partial(tokens_per_second, model, worker, workload)
        if not CONTENDERS[name].is_peer and key in ("prefill", "decode"):
            runs[name, "limit"] = functools.partial(limit, model, worker, workload)
    results: dict[str, dict[str, list[float]]] = {}
    for (name, setting), samples in interleave(runs, rounds).items():
        results.setdefault(name, {})[setting] = samples
    return results
