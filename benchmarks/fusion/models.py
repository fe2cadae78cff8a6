"""Whole models: `braze.fuse` in fp32 and in int8, against eager PyTorch in fp32."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import braze
from benchmarks.fusion import measure
from benchmarks.fusion.cases import Case, load

HEADER = [
    *("Model", "Eager, ms", "Eager on oneDNN", "fp32", "int8"),
    *("fp32's error", "int8's cosine", "Fused in fp32", "Fused in int8", "Compiling, s"),
]


class OperationCounter(TorchDispatchMode):
    """Counts the operations that compute something, which views and an idle dropout do not."""

    count = 0

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_idle = bool(args) and result is args[0] and not func._schema.is_mutable
        self.count += isinstance(result, torch.Tensor | tuple) and not (func.is_view or is_idle)
        return result


def fused_operations(case: Case, model: Any) -> int:
    with braze.fuse() as report:
        answer = case.call(model, case.inputs(-1))
    del answer  # It was held, since a result that nothing holds is never computed.
    return report.fused_ops


def steps(case: Case, model: Any) -> list[tuple[np.ndarray, int]]:
    """Each step's logits, less their mean, which changes no choice; and its token."""
    options = case.generation | {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**case.inputs(-2), **options)
    logits = [(each - each.mean()).numpy() for each in result.logits]
    return list(zip(logits, result.sequences[0, -len(logits) :].tolist(), strict=True))


def logits_until_they_part(*versions: list[tuple[np.ndarray, int]]) -> list[list[np.ndarray]]:
    """Two versions' logits, up to the first step at which they choose different tokens."""
    ours, theirs = [], []
    for (logits, token), (expected_logits, expected_token) in zip(*versions, strict=True):
        ours.append(logits)
        theirs.append(expected_logits)
        if token != expected_token:
            break
    return [ours, theirs]


def on_onednn(case: Case, turns: range) -> tuple[float, np.ndarray]:
    with measure.onednn_matmul():
        return measure.run(case, case.model, turns)


def compare(name: str, rounds: int, has_onednn: bool) -> bool:
    """Print a model's row, and say whether fusion in fp32 gave eager's answers."""
    case = load(name)
    with torch.inference_mode(False):
        int8 = braze.fuse(copy.deepcopy(case.model), quantization="int8")
    fused = {"fp32": braze.fuse(case.model), "int8": int8}
    compiling = [measure.warm_up(case, x, braze.runtime.compile_count) for x in fused.values()]
    runs: dict[str, Callable[..., Any]] = {
        label: functools.partial(measure.run, case, model)
        for label, model in ({"eager": case.model} | fused).items()
    }
    if has_onednn:
        runs["onednn"] = functools.partial(on_onednn, case)
        runs["onednn"](range(-1, 0))
    compiled = braze.runtime.compile_count()
    samples = measure.race(case, runs, rounds)
    late = braze.runtime.compile_count() - compiled
    eager = samples["eager"]

    if case.generation:
        expected = steps(case, case.model)
        values = {x: logits_until_they_part(steps(case, fused[x]), expected) for x in fused}
    else:
        values = {x: [samples[x].answers, eager.answers] for x in fused}
    error = measure.largest_error(*values["fp32"])
    is_right = error < measure.FP32_TOLERANCE and measure.agrees(case, samples["fp32"], eager)
    verdict = ", same tokens" if case.generation else ""

    with OperationCounter() as operations:
        case.call(case.model, case.inputs(-1))
    measure.print_row(
        name,
        eager.milliseconds,
        *(samples[x].speed_over(eager) if x in samples else "" for x in ("onednn", *fused)),
        f"{error:.0e}{verdict if is_right else ', WRONG'}",
        f"{measure.cosine(*values['int8']):.4f}",
        *(f"{fused_operations(case, x) / operations.count:.0%}" for x in fused.values()),
        " and ".join(f"{x:.1f}" for x in compiling) + (f"; {late} more kernels" if late else ""),
    )
    return is_right


def report(names: list[str], rounds: int) -> list[str]:
    """Print the table, and give the models whose answers were wrong."""
    has_onednn = measure.onednn_is_faster_in_fp32()
    measure.print_header("Speed over eager PyTorch in fp32", HEADER)
    return [name for name in names if not compare(name, rounds, has_onednn)]
