"""The README's lines run. tests/slow runs its agent on the model that it names."""

import json

import pytest

import braze
from tests.llm.checkpoints import REAL_MODEL
from tests.llm.readme import example


@pytest.mark.model
@pytest.mark.filterwarnings("ignore:the chat template of .* has no tools")
def test_a_chat_a_json_answer_and_the_agent_on_a_small_model(capsys, monkeypatch):
    names = {}
    exec(example(f'braze.LLM("{REAL_MODEL}")'), names)
    with names["llm"] as llm:
        assert capsys.readouterr().out.strip()
        exec(example("StructuredOutputsParams"), names)
        assert json.loads(capsys.readouterr().out)["capital"] == "Paris"

        # This model never chooses to call a tool, so it is made to, twice.
        choices, chat = ["required", "required", "none"], llm.chat

        def steered(messages, params, **options):
            params.max_tokens = 60 if choices[1:] else 8
            return chat(
                messages, params, tool_choice=choices.pop(0), parallel_tool_calls=False, **options
            )

        monkeypatch.setattr(llm, "chat", steered)
        monkeypatch.setattr(braze, "LLM", lambda _: llm)
        exec(example("tool_calls"), names)
    assert [each["role"] for each in names["messages"]] == ["user", *["assistant", "tool"] * 2]
    assert capsys.readouterr().out.strip()
