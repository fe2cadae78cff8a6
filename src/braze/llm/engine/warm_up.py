"""Steps that launch every kernel which a request could, so that none waits for the compiler."""

from collections.abc import Callable, Iterator

import torch

from braze import runtime
from braze.llm.engine.plan import AdapterChange, Admission, Chunk, StepPlan, Task
from braze.llm.engine.runner import Runner
from braze.llm.limits import MAX_STEP_SCORES, MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.sampler import SamplingSpec
from braze.ops import checks, dispatch


def warm_up(
    runner: Runner, *, with_adapters: bool, compute: Callable[[StepPlan], object] | None = None
) -> None:
    """Before the first request, since it writes over pages of the cache.

    It does nothing where a kernel serves any number of rows, as on a CPU. Elsewhere it takes the
    largest step too, so a device that has no room for one says so now.
    """
    with checks.trusted_indices():
        for plan in _plans(runner, with_adapters=with_adapters):
            (compute or runner.compute)(plan)
            runtime.synchronize(runner.logits.device)


def _plans(runner: Runner, *, with_adapters: bool) -> Iterator[StepPlan]:
    """They depend only on the context and the settings, so ranks take them in step."""
    counts = dispatch.backend_for(runner.logits.device).warm_up_rows(MAX_STEP_TOKENS)
    # A score gives each token its row of logits, so the layers after the last mixer get them all.
    steps: list[tuple[Task, int]] = [("score", min(each, MAX_STEP_SCORES)) for each in counts]
    steps += [("prefill", each) for each in counts if each > MAX_STEP_SCORES]
    steps += [("sample", 1)] if counts else []
    for adapter in range(1 + with_adapters):
        for number, (task, tokens) in enumerate(dict.fromkeys(steps)):
            change = _blank_adapter(runner, adapter) if adapter and not number else None
            yield StepPlan(_chunks(runner, task, tokens, adapter), adapters=change)


def _chunks(runner: Runner, task: Task, tokens: int, adapter: int) -> list[Chunk]:
    admission = Admission(SamplingSpec.of(SamplingParams(seed=0), 0, 1), adapter=adapter)
    pools, chunks = list(runner.pages), []
    free = [list(range(min(count, MAX_STEP_TOKENS))) for count in runner.pages.values()]
    for slot, first in enumerate(range(0, tokens, runner.max_model_len)[:MAX_STEP_SEQUENCES]):
        length = min(tokens - first, runner.max_model_len)
        written = [each.writes(0, length) for each in pools]
        if any(len(indices) > len(pages) for indices, pages in zip(written, free, strict=True)):
            break  # Nor could requests make a larger step.
        pages = [(n, index, free[n].pop()) for n, each in enumerate(written) for index in each]
        chunks.append(Chunk(slot, 0, [0] * length, task, pages, admission))
    return chunks


def _blank_adapter(runner: Runner, number: int) -> AdapterChange:
    factors = {
        name: (torch.zeros(1, inputs, device="cpu"), torch.zeros(1, outputs, device="cpu"))
        for name, (outputs, inputs) in runner.layer_shapes.items()
    }
    return AdapterChange([], {number: factors})
