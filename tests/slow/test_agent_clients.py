"""Real clients and agent frameworks each finish a task with two tool calls on SmolLM3-3B."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from braze import LLM
from tests.server.serving import NAME, serving_model

pytestmark = [pytest.mark.model, pytest.mark.parametrize("stream", [False, True])]

TASK = "Look up the stock of apples and the stock of pears. Then tell me both numbers."
STOCK = {"apples": "417", "pears": "862"}
DESCRIPTION = "Look up the stock of one fruit."
SCHEMA = {"type": "object", "properties": {"fruit": {"type": "string"}}, "required": ["fruit"]}
# pydantic-ai sends Anthropic no temperature, and a min_p of 1 is as greedy.
GREEDY = {"min_p": 1, "chat_template_kwargs": {"enable_thinking": False}}
MAX_TOKENS, MAX_TURNS, SECONDS = 200, 4, 600


@pytest.fixture(scope="module")
def server():
    with LLM("HuggingFaceTB/SmolLM3-3B", max_model_len=2048, kv_cache_tokens=4096) as llm:
        with serving_model(llm, keys=["key"]) as server:
            yield server


class Shop:
    def __init__(self):
        self.asked = []

    def stock(self, fruit: str) -> str:
        """Look up the stock of one fruit."""
        self.asked.append(fruit)
        return STOCK[fruit]

    def check(self, answer):
        assert sorted(self.asked) == sorted(STOCK)
        assert all(count in answer for count in STOCK.values()), answer


@pytest.fixture
def shop():
    return Shop()


def async_openai(server):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", http_client=http)


def test_openai_chat(server, shop, stream):
    function = {"name": "stock", "description": DESCRIPTION, "parameters": SCHEMA}
    messages = [{"role": "user", "content": TASK}]
    fields = {"model": NAME, "messages": messages, "max_tokens": MAX_TOKENS, "extra_body": GREEDY}
    fields |= {"tools": [{"type": "function", "function": function}], "timeout": SECONDS}
    for _ in range(MAX_TURNS):
        if stream:
            with server.client.chat.completions.stream(**fields) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = server.client.chat.completions.create(**fields).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = shop.stock(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    shop.check(message.content)


def test_openai_responses(server, shop, stream):
    tool = {"type": "function", "name": "stock", "description": DESCRIPTION, "parameters": SCHEMA}
    items = [{"role": "user", "content": TASK}]
    fields = {"model": NAME, "input": items, "tools": [tool], "max_output_tokens": MAX_TOKENS}
    fields |= {"temperature": 0, "reasoning": {"effort": "none"}, "timeout": SECONDS}
    for _ in range(MAX_TURNS):
        if stream:
            with server.client.responses.stream(**fields) as events:
                response = events.get_final_response()
        else:
            response = server.client.responses.create(**fields)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            break
        items += response.output
        for call in calls:
            result = shop.stock(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    shop.check(response.output_text)


def test_anthropic(server, shop, stream):
    messages = [{"role": "user", "content": TASK}]
    fields = {"model": NAME, "messages": messages, "max_tokens": MAX_TOKENS, "timeout": SECONDS}
    fields["tools"] = [{"name": "stock", "description": DESCRIPTION, "input_schema": SCHEMA}]
    fields["extra_body"] = {"temperature": 0}
    for _ in range(MAX_TURNS):
        if stream:
            with server.anthropic.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = server.anthropic.messages.create(**fields)
        if message.stop_reason != "tool_use":
            break
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": shop.stock(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})
    shop.check(message.content[0].text)


@pytest.mark.parametrize("route", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(server, shop, stream, route):
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])  # The default one would send traces to OpenAI.

    async def run():
        async with async_openai(server) as client:
            agent = agents.Agent(
                name="clerk",
                model=route(NAME, client),
                tools=[agents.function_tool(shop.stock)],
                model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS, extra_body=GREEDY),
            )
            if not stream:
                return await agents.Runner.run(agent, TASK, max_turns=MAX_TURNS)
            result = agents.Runner.run_streamed(agent, TASK, max_turns=MAX_TURNS)
            async for _ in result.stream_events():
                pass
            return result

    shop.check(asyncio.run(run()).final_output)


@pytest.mark.parametrize("route", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(server, shop, stream, route):
    if route is AnthropicModel:
        http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        client = anthropic.AsyncAnthropic(base_url=server.url, api_key="key", http_client=http)
        provider = AnthropicProvider(anthropic_client=client)
    else:
        client = async_openai(server)
        provider = OpenAIProvider(openai_client=client)
    settings = {"max_tokens": MAX_TOKENS, "extra_body": GREEDY}
    agent = pydantic_ai.Agent(
        route(NAME, provider=provider), tools=[shop.stock], model_settings=settings
    )

    async def read(_, events):
        async for _ in events:
            pass

    async def run():
        async with client:
            return await agent.run(TASK, event_stream_handler=read if stream else None)

    shop.check(asyncio.run(run()).output)
