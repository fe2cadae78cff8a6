"""`braze generate` on a model from the hub."""

import re
import sys

import pytest
from typer.testing import CliRunner

from braze.cli.commands import app
from tests.llm.checkpoints import write_checkpoint
from tests.llm.test_hub import NAME, OPTIONAL, hub  # noqa: F401


def test_generate_asks_the_hub_nothing(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr("gc.freeze", lambda: None)
    for name in OPTIONAL:
        (hub.folder / name).unlink()
    write_checkpoint(hub.folder, shards=2)
    hub.commit()
    answers = []
    for asks in (True, False):
        hub.requests.clear()
        result = CliRunner().invoke(app, ["generate", NAME, "Hi", "--max-tokens", "4"], input="")
        assert (result.exit_code, bool(hub.requests)) == (0, asks), result.exception
        answers.append(result.stdout)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_download_bar_names_the_model(hub, run, monkeypatch, is_terminal):  # noqa: F811
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)  # For rich.
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    client = sys.modules["huggingface_hub.utils.tqdm"]  # Other tests turn its bars off.
    monkeypatch.setattr(client, "are_progress_bars_disabled", lambda _: False)
    for name in OPTIONAL:
        (hub.folder / name).unlink()
    write_checkpoint(hub.folder, shards=12)  # More than the client fetches at once.
    weights = sum(len(data) for name, data in hub.commit().items() if name.endswith("tensors"))
    code, _, err = run("generate", NAME, "Hi", "--max-tokens", 1, "--quantization", "none")
    frames = re.sub(r"\x1b\[[\d;?]*\w", "", err).splitlines()
    bars = [each for each in frames if each.strip() and not each.startswith(("Loading", "prompt"))]
    assert (code, bool(bars)) == (0, is_terminal)
    assert all(each.startswith(f"Downloading {NAME} ") for each in bars)
    totals = {re.search(r"/([\d.]+) ", each)[1] for each in bars}
    assert (f"{weights / 1000:.1f}" in totals) == is_terminal
    assert "\x1b[1A\x1b[2K\x1b[1A" not in err  # No frame had two lines to erase.
