"""Tools whose schemas would take the whole process, or the engine, with them."""

import json
import subprocess

import pytest

from braze import SamplingParams
from braze.errors import ArgumentError, GrammarError
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.sampling import trial
from braze.llm.text.replies import tool_schema
from tests.llm.reply_formats import family, tool

ASK = [{"role": "user", "content": "Go"}]
HERMES = "{# <tool_call> arguments #}{{ tools[0].function.name }}{{ messages[0].content }}"


def chained(links, levels):
    definitions = {f"d{links}": {"type": "integer"}}
    for index in range(links):
        node = {"$ref": f"#/$defs/d{index + 1}"}
        for _ in range(levels):
            node = {"items": node}
        definitions[f"d{index}"] = node
    made = tool("go", {"to": {"$ref": "#/$defs/d0"}})
    made["function"]["parameters"]["$defs"] = definitions
    return made


def test_a_long_chain_of_references_is_refused():
    with pytest.raises(ArgumentError, match=r"'go'.*'\$ref's could nest"):
        family("qwen3").chat(ASK, tools=[chained(20, 90)])


def test_a_schema_that_fails_its_trial_is_not_compiled_here(monkeypatch):
    killed = subprocess.CompletedProcess((), -11)
    monkeypatch.setattr(trial.subprocess, "run", lambda *_, **__: killed)
    monkeypatch.delattr(tool_schema, "_fault")
    with pytest.raises(ArgumentError, match="too large"):
        family("qwen3").chat(ASK, tools=[chained(20, 1)])


def test_a_batch_tries_its_tools_once(llm, monkeypatch):
    run, runs = subprocess.run, []
    monkeypatch.setattr(trial.subprocess, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    llm.chat([ASK] * 5, SamplingParams(max_tokens=1), tools=[chained(20, 1)], chat_template=HERMES)
    assert len(runs) == 2  # the schemas, and then the reply's grammar


def test_small_schemas_share_one_limit_on_time(monkeypatch):
    monkeypatch.setattr(trial, "CPU_SECONDS", -1)
    with pytest.raises(ArgumentError, match="takes over"):
        family("qwen3").chat(ASK, tools=[tool("go")])


def test_a_fault_that_shows_only_in_the_reply_ends_that_completion_alone():
    twice = {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}
    impossible = {"properties": {"a": False}, "required": ["a"], "additionalProperties": twice}
    parameters = {"type": "object", "anyOf": [impossible, {}]}
    model = family("qwen3.5")
    prompt, prompt_ids, reply = model.chat(
        ASK, tools=[tool("go", parameters=parameters)], reasoning_effort="none"
    )
    written = model.ids("<tool_call>\n<function=go>\n<parameter=b>\n1\n</parameter>\n")
    assert model.grammars.compile(reply.grammar(None)).matcher().consume_tokens(written)
    params = SamplingParams(max_tokens=100)
    sequence = Sequence(Prompt(prompt, prompt_ids, reply=reply), params, model.tokenizer, 10_000)
    for token in written:
        sequence.token_ids.append(token)
        sequence.settle()
    assert sequence.finish_reason == "error"
    assert isinstance(sequence.error, GrammarError)


def test_a_call_in_json_may_need_any_number_of_arguments():
    model, names = family("qwen2.5"), [f"a{each}" for each in range(70)]
    tools = [tool("go", dict.fromkeys(names, {"type": "integer"}), names)]  # noqa: RUF024
    reply = model.chat(ASK, tools=tools)[2]
    for given in (names, names[:-1]):
        text = json.dumps({"name": "go", "arguments": dict.fromkeys(given, 1)})
        is_accepted = model.accepts(reply, model.ids(f"<tool_call>\n{text}\n</tool_call>"))
        assert is_accepted == (given == names)
