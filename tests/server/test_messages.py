"""/v1/messages through the `anthropic` client, which holds every object to its declared type."""

import json
import threading
from contextlib import closing

import anthropic
import pytest

from braze.server import limits
from tests.server.scripted import (
    CALLING,
    CITIES,
    FIRST_PROMPT,
    NO_THINKING,
    SCHEMA,
    SECOND_PROMPT,
    THOUGHT,
    UNENFORCEABLE,
    call,
)
from tests.server.serving import HELLO, MESSAGES, NAME, serving

TOOLS = [{"name": "weather", "description": "Look it up", "input_schema": SCHEMA}]
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(server, stream=False, **fields):
    fields = {"model": NAME, "max_tokens": 400, "messages": HELLO} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@both_ways
def test_parallel_calls_and_their_results(agent, script, stream):
    script.say(CALLING, "Cold.")
    question = [{"role": "user", "content": "Weather?"}]
    fields = {"system": "Be brief", "tools": TOOLS, "thinking": {"type": "adaptive"}}
    first = ask(agent, stream, messages=question, **fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking.strip(), text.text) == ("Two cities.", "I will look.")
    assert [(each.name, each.input) for each in calls] == [("weather", city) for city in CITIES]
    assert first.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": each.id, "content": content}
        for each, content in zip(calls, ("3", [{"type": "text", "text": "5"}]), strict=True)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = ask(agent, stream, messages=question + turns, **fields)
    assert ([each.text for each in last.content], last.stop_reason) == (["Cold."], "end_turn")
    assert script.prompts == [FIRST_PROMPT, SECOND_PROMPT]

    usage = last.usage
    count = agent.anthropic.messages.count_tokens(model=NAME, messages=question + turns, **fields)
    expected = len(agent.llm.tokenizer.encode(SECOND_PROMPT, add_special_tokens=False))
    assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens == expected
    assert (usage.cache_read_input_tokens > 0, usage.output_tokens) == (True, len("Cold.") + 1)


@both_ways
def test_each_reason_to_stop(agent, script, stream):
    script.say("Cold and wet.", "Cold and wet.", call(CITIES[0]))
    stopped = ask(agent, stream, stop_sequences=["never", " and"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " and")
    spent = ask(agent, stream, max_tokens=4)
    assert (spent.stop_reason, spent.stop_sequence) == ("max_tokens", None)
    assert stopped.content[0].text == spent.content[0].text == "Cold"
    cut = ask(agent, stream, tools=TOOLS, max_tokens=call(CITIES[0]).index("slo"))
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_max_tokens_may_pass_the_context(folder):
    with serving(folder, max_model_len=64) as server:
        reply = ask(server, max_tokens=32_000, extra_body={"ignore_eos": True})
        assert reply.stop_reason == "model_context_window_exceeded"
        long = [{"role": "user", "content": "a" * 1000}]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            ask(server, messages=long)
        assert server.anthropic.messages.count_tokens(model=NAME, messages=long).input_tokens > 1000


def test_the_last_turn_of_the_assistant_is_continued(agent, script):
    script.say(" cold.", "Cold.")
    for begun, rest in (("It is", " cold."), ("", "Cold.")):
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        reply = ask(agent, messages=messages, extra_body={"chat_template_kwargs": {"unused": 1}})
        assert reply.content[0].text == rest
    assert script.prompts == [f"[user]Héllo</s>[assistant]{end}" for end in ("It is", NO_THINKING)]


@both_ways
def test_thinking_that_was_not_asked_for_is_not_shown(agent, script, stream):
    script.say(f"{THOUGHT}Cold.")
    reply = ask(agent, stream, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    assert [each.text for each in reply.content] == ["Cold."]


def test_a_model_that_cannot_think_still_answers(server):
    reply = ask(
        server, max_tokens=1, thinking={"type": "adaptive"}, output_config={"effort": "max"}
    )
    assert reply.usage.output_tokens == 1


def test_a_format_and_a_required_call(agent):
    seeded = {"extra_body": {"seed": 0}}
    formatted = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    assert json.loads(ask(agent, **formatted, **seeded).content[0].text) in CITIES
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        one = choice | {"disable_parallel_tool_use": True}
        [made] = ask(agent, tools=TOOLS, tool_choice=one, **seeded).content
        assert made.input in CITIES


def test_a_request_in_the_shape_of_claude_codes(agent, script):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": CITIES[0]}
    failure = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No", "is_error": True}
    schema = UNENFORCEABLE | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    script.say("Sorry.")
    with agent.anthropic.beta.messages.stream(
        model=NAME,
        max_tokens=128_000,
        system=[text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text("Be brief")],
        messages=[
            {"role": "user", "content": [text("Weather?")]},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [failure, text("Again")]},
            {"role": "system", "content": "A reminder"},
        ],
        tools=[*TOOLS, {"name": "Edit", "input_schema": schema, "eager_input_streaming": True}],
        metadata={"user_id": "u"},
        thinking={"type": "enabled", "budget_tokens": 31_999},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        betas=["context-management-2025-06-27"],
    ) as events:
        assert events.get_final_text() == "Sorry."
    assert script.prompts[0].endswith(
        f"[system]Be brief</s>[user]Weather?</s>[assistant]{call(CITIES[0])}</s>"
        "[tool]Error:\nNo</s>[user]Again</s>[system]A reminder</s>[assistant]"
    )


def blocks(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "claude"}, 404, "no model 'claude'"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"messages": []}, 400, "empty"),
        ({"container": "c"}, 400, "container"),
        ({"stop_sequences": ["a"] * 17}, 400, "stop_sequences"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "tools.0.type"),
        ({"tools": [TOOLS[0] | {"input_schema": UNENFORCEABLE, "strict": True}]}, 400, "uniqueI"),
        ({"extra_body": {"context_management": {"edits": [{"type": "x"}]}}}, 400, "context_man"),
        (blocks({"type": "document"}), 400, "document"),
        (blocks({"type": "image", "source": {"type": "file", "file_id": "f"}}), 400, "base64"),
    ],
)
def test_a_refusal_has_anthropics_shape(agent, fields, status, message):
    with pytest.raises(anthropic.APIStatusError, match=message) as refusal:
        ask(agent, **fields)
    assert refusal.value.status_code == status
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)


def test_a_silent_stream_is_pinged(server, monkeypatch):
    pinged, step = threading.Event(), server.llm.engine.step
    monkeypatch.setattr(limits, "PING_SECONDS", 0.001)
    monkeypatch.setattr(server.llm.engine, "step", lambda: (pinged.wait(30), step()))
    with closing(server.connect()) as connection:
        body = {"messages": HELLO, "max_tokens": 1, "stream": True}
        connection.request("POST", MESSAGES, json.dumps(body))
        response = connection.getresponse()
        assert b"event: ping\n" in iter(response.readline, b"")
        pinged.set()
        assert b"event: message_stop" in response.read()
