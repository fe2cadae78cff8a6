import gc
import io
import sys
import warnings

import pytest

from braze.cli import main
from tests.server.scripted import Script, write_agent_checkpoint
from tests.server.serving import serving


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command in this process. Returns its exit value, stdout and stderr."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["braze", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    yield run
    gc.unfreeze()


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A server with the key "sesame". Its model's template has reasoning, and a token is a byte."""
    with serving(
        write_agent_checkpoint(tmp_path_factory.mktemp("agent")), keys=["sesame"]
    ) as server:
        yield server


@pytest.fixture
def script(agent, monkeypatch):
    return Script(agent.llm, monkeypatch)
