"""`--device` reaches the model in each command that loads one."""

import gc
import io
import sys
import warnings

import pytest

from braze.cli import main
from tests.llm.checkpoints import write_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=96))


@pytest.fixture
def run(monkeypatch):
    """Run a command in this process, where the device setting names one that is absent."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["braze", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code

    monkeypatch.setenv("BRAZE_DEVICE", "absent:0")
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    yield run
    gc.unfreeze()


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "bench", "check"])
def test_the_option_beats_the_setting(run, folder, command):
    arguments = {"generate": [folder, "hi"], "serve": [folder, "--port", "0"], "check": []}
    message = run(command, *arguments.get(command, [folder]), "--device", "absent:7")
    assert "There is no device 'absent:7'. Present: cpu" in message


def test_a_model_runs_on_the_device_given(run, folder, capsys):
    options = "--max-tokens", "2", "--quantization", "none"
    assert "absent:0" in run("generate", folder, "hi", *options)
    assert not run("generate", folder, "hi", *options, "--device", "cpu")
    assert "answer: 2 tokens" in capsys.readouterr().err
