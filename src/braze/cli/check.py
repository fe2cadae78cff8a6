"""`braze check`: the conformance cases on this machine, as a table of operators."""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from braze import settings
from braze.backends.cpu.target import current_target
from braze.conformance import CASES, CPU_CASES, Case, Outcome, run_case
from braze.conformance.runner import time_case
from braze.errors import ArgumentError, DeviceError
from braze.ops.selection import choose, plugin_for
from braze.runtime import properties, resolve_device
from braze.runtime.processor import processor

_ROW = "{:<23}  {:<14}  {:>7}  {:>8}  {:>8}  {:>7}  {}"
_FAILURES_SHOWN = 3  # For each operator.


@dataclass
class _Findings:
    outcomes: list[Outcome] = field(default_factory=list)
    speeds: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def report(device_name: str | None, backend: str | None, operators: Sequence[str]) -> bool:
    """Print a row as each operator finishes, and return whether every case passed."""
    device = resolve_device(device_name)
    cases = _by_operator(operators, device)
    backend = (backend or settings.current().backend).strip().lower()
    if backend == "auto" and _has_only_triton(device):
        backend = "triton"  # "auto" would put the reference in the place of kernels that fail.
    choose(backend, device)  # A backend that cannot run here is one error, not one a case.
    if blas_faults_on_threads():
        print("Using one thread: on more, this PyTorch's matrix products crash on this processor.")
        torch.set_num_threads(1)
    name = properties(device).name or "unnamed"
    if device.type == "cpu" and backend in ("auto", "cpu"):
        name += f", target {current_target().name}"
    print(f"Backend {backend} on {device} ({name}), against the reference\n")
    print(_ROW.format("Operator", "Ran on", "Passed", "Error", "Allowed", "Speed", "").rstrip())
    failures, failed = [], 0
    for operator, its_cases in cases.items():
        found = _check(its_cases, backend, device)
        print(_row(operator, len(its_cases), found), flush=True)
        failures += found.failures[:_FAILURES_SHOWN]
        failed += len(found.failures)
    total = sum(map(len, cases.values()))
    print(f"\n{total - failed} of {total} cases passed.")
    for failure in failures:
        print(failure, file=sys.stderr)
    return not failed


def blas_faults_on_threads() -> bool:
    """NVPL, the BLAS in PyPI's PyTorch for Arm, has atomic instructions that Armv8.0 lacks."""
    host = processor()
    lacks_atomics = host.architecture == "aarch64" and "lse" not in host.features
    return lacks_atomics and "BLAS_INFO=nvpl" in torch.__config__.show()


def _has_only_triton(device: torch.device) -> bool:
    if device.type == "cpu" or plugin_for(device) is not None:
        return False
    try:
        choose("triton", device)
    except DeviceError:
        return False
    return True


def _by_operator(wanted: Sequence[str], device: torch.device) -> dict[str, list[Case]]:
    cases = defaultdict(list)
    for case in CASES:
        if device.type == "cpu" or case not in CPU_CASES:
            cases[case.operator].append(case)
    for name in set(wanted) - cases.keys():
        raise ArgumentError(
            f"there is no operator {name!r} on {device.type}; there are {', '.join(cases)}"
        )
    return {name: cases[name] for name in wanted or cases}


def _check(cases: Sequence[Case], backend: str, device: torch.device) -> _Findings:
    found = _Findings()
    for case in cases:
        try:
            outcome = run_case(case, backend, device)
            ours, reference = time_case(case, backend, device)
        except Exception as error:  # A kernel under test may raise anything.
            found.failures.append(f"{case}: {type(error).__name__}: {error}")
            continue
        found.outcomes.append(outcome)
        found.speeds.append(reference / ours)
        if not outcome.passed:
            found.failures.append(f"{case}: error {outcome.error:.1e}, over {outcome.allowed:.1e}")
    return found


def _row(operator: str, count: int, found: _Findings) -> str:
    passed, verdict = f"{count - len(found.failures)}/{count}", "FAILED" if found.failures else "ok"
    if not found.outcomes:
        return _ROW.format(operator, "-", passed, "-", "-", "-", verdict)
    worst = max(found.outcomes, key=_share_of_allowance)
    backends = ", ".join(sorted({name for each in found.outcomes for name in each.backends}))
    errors = f"{worst.error:.1e}", f"{worst.allowed:.1e}"
    speed = f"{statistics.geometric_mean(found.speeds):.2f}x"
    return _ROW.format(operator, backends, passed, *errors, speed, verdict)


def _share_of_allowance(outcome: Outcome) -> float:
    if outcome.allowed:
        return outcome.error / outcome.allowed
    return math.inf if outcome.error else 0
