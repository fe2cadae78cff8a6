"""Tools, reasoning and structured output in chat completions, through the `openai` client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from braze import SamplingParams
from tests.server.scripted import (
    CALLING,
    CITIES,
    FIRST_PROMPT,
    FUNCTION,
    NO_THINKING,
    SCHEMA,
    SECOND_PROMPT,
    THOUGHT,
    TOOL,
    UNENFORCEABLE,
    call,
)
from tests.server.serving import HELLO, NAME

QUESTION = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Weather?"}]


def ask(server, messages, stream, **fields):
    """A stream is joined by the client's own code."""
    if not stream:
        return server.chat(messages, **fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(
        messages, stream=True, stream_options={"include_usage": True}, **fields
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_parallel_calls_and_their_results(agent, script, stream):
    script.say(CALLING, "Cold.")
    reply = ask(agent, QUESTION, stream, tools=[TOOL], n=2)
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning.strip(), message.content) == ("Two cities.", "I will look.")
        assert [json.loads(each.function.arguments) for each in message.tool_calls] == CITIES
        assert {each.function.name for each in message.tool_calls} == {"weather"}
        assert len({each.id for each in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
    thinking = reply.usage.completion_tokens_details.reasoning_tokens
    assert 2 * len("Two cities.") <= thinking <= 2 * len(THOUGHT)

    results = [
        {"role": "tool", "tool_call_id": each.id, "content": content}
        for each, content in zip(message.tool_calls, "35", strict=True)
    ]
    [last] = ask(agent, [*QUESTION, message, *results], stream, tools=[TOOL]).choices
    assert (last.message.content, last.finish_reason) == ("Cold.", "stop")
    assert not last.message.tool_calls
    assert script.prompts == [FIRST_PROMPT, SECOND_PROMPT]


def test_a_reply_of_calls_alone_has_no_content_and_can_be_sent_back(agent, script):
    script.say(call(CITIES[0]), "Cold.")
    message = agent.chat(tools=[TOOL]).choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
    agent.chat([*HELLO, message.model_dump(), result], tools=[TOOL])
    assert f"[assistant]{call(CITIES[0])}</s>[tool]3</s>" in script.prompts[1]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_even_random_weights_make_the_call_that_is_required(agent, choice):
    options = {"parallel_tool_calls": False, "reasoning_effort": "none", "max_tokens": 400}
    reply = agent.chat(tools=[TOOL], tool_choice=choice, seed=0, **options)
    [made] = reply.choices[0].message.tool_calls
    assert json.loads(made.function.arguments) in CITIES


def test_options_reach_the_template(agent, script):
    agent.chat(max_tokens=1, reasoning_effort="none")
    agent.chat(max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    agent.chat(begun, max_tokens=1, extra_body={"continue_final_message": True})
    agent.chat(max_tokens=1, extra_body={"add_generation_prompt": False})
    endings = [f"[assistant]{NO_THINKING}"] * 2 + ["[assistant]Well,", ""]
    assert script.prompts == [f"[user]Héllo</s>{ending}" for ending in endings]


def test_an_answer_is_parsed_into_the_clients_type(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Århus"]
        is_cold: bool

    reply = server.client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Place, n=3, seed=0, max_tokens=400
    )
    assert all(isinstance(choice.message.parsed, Place) for choice in reply.choices)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[a-c]{3}\d"}}, r"[a-c]{3}\d"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "bc"'}}, "a|bc"),
        ({"structured_outputs": {"json": SCHEMA}}, r'{\s*"city"\s*:\s*"(Oslo|Århus)"\s*}'),
        ({"response_format": {"type": "json_object"}}, r"(?s){.*"),
    ],
)
def test_each_kind_of_structure_on_both_routes(server, form, pattern):
    fields = {"model": NAME, "max_tokens": 200, "seed": 0, "extra_body": form}
    chat = server.client.chat.completions.create(messages=HELLO, **fields)
    assert re.fullmatch(pattern, chat.choices[0].message.content)
    assert re.fullmatch(
        pattern, server.client.completions.create(prompt="a", **fields).choices[0].text
    )


def test_what_cannot_be_enforced_is_refused_by_its_keyword(agent):
    strict = {
        "type": "function",
        "function": FUNCTION | {"parameters": UNENFORCEABLE, "strict": True},
    }
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": UNENFORCEABLE}}
    for fields in ({"tools": [strict]}, {"response_format": answer}):
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            agent.chat(max_tokens=1, **fields)


def test_fields_that_change_no_answer_are_accepted(server):
    always_sent = {
        "store": True,
        "metadata": {"run": "1"},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "parallel_tool_calls": True,
        "tool_choice": "auto",
    }
    marked = [{"role": "user", "content": "Héllo", "cache_control": {"type": "ephemeral"}}]
    options = {"max_tokens": 5, "seed": 0}
    assert server.chat(marked, **always_sent, **options).choices == server.chat(**options).choices


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"70": 100}},
        {"logit_bias": {"257": 100}, "min_tokens": 4},
        {"logit_bias": {"64": 100}, "bad_words": ["aa"]},
        {"allowed_token_ids": [64, 65]},
        {"truncate_prompt_tokens": 3},
    ],
)
def test_sampling_fields_reach_the_engine(server, offline, fields):
    options = {"max_tokens": 8, "seed": 0}
    expected, plain = offline.chat(
        [HELLO] * 2, [SamplingParams(**options, **each) for each in (fields, {})]
    )
    content = server.chat(**options, extra_body=fields).choices[0].message.content
    assert content == expected.outputs[0].text != plain.outputs[0].text
