import warnings

import pytest

from tests.llm.checkpoints import write_checkpoint
from tests.server.scripted import Script, write_agent_checkpoint
from tests.server.serving import load, serving


@pytest.fixture(autouse=True)
def _allow_the_older_route():
    """The client marks /v1/completions as deprecated."""
    warnings.filterwarnings("ignore", category=DeprecationWarning, module="tests.server")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its context is long enough for a request that outlasts any test."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def offline(folder):
    with load(folder, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(folder):
    allowed = {
        "allowed_hosts": ["LLM.example.com"],
        "allowed_origins": ["https://App.example.com/"],
    }
    with serving(folder, keys=("first", "second"), **allowed) as server:
        yield server


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """Its template has tools and reasoning."""
    with serving(write_agent_checkpoint(tmp_path_factory.mktemp("agent"))) as server:
        server.client._strict_response_validation = True
        yield server


@pytest.fixture
def script(agent, monkeypatch):
    return Script(agent.llm, monkeypatch)
