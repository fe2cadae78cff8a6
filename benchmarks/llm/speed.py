"""Tokens per second of every engine, and the machine's limits, in the same rounds."""

import functools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.harness import cores, interleave, progress
from benchmarks.llm.engines import CONTENDERS, Contender
from benchmarks.llm.models import THIN, prefill_operations, read_config
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import WARM_UP, Workload, prompts, workloads_for

TRIAL_ROUNDS, TRIAL_STEPS = 3, 12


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


def warmed_up(stack: ExitStack, model: str, contender: Contender, setting: str) -> Worker:
    worker = stack.enter_context(contender.start(model, setting))
    tokens_per_second(model, worker, WARM_UP, 0)
    return worker


def fastest_settings(model: str, contender: Contender, keys: list[str]) -> dict[str, str]:
    """For each of these workloads, by a trial that is run once and kept."""
    if len(contender.settings) == 1:
        return dict.fromkeys(keys, *contender.settings)
    trial_model, fastest = THIN.get(model, model), {}
    with ExitStack() as stack:
        worker = functools.cache(functools.partial(warmed_up, stack, trial_model, contender))

        def trial(workload: Workload) -> dict[str, list[float]]:
            progress(f"{model}: trying the settings of {contender.title} on {workload.title}")
            runs = {
                name: functools.partial(tokens_per_second, trial_model, worker(name), workload)
                for name in contender.settings
            }
            return interleave(runs, TRIAL_ROUNDS)

        for key in keys:
            workload = workloads_for(model)[key]
            workload = replace(workload, steps=min(workload.steps, TRIAL_STEPS))
            inputs, run = (
                (workload, contender.settings, cores()),
                functools.partial(trial, workload),
            )
            speeds = contender.remembered(trial_model, f"settings-{key}", inputs, run)
            # Turns are short, and what disturbs one only slows it, so each setting's best counts.
            fastest[key] = max(speeds, key=lambda name: max(speeds[name]))
    return fastest


def measure(
    model: str, settings: dict[str, dict[str, str]], keys: list[str], rounds: int
) -> Iterator[tuple[str, dict]]:
    """`settings` is by contender, then workload. Yields each workload's results, by contender.

    A result has the "setting", each round's "speeds" and, for Braze, each round's "limits".
    """
    with ExitStack() as everyone:
        stacks = {name: everyone.enter_context(ExitStack()) for name in settings}
        running, workers = {}, {}
        for key in keys:
            began = time.perf_counter()
            for name, stack in stacks.items():
                if running.get(name) != settings[name][key]:
                    stack.close()  # Memory holds each contender once.
                    running[name] = settings[name][key]
                    workers[name] = warmed_up(stack, model, CONTENDERS[name], running[name])
            results = {name: {"setting": setting} for name, setting in running.items()}
            for (name, figure), samples in time_workload(model, key, workers, rounds).items():
                results[name][figure] = samples
            progress(f"{model}: {key} took {time.perf_counter() - began:.0f} s")
            yield key, results


def time_workload(
    model: str, key: str, workers: dict[str, Worker], rounds: int
) -> dict[tuple[str, str], list[float]]:
    workload = workloads_for(model)[key]
    runs = {}
    for name, worker in workers.items():
        if workload.kept:  # All contexts are filled first, so that a round's turns stay close.
            tokens_per_second(model, worker, workload, -1)
        runs[name, "speeds"] = functools.partial(tokens_per_second, model, worker, workload)
        if not CONTENDERS[name].is_peer and key in ("prefill", "decode"):
            runs[name, "limits"] = functools.partial(limit, model, worker, workload)
    return interleave(runs, rounds)
