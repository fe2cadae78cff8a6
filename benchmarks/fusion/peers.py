"""Braze beside `torch.compile`, ONNX Runtime and OpenVINO: speed, and time to the first answer."""

import contextlib
import functools
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.fusion import measure
from benchmarks.fusion.cases import Case, load
from benchmarks.fusion.contenders import ENVIRONMENTS, Contender
from benchmarks.harness import progress
from benchmarks.llm.models import CACHE
from benchmarks.llm.worker import Worker, wait_until_idle

# Braze's own always start on empty caches. The others' work is kept, with the time that it took.
OURS = ("fuse", "braze-backend")


def python_of(name: str) -> Path:
    if name not in ENVIRONMENTS:
        return Path(sys.executable)
    python = Path(os.environ.get(ENVIRONMENTS[name], "")) / "bin" / "python"
    if ENVIRONMENTS[name] not in os.environ or not python.exists():
        sys.exit(f"Set {ENVIRONMENTS[name]} to {name}'s environment (see docs/fusion.md).")
    return python.absolute()


def record_of(name: str, model: str) -> Path:
    return CACHE / "fusion" / model / name / "seconds.json"


def start(name: str, model: str, is_cold: bool) -> Worker:
    record = record_of(name, model)
    if is_cold or name in OURS or not record.exists():
        shutil.rmtree(record.parent, ignore_errors=True)
    record.parent.mkdir(parents=True, exist_ok=True)
    target = f"{Contender.__module__}:{Contender.__name__}"
    return Worker(target, name, model, record.parent, python=python_of(name))


def prepare(worker: Worker, record: Path, on_onednn: bool) -> str:
    """Warm it up, and give the seconds to its first answer and its last compile, when cold."""
    seconds = [worker.call("first_answer", on_onednn), worker.call("warm_up")]
    if not record.exists():
        record.write_text(json.dumps(seconds))
    first, more = json.loads(record.read_text())
    return f"{first:.1f} s" + (f", then {more:.1f} s" if more else "")


def run_here(case: Case, turns: range) -> tuple[float, np.ndarray]:
    result = measure.run(case, case.model, turns)
    wait_until_idle()
    return result


def compare(model: str, names: list[str], rounds: int, is_cold: bool) -> set[str]:
    """Print a model's row, and give the versions of the peers that have their own environments."""
    case, on_onednn = load(model), measure.onednn_is_faster_in_fp32()
    runs, waits = {"eager": functools.partial(run_here, case)}, {}
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:  # Loading is not timed, so it may overlap.
            started = pool.map(lambda x: stack.enter_context(start(x, model, is_cold)), names)
            workers = dict(zip(names, started, strict=True))
        versions = {workers[name].call("version") for name in names if name in ENVIRONMENTS}
        for name, worker in workers.items():
            try:
                waits[name] = prepare(worker, record_of(name, model), on_onednn)
            except RuntimeError as error:
                progress(f"{name} cannot run {model}: {error}")
            else:
                runs[name] = functools.partial(worker.call, "run")
        samples = measure.race(case, runs, rounds)
    eager, cells = samples["eager"], dict.fromkeys(names, "failed")
    for name, wait in waits.items():
        verdict = "" if measure.agrees(case, samples[name], eager) else ", WRONG"
        cells[name] = f"{samples[name].speed_over(eager)} ({wait}){verdict}"
    measure.print_row(model, eager.milliseconds, *cells.values())
    return versions


def report(models: list[str], names: list[str], rounds: int, is_cold: bool) -> None:
    for name in names:
        python_of(name)
    title = "Speed over eager in fp32 (time to the first answer, then to the last compile)"
    measure.print_header(title, ["Model", "Eager, ms", *names])
    versions = set().union(*(compare(model, names, rounds, is_cold) for model in models))
    print("\n" + "; ".join(sorted(versions)), flush=True)
