"""Tool calls and reasoning through `LLM`, and in the terminal."""

import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from braze import SamplingParams, StructuredOutputsParams
from braze.errors import ArgumentError, ArgumentTypeError, ContextLengthError
from braze.llm import CallArguments, CallStart, ChatOptions
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.sources.gguf.header import read_header
from braze.llm.text.gguf_vocabulary import tokenizer_files
from braze.llm.text.tokenizer import Tokenizer
from tests.llm.gguf_files import Gguf, tokenizer_keys
from tests.llm.reply_formats import family, tool

ASK = [{"role": "user", "content": "Go"}]
TOOLS = [tool("go", {"to": {"enum": ["up", "down"]}}, ["to"])]
HERMES = "{# <tool_call> arguments #}{{ tools[0].function.name }}{{ messages[0].content }}"
THINKING = "{{ messages[0].content }}<think>"


def test_a_random_model_makes_valid_calls(llm):
    params = SamplingParams(n=3, seed=0, temperature=1, max_tokens=200, logprobs=0)
    options = {"tools": TOOLS, "tool_choice": TOOLS[0], "chat_template": HERMES}
    outputs = llm.chat(ASK, params, **options)[0].outputs
    for each in outputs:
        assert (each.text, each.finish_reason) == ("", "tool_calls")
        assert json.loads(each.tool_calls[0].arguments) in ({"to": "up"}, {"to": "down"})
        assert len(each.logprobs) == len(each.token_ids)
    assert len({each.tool_calls[0].id for each in outputs}) == 3

    params.n = 1
    start, *pieces = llm.stream(ASK, params, **options).deltas()
    assert start == CallStart(0, start.id, "go")
    assert {type(each) for each in pieces} == {CallArguments}
    assert "".join(each.text for each in pieces) == outputs[0].tool_calls[0].arguments


def test_a_stream_of_text_leaves_out_the_reasoning(llm):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    stream = llm.stream(ASK, params, chat_template=THINKING)
    assert list(stream) == []
    [output] = stream.result().outputs
    assert (output.text, output.finish_reason) == ("", "length")
    assert output.reasoning == llm.tokenizer.decode(output.token_ids).strip(" \t\r\n")


def test_no_effort_and_a_choice(llm):
    answer = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(seed=0, max_tokens=60, structured_outputs=answer)
    [output] = llm.chat(ASK, params, chat_template=THINKING, reasoning_effort="none")[0].outputs
    assert (output.text, output.reasoning) in (("yes", None), ("no", None))


@pytest.mark.parametrize(
    ("name", "text", "options", "finish_reason", "arguments"),
    [
        (
            "gpt-oss",
            " to=functions.go<|channel|>commentary<|message|>{}<|call|>",
            {},
            "tool_calls",
            "{}",
        ),
        ("gemma-4", "<|tool_call>call:go{}<tool_call|><|tool_response>", {}, "tool_calls", "{}"),
        ("glm-4.5", "<tool_call>go\n</tool_call><|observation|>", {}, "tool_calls", "{}"),
        ("like-llama-3", '{"name": "go", "parameters": {}}<|eom_id|>', {}, "tool_calls", "{}"),
        ("olmo-3", '<function_calls>go(to="up', {"stop": "up"}, "stop", '{"to": "'),
        ("olmo-3", '<function_calls>go(to="up', {}, "length", '{"to": "up'),
    ],
)
def test_how_a_call_ends(name, text, options, finish_reason, arguments):
    model = family(name)
    prompt, prompt_ids, reply = model.chat(ASK, tools=TOOLS)
    params = SamplingParams(max_tokens=len(model.ids(text)), **options)
    sequence = Sequence(Prompt(prompt, prompt_ids, reply=reply), params, model.tokenizer, 10_000)
    for token in model.ids(text):
        assert not sequence.finish_reason
        sequence.token_ids.append(token)
        sequence.settle()
    output = sequence.output()
    assert (output.text, output.finish_reason) == ("", finish_reason)
    assert [each.arguments for each in output.tool_calls] == [arguments]


def test_a_plain_chat_has_no_grammar_and_no_parser(llm):
    reply = llm.prepare_chat(ASK).reply
    assert (reply.is_plain, reply.grammar(None), reply.grammar("start: /a/")) == (
        True,
        None,
        "start: /a/",
    )


def test_counting_a_chat_that_does_not_fit(llm):
    long = [{"role": "user", "content": "a b " * llm.max_model_len}]
    count = len(llm.prepare_chat(long, None, ChatOptions(), limit=10**6).token_ids)
    assert count > llm.max_model_len
    with pytest.raises(ContextLengthError):
        llm.prepare_chat(long, limit=count - 1)


def test_options_that_do_not_apply(llm):
    with pytest.raises(ArgumentError, match="only with a conversation"):
        llm.stream("Go", tools=TOOLS)
    with pytest.raises(ArgumentTypeError, match="'tool'"):
        llm.chat(ASK, tool=TOOLS)


def test_a_gguf_files_template_for_tools_and_harmonys_ends(tmp_path):
    tokens = [*sorted(ByteLevel.alphabet()), "<|end|>", "<|channel|>", "<|return|>"]
    keys = tokenizer_keys(
        model="gpt2", pre="qwen2", tokens=tokens, merges=["a b"], eos_token_id=258
    )
    keys |= {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": HERMES}
    header = read_header(Gguf("llama", keys, {}).write(tmp_path / "model.gguf"))
    tokenizer = Tokenizer(tokenizer_files(header, len(tokens)))
    assert tokenizer.eos_ids == {258}
    assert tokenizer.prepare_chat(ASK, ChatOptions(tools=TOOLS))[0] == "goGo"
