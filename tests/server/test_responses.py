"""/v1/responses through the `openai` client, which holds every object to its declared type."""

import json
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest

from tests.server.scripted import (
    CALLING,
    CITIES,
    FIRST_PROMPT,
    FUNCTION,
    NO_THINKING,
    SECOND_PROMPT,
    UNENFORCEABLE,
)
from tests.server.serving import NAME

TOOLS = [{"type": "function", **FUNCTION}]


def ask(server, stream, **fields):
    if not stream:
        return server.client.responses.create(model=NAME, **fields)
    with server.client.responses.stream(model=NAME, **fields) as events:
        return list(events)[-1].response


@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_and_their_results(agent, script, stream):
    script.say(CALLING, "Cold.")
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    fields = {"instructions": "Be brief", "tools": TOOLS}
    first = ask(agent, stream, input=question, **fields)
    reasoning, message, *calls = first.output
    assert (reasoning.content[0].text.strip(), message.role) == ("Two cities.", "assistant")
    assert (first.output_text, first.status) == ("I will look.", "completed")
    assert [json.loads(each.arguments) for each in calls] == CITIES
    assert len({each.id for each in first.output}) == 4
    assert first.usage.output_tokens_details.reasoning_tokens > 0
    assert first.usage.total_tokens == first.usage.input_tokens + first.usage.output_tokens

    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": output}
        for each, output in zip(calls, ("3", [{"type": "input_text", "text": "5"}]), strict=True)
    ]
    last = ask(agent, stream, input=[*question, *first.output, *results], **fields)
    assert (last.output_text, len(last.output)) == ("Cold.", 1)
    assert last.usage.input_tokens_details.cached_tokens > 0
    assert script.prompts == [FIRST_PROMPT, SECOND_PROMPT]


def test_the_events_of_a_stream_build_its_response(agent, script):
    script.say(CALLING)
    events = list(agent.client.responses.create(model=NAME, input="Hi", tools=TOOLS, stream=True))
    assert [each.sequence_number for each in events] == list(range(len(events)))

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    items = text("reasoning_text") + text("output_text") + call + call
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(each.type for each in events)]
    assert kinds == ["created", "in_progress", *items, "completed"]
    output = events[-1].response.output
    assert [each.item for each in events if each.type == "response.output_item.done"] == output
    for index, done in enumerate(output):
        deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == index]
        whole = done.arguments if done.type == "function_call" else done.content[0].text
        assert "".join(each.delta for each in deltas) == whole
        assert {each.item_id for each in deltas} == {done.id}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_off_is_incomplete(agent, script, stream):
    script.say("Cold and wet.")
    reply = ask(agent, stream, input="Hi", max_output_tokens=4)
    assert (reply.output_text, reply.incomplete_details.reason) == ("Cold", "max_output_tokens")
    assert reply.status == reply.output[0].status == "incomplete"


def test_a_format_and_a_required_call(agent):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Århus"]

    fields = {"model": NAME, "input": "Hi", "reasoning": {"effort": "none"}}
    fields |= {"max_output_tokens": 400, "extra_body": {"seed": 0}}
    assert isinstance(
        agent.client.responses.parse(text_format=Place, **fields).output_parsed, Place
    )
    named = {"tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False}
    [made] = agent.client.responses.create(tools=TOOLS, **named, **fields).output
    assert json.loads(made.arguments) in CITIES


def test_instructions_make_one_system_turn_and_later_ones_keep_their_place(agent, script):
    roles = "developer", "user", "assistant", "developer", "user"
    reply = agent.client.responses.create(
        model=NAME,
        instructions="0",
        input=[{"role": role, "content": str(place)} for place, role in enumerate(roles, 1)],
        max_output_tokens=1,
        reasoning={"effort": "none", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        store=True,
    )
    turns = "[system]0\n1</s>[user]2</s>[assistant]3</s>[system]4</s>[user]5</s>"
    assert script.prompts == [f"{turns}[assistant]{NO_THINKING}"]
    assert reply.store is False


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"conversation": "conv_1"}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "empty"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"text": {"format": {"type": "json_schema", "schema": UNENFORCEABLE}}}, "uniqueItems"),
    ],
)
def test_what_would_change_the_answer_is_refused(agent, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        agent.client.responses.create(**{"model": NAME, "input": "Hi"} | fields)
