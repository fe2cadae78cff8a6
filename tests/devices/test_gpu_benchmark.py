"""The GPU benchmark's workloads, run tiny on the CPU, since a GPU is seldom at hand."""

import re
import sys

import pytest

from benchmarks import gpu
from braze import settings
from tests.llm.checkpoints import write_checkpoint


def test_every_workload_runs_and_gets_a_row(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")  # The heading names its version.
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    options = ["--device", "cpu", "--model", str(folder), "--size", "64", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["gpu", *options])
    monkeypatch.setattr(gpu, "SAMPLE_SECONDS", 1e-9)
    with settings.override(backend="reference"):  # It has nothing to compile.
        gpu.main()
    rows = re.findall(r"^\| ([^|]+?) +\|.* \d+\.\d\d +\|$", capsys.readouterr().out, re.MULTILINE)
    kinds = {row.split()[0].rstrip(",") for row in rows}
    assert kinds == {"linear", "RMSNorm", "fused", "causal", "paged", "Prefill", "Decode"}
