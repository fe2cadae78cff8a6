import sys

import pytest

from braze import LLM
from tests.distributed.answers import EXACT, answers
from tests.distributed.crew import Crew
from tests.llm.checkpoints import write_checkpoint


def pytest_ignore_collect(collection_path):
    """All other files fork ranks, send them signals or read /proc."""
    return (sys.platform != "linux" and collection_path.name != "test_any_system.py") or None


@pytest.fixture(scope="session")
def _crews():
    crews = {}
    yield crews
    for crew in crews.values():
        crew.__exit__()


@pytest.fixture
def on_ranks(_crews):
    """`on_ranks(size, function, *arguments)` gives each rank's result. Tests share the ranks."""

    def run(size, function, *arguments):
        # A crew whose call failed may be out of step, so it is not put back.
        crew = _crews.pop(size, None) or Crew(size)
        try:
            results = crew.run(function, *arguments)
        except BaseException:
            crew.__exit__()
            raise
        _crews[size] = crew
        return results

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its biases must be added once, and neither its heads nor its widths divide by four."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="session")
def expected(model):
    with LLM(model, **EXACT) as llm:
        return answers(llm)
