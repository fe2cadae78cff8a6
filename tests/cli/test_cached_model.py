"""`braze generate` on a model that the hub's cache holds."""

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
