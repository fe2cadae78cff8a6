"""The README's agent finishes its task."""

import pytest

from tests.llm.readme import example


@pytest.mark.model
def test_the_agent_makes_two_calls_and_answers_from_their_results(capsys):
    names = {}
    exec(example("tool_calls"), names)
    names["llm"].close()
    results = [each["content"] for each in names["messages"] if each["role"] == "tool"]
    assert sorted(results) == ["23 °C", "7 °C"]
    answer = capsys.readouterr().out
    assert all(word in answer for word in ("Oslo", "7", "Rome", "23")), answer
