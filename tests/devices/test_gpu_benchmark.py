"""The GPU benchmark and its report, run tiny on the CPU, since a GPU is seldom at hand."""

import math
import re
import sys

import pytest
import torch

from benchmarks import gpu, gpu_report
from braze import settings
from tests.llm.checkpoints import write_checkpoint


def test_every_workload_runs_and_gets_a_row(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")  # The heading names its version.
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    options = ["--device", "cpu", "--model", str(folder), "--size", "64", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["gpu", *options])
    monkeypatch.setattr(gpu, "SAMPLE_SECONDS", 1e-9)
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda step, **how: compiled.append(how) or step)
    with settings.override(backend="reference"):  # It has nothing to compile.
        assert gpu.main() == 0
    assert [(how["backend"], how["mode"]) for how in compiled] == [("inductor", "reduce-overhead")]
    rows = re.findall(r"^\| ([^|]+?) +\|.* \d+\.\d\d +\|$", capsys.readouterr().out, re.MULTILINE)
    kinds = {row.split()[0].rstrip(",") for row in rows}
    assert kinds == {"linear", "RMSNorm", "fused", "causal", "paged", "Prefill", "Decode"}


def test_a_wrong_result_gets_no_time_and_stops_no_other(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "SAMPLE_SECONDS", 1e-9)
    ones = torch.ones(3).clone
    calls = {"wrong": gpu.checked("norm", lambda: ones() * 2, ones), "right": ones}
    wrong, right = gpu.race(calls, torch.device("cpu"), 1).values()
    assert math.isnan(wrong)
    assert right > 0
    assert "differs from PyTorch's result" in capsys.readouterr().err


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Run the command with a line of Python for each part. Gives its status and its report."""

    def run(**programs):
        parts = {name: ["-S", "-c", code] for name, code in programs.items()}
        monkeypatch.setattr(gpu_report, "commands", lambda *_: parts)
        monkeypatch.setattr(sys, "argv", ["report", "--output", str(tmp_path / "report.md")])
        return gpu_report.main(), (tmp_path / "report.md").read_text()

    return run


def test_the_report_goes_on_after_a_failure_and_fits_an_issue(report):
    status, text = report(
        device="print('A card')",
        check="print('first ``` words', 'x' * 99_999, 'last words'); raise SystemExit(3)",
        benchmark="print('| 1.25 |')",
    )
    assert status == 1
    assert re.findall(r"- (\w+): (\w+)", text) == [
        ("device", "passed"),
        ("check", "failed"),
        ("benchmark", "passed"),
    ]
    assert re.search(r"(?s)````text\nfirst ``` words.*last words\n````\n.*\| 1\.25 \|", text)
    assert len(text) * 5 < 65_536


def test_without_a_gpu_nothing_passes_for_a_gpus_result(report):
    status, text = report(device="raise SystemExit('no GPU')", info="pass", tests="pass")
    assert status == 1
    assert "no GPU" in text
    assert "tests" not in text


def test_a_part_that_hangs_is_ended():
    outcome = gpu_report.run(["-S", "-c", "import time; time.sleep(99)"], timeout=0.1)
    assert outcome.verdict == "timed out"


def test_the_report_names_nobody(report, monkeypatch):
    monkeypatch.setenv("HOME", "/data/people/a.lovelace")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("MY_API_KEY", "correct horse")
    monkeypatch.setattr(gpu_report.socket, "gethostname", lambda: "engine-7")
    lines = {
        "/data/people/a.lovelace/.cache/braze": "~/.cache/braze",
        f"{gpu_report.ROOT}/src/x.py:3": "<braze>/src/x.py:3",
        "pytest-of-ada torchinductor_ada": "pytest-of-<user> torchinductor_<user>",
        "ada@engine-7 has an adapter": "<user>@<host> has an adapter",
        "/home/grace/model": "/home/<user>/model",
        "key='correct horse'": "key='<secret>'",
        f"token hf_{'aB3' * 11} refused": "token <secret> refused",
        "https://me:pw@example.org/simple": "https://<secret>@example.org/simple",
    }
    status, text = report(device=f"print(*{list(lines)}, sep='\\n')")
    assert status == 0
    assert "\n".join(lines.values()) in text
