"""Run the tests and the benchmark on a GPU, and write a report to paste into an issue.

Other options go to `python -m benchmarks.gpu`. Each part has a process of its own, since a bad
kernel can leave a device unusable, and the report is saved after each.
"""

import argparse
import getpass
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import describe_machine, positive, progress

ROOT = Path(__file__).resolve().parents[1]
MOST_CHARACTERS = 11_000  # of a part. An issue on GitHub takes 65,536.
DESCRIBE_DEVICE = """
import sys, torch
from braze import runtime
from braze.runtime.probe import driver_version
device = runtime.resolve_device(*sys.argv[1:])
if device.type == "cpu" and not sys.argv[1:]:
    sys.exit(f"PyTorch {torch.__version__} finds no GPU.")
print(device, runtime.properties(device), runtime.memory_usage(device), sep="\\n")
if device.type != "cpu":
    print("Driver and system:", *driver_version(device).split())
print("PyTorch", torch.__version__, "for CUDA", torch.version.cuda, "and HIP", torch.version.hip)
"""
SECRET_NAMES = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|(^|_)KEY", re.IGNORECASE)
SECRET_FORMS = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|sk-)[\w-]{16,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)"
)


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    output: str


def commands(device: str | None, benchmark_options: Sequence[str]) -> dict[str, list[str]]:
    """Python's arguments for each part."""
    on_device = ["--device", device] if device else []
    return {
        "device": ["-c", DESCRIBE_DEVICE, *on_device[1:]],
        "info": ["-m", "braze", "info"],
        "check": ["-m", "braze", "check", *on_device],
        "tests": ["-m", "pytest", "-m", "gpu", "-q", "--tb=line", "--color=no", "tests/triton"],
        "benchmark": ["-m", "benchmarks.gpu", *on_device, *benchmark_options],
    }


def run(arguments: Sequence[str], timeout: float) -> Outcome:
    """What a part printed is kept even if it crashes or hangs."""
    quiet = {"NO_COLOR": "1", "COLUMNS": "160", "TQDM_DISABLE": "1", "PYTHONIOENCODING": "utf-8"}
    began = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=os.environ | quiet,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            status = int(process.wait(timeout))
            verdict = f"failed with status {status}" if status else "passed"
        except psutil.TimeoutExpired:
            verdict = "timed out"
            for each in (*process.children(recursive=True), process):  # They hold the GPU.
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        return Outcome(verdict, time.perf_counter() - began, log.read().decode(errors="replace"))


def redacted(text: str) -> str:
    """Without tokens, the user's folders, or the names of the user and the host."""
    for name, value in os.environ.items():
        if SECRET_NAMES.search(name) and len(value) >= 8:
            text = text.replace(value, "<secret>")
    text = SECRET_FORMS.sub("<secret>", text)
    folders = {str(Path.home()): "~", sys.prefix: "<python>", str(ROOT): "<braze>"}
    for folder in sorted(folders, key=len, reverse=True):
        if len(folder) > 1:
            text = re.sub(rf"{re.escape(folder)}(?![\w.-])", folders[folder], text)
    text = re.sub(r"(/home/|/Users/|\\Users\\+)[^/\\\s]+", r"\1<user>", text)
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_])(?<!<){re.escape(name)}(?![^\W_])", names[name], text)
    return text


def render(outcomes: dict[str, Outcome]) -> str:
    machine = describe_machine(["braze", "torch", "triton", "transformers"])
    lines = ["## Braze on a GPU", "", redacted(machine), ""]
    lines += [f"- {name}: {x.verdict} ({x.seconds:.0f} s)" for name, x in outcomes.items()]
    for name, outcome in outcomes.items():
        text = redacted(outcome.output).strip()  # Before the cut, which could halve a secret.
        if (excess := len(text) - MOST_CHARACTERS) > 0:
            half = MOST_CHARACTERS // 2
            text = f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}"
        fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
        lines += ["", f"### {name}", "", f"{fence}text", text, fence]
    return "\n".join([*lines, ""])


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_report", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", help="for the check and the benchmark; default: the freest GPU")
    parser.add_argument("--skip", nargs="+", default=[], choices=list(commands(None, []))[1:])
    parser.add_argument("--minutes", type=positive, default=60, help="for each part; default: 60")
    options, others = parser.parse_known_args()
    outcomes: dict[str, Outcome] = {}

    def save() -> None:
        try:
            options.output.write_text(render(outcomes), encoding="utf-8")
        except OSError as error:
            parser.error(f"cannot write the report: {error}")

    save()
    for name, arguments in commands(options.device, others).items():
        if name not in options.skip:
            progress(f"{name} ...")
            outcomes[name] = run(arguments, 60 * options.minutes)
            progress(f"{name}: {outcomes[name].verdict}")
            save()
        if name == "info" and outcomes["device"].verdict != "passed":
            progress(outcomes["device"].output.strip())
            break  # The rest would run on the CPU, and look like a GPU's results.
    progress(f"The report is in {options.output}.")
    return int(any(each.verdict != "passed" for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
