"""Replies in each family's format: the parser and the grammar, against the real templates."""

import json
import random
import sys
from datetime import date
from enum import Enum
from itertools import count
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from braze.errors import ArgumentError
from braze.llm import CallStart, StructuredOutputsParams
from braze.llm.text.detokenizer import Detokenizer
from braze.llm.text.replies.parser import ReplyReader, joined
from tests.llm.reply_formats import NAMES, call, family, loaded, tool

pytestmark = pytest.mark.filterwarnings("ignore:the chat template of .* has no tools")

ASK = [{"role": "user", "content": "Plan my day."}]
STRING = {"type": "string"}
TOOLS = [
    tool("get", {"city": STRING, "days": {"type": "integer", "minimum": 1}}, ["city"]),
    tool(
        "get_plan",
        {
            "note": {"anyOf": [STRING, {"type": "null"}]},
            "zip": STRING,
            "is_dry": {"type": "boolean"},
            "stops": {
                "type": "array",
                "items": {"type": "object", "properties": {"at": {"type": "number"}, "to": STRING}},
            },
        },
    ),
    tool("now"),
]
# Not in the schema's order, and with strings that look like other things.
CALLS = [
    ("get", {"days": 2, "city": 'São "Paulo", it\'s {1}\\n\n 語]'}),
    ("get_plan", {"zip": "123", "stops": [{"at": -1.5, "to": "a"}, {}], "is_dry": True}),
    ("now", {}),
]
ONE_CALL = ("like-llama-3", "gpt-oss")
# One family for each way to write arguments.
SYNTAXES = ("qwen3", "qwen3.5", "glm-4.5", "like-lfm2", "gemma-4")
THINKING = {"enable_thinking": True, "thinking": True}
# name: what the model writes before its reasoning and after it, and how it begins its answer
THOUGHTS = {
    "qwen3": ("<think>\n", "\n</think>\n\n", ""),
    "smollm3": ("<think>\n", "\n</think>\n", ""),
    "qwen3.5": ("", "\n</think>\n\n", ""),
    "glm-4.5": ("\n<think>", "</think>\n", ""),
    "deepseek-r1": ("", "\n</think>\n\n", ""),
    "deepseek-v3.1": ("", "</think>", ""),
    "gemma-4": ("<|channel>thought\n", "\n<channel|>", ""),
    "granite-3.3": ("<think>", "</think>", "<response>"),
    "ministral-3": ("[THINK]", "[/THINK]", ""),
    "like-lfm2.5": ("<think>", "</think>", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
SHOWS_REASONING = (
    "qwen3",
    "qwen3.5",
    "glm-4.5",
    "gemma-4",
    "ministral-3",
    "like-lfm2.5",
    "gpt-oss",
)


def written(name, calls, **fields):
    """The reply, and the tokens of an assistant's message as the template renders it."""
    model = family(name)
    options = {"tools": TOOLS, "chat_template_kwargs": THINKING if "reasoning" in fields else {}}
    prompt, _, reply = model.chat(ASK, **options)
    message = {"role": "assistant", "tool_calls": [call(*each) for each in calls], **fields}
    whole = model.chat([*ASK, message], add_generation_prompt=False, **options)[0]
    # Some prompts open or close the reasoning, where a past message shows none.
    while not whole.startswith(prompt):
        prompt = prompt[: prompt.rindex("<")]
    return reply, model.ended(reply, model.ids(whole[len(prompt) :]))


@pytest.mark.parametrize("name", NAMES)
def test_what_the_template_writes_is_accepted_and_read_back(name):
    model = family(name)
    for calls in [[each] for each in CALLS] + [CALLS] * (name not in ONE_CALL):
        fields = {"reasoning": "Rain?\n\nMaybe."} if name in SHOWS_REASONING else {}
        reply, token_ids = written(name, calls, **fields)
        if name == "deepseek-r1":
            token_ids = model.ids("</think>") + token_ids
        assert model.accepts(reply, token_ids), model.library.decode(token_ids, False)
        for step in (1, 3, 1000):
            content, reasoning, found = model.parse(reply, token_ids, step=step)
            assert (content, reasoning, loaded(found)) == ("", fields.get("reasoning"), calls)
        assert model.read(reply, token_ids).has_whole_calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.5", "olmo-3", "like-gemma-3"])
def test_text_may_come_before_calls(name):
    reply, token_ids = written(name, CALLS[:1], content="Let me <b>look</b>.", reasoning="")
    assert family(name).accepts(reply, token_ids)
    content, _, calls = family(name).parse(reply, token_ids)
    assert (content, loaded(calls)) == ("Let me <b>look</b>.", CALLS[:1])


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("like-llama-3", '<|python_tag|>{\n  "name":"now", "parameters":{ }\n}', ""),
        ("granite-3.3", 'Well <tool_call>[{"name": "now", "arguments": {}}]', "Well"),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]', ""),
        ("mistral-small-3.2", "[TOOL_CALLS]now[ARGS]{}", ""),
        ("glm-4.5", "<tool_call>now</tool_call>\n", ""),
        (
            "gpt-oss",
            (
                "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
                "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
            ),
            "Wait.",
        ),
    ],
)
def test_forms_that_models_write_and_templates_do_not(name, text, content):
    model = family(name)
    reply = model.chat(ASK, tools=TOOLS)[2]
    assert model.accepts(reply, model.ids(text))
    assert model.parse(reply, model.ids(text)) == (content, None, [("now", "{}")])


class Colour(Enum):
    RED = "red"
    ONE = "1"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = pydantic.Field([], max_length=1)


class Order(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    colour: Colour | None = pydantic.Field(None, description="Of the collar.")
    code: str = pydantic.Field("AA", pattern=r"^[A-Z]{2}\d?$")
    day: date | None = None
    size: Annotated[int, pydantic.Field(ge=5)] | str = 5
    pair: tuple[bool, Annotated[str, pydantic.Field(min_length=1, max_length=2)]] = (True, "a")
    prices: dict[str, Annotated[float, pydantic.Field(gt=0, le=2)]] = {}
    extra: Any = None


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "-i": {"type": ["boolean", "null"]},
        "mode": {"enum": ["a b", 'it\'s "x"', 3, None, [1, "x"], {"k": True}]},
        "from": {"anyOf": [{"not": {}}, {"type": "array", "items": STRING, "minItems": 2}]},
        "to": {"$ref": "#/properties/mode"},
        "next": {"$ref": "#"},
    },
    "required": ["mode"],
    "additionalProperties": False,
}
EITHER = {
    "type": "object",
    "properties": {"a": {"const": 1}, "b": {"type": "null"}},
    "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
}
SCHEMAS = {"order": Order.model_json_schema(), "zod": ZOD, "either": EITHER}


def check_walks(name, tools, walks, **options):
    model, generator = family(name), random.Random(name)
    reply = model.chat(ASK, tools=tools, **options)[2]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    results = []
    for token_ids in filter(None, (model.walk(reply, generator) for _ in range(walks))):
        content, _, calls = parsed = model.parse(reply, token_ids)
        assert parsed == model.parse(reply, token_ids, step=1000)
        for called, arguments in loaded(calls):
            jsonschema.validate(arguments, schemas[called])
        results.append((content, [called for called, _ in calls]))
    assert len(results) > walks // 3
    return results


@pytest.mark.parametrize("name", NAMES)
def test_tool_choice(name):
    assert all(
        calls and not text for text, calls in check_walks(name, TOOLS, 6, tool_choice="required")
    )
    named = {"type": "function", "function": {"name": "get"}}
    assert all(calls == ["get"] for _, calls in check_walks(name, TOOLS, 3, tool_choice=named))
    assert all(
        len(calls) < 2 for _, calls in check_walks(name, TOOLS, 8, parallel_tool_calls=False)
    )
    model = family(name)
    _, token_ids = written(name, CALLS[:1])
    token_ids = model.ids("</think>" * (name == "deepseek-r1")) + token_ids
    assert not model.accepts(model.chat(ASK, tools=TOOLS, tool_choice="none")[2], token_ids)


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_the_grammar_allows_is_valid(name, schema):
    tools = [tool("f", parameters=SCHEMAS[schema])]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    assert all(calls == ["f"] for _, calls in check_walks(name, tools, 12, **options))


@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_is_valid_is_allowed(name):
    model = family(name)
    tools = [tool(each, parameters=schema) for each, schema in SCHEMAS.items()]
    order = {
        "extra": {"k": [1, "x", {"y": False}]},
        "pet": {"kind": "dog", "pups": [{"kind": "dog"}]},
        "colour": "1",
        "code": "AB1",
        "day": "2024-02-29",
        "size": "3",
        "pair": [False, "é"],
        "prices": {"dog food/kg": 1.5},
    }
    calls = [("order", order), ("zod", {"mode": [1, "x"], "-i": False, "next": {"mode": 3}})]
    options = {"tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    prompt, _, reply = model.chat(ASK, **options)
    message = {"role": "assistant", "tool_calls": [call(*each) for each in calls]}
    whole = model.chat([*ASK, message], add_generation_prompt=False, **options)[0]
    token_ids = model.ended(reply, model.ids(whole.removeprefix(prompt)))
    assert model.accepts(reply, token_ids)
    assert loaded(model.parse(reply, token_ids)[2]) == calls


@pytest.mark.parametrize(
    ("keyword", "member", "only_if_strict"),
    [
        ("not", {"not": {"const": 1}}, False),
        ("oneOf", {"oneOf": [{"minLength": 1}, {"maxLength": 3}]}, False),
        ("missing", {"$ref": "#/$defs/missing"}, False),
        ("uniqueItems", {"type": "array", "uniqueItems": True}, True),
        ("format", {"type": "string", "format": "path"}, True),
        ("propertyNames", {"type": "object", "propertyNames": {"minLength": 2}}, True),
        ("look-around", {"type": "string", "pattern": r"^(?!\.)a"}, True),
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "gemma-4"])
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(
    name, keyword, member, only_if_strict
):
    with pytest.raises(ArgumentError, match=f"tool 'f'.*{keyword}"):
        family(name).chat(ASK, tools=[tool("f", {"a": member}, strict=only_if_strict)])
    if only_if_strict:
        reply = family(name).chat(ASK, tools=[tool("f", {"a": member})])[2]
        assert family(name).accepts(reply, family(name).ids("No call."))


def test_as_many_tools_as_the_limit():
    tools = [tool(f"tool_{index}") for index in range(1000)]
    assert check_walks("gpt-oss", tools, 1, tool_choice="required", reasoning_effort="none")


def test_more_arguments_than_a_rule_can_count():
    keys = {f"k{index}": {"type": "null"} for index in range(70)}
    model = family("qwen3")
    reply = model.chat(ASK, tools=[tool("f", keys, ["k69"])])[2]
    for given, is_valid in ((reversed(keys), True), (["k68", "k1"], False)):
        text = json.dumps({"name": "f", "arguments": dict.fromkeys(given)})
        assert model.accepts(reply, model.ids(f"<tool_call>{text}</tool_call>")) == is_valid


@pytest.mark.parametrize("name", THOUGHTS)
def test_reasoning_has_its_own_field_and_a_grammar_begins_after_it(name):
    model, (before, after, lead) = family(name), THOUGHTS[name]
    reply = model.chat(ASK, chat_template_kwargs=THINKING)[2]
    assert reply.grammar(None) is None
    thought = f"{before}Is it <b>{{?\n\nNo.{after}"
    token_ids = model.ids(f"{thought}{lead}  1 </b>\n")
    assert model.parse(reply, token_ids) == ("  1 </b>\n", "Is it <b>{?\n\nNo.", [])
    counted = model.read(reply, token_ids).reasoning_tokens
    assert len(model.ids(f"{before}Is it <b>{{?\n\nNo.")) < counted <= len(model.ids(thought))

    answer = StructuredOutputsParams(json={"type": "array", "items": {"type": "integer"}}).source
    assert model.accepts(reply, model.ids(f"{thought}{lead}[1]"), answer)
    assert not model.accepts(reply, model.ids(f"{thought}{lead}So [1]"), answer)
    assert not model.accepts(reply, model.ids(f"{before}[1]"), answer)

    unreasoned = model.chat(ASK, reasoning_effort="none")
    if name in ("gpt-oss", "deepseek-r1", "ministral-3", "like-lfm2.5"):  # They have no switch.
        assert not model.accepts(unreasoned[2], token_ids)
        assert model.accepts(unreasoned[2], model.ids("</think>" * (not before) + f"{lead}Hi"))
    else:
        assert unreasoned[2].grammar(None) is None
        assert unreasoned[0] != model.chat(ASK, reasoning_effort="low")[0]


@pytest.mark.parametrize("name", NAMES)
def test_tools_beside_a_json_answer(name):
    model, generator = family(name), random.Random(name)
    schema = {"type": "object", "properties": {"name": {"const": "Ann"}}, "required": ["name"]}
    answer = StructuredOutputsParams(json=schema, disable_additional_properties=True).source
    reply = model.chat(ASK, tools=TOOLS[2:], parallel_tool_calls=False)[2]
    walks = filter(None, (model.walk(reply, generator, answer) for _ in range(30)))
    found = [model.parse(reply, each) for each in walks]
    kinds = {json.dumps([text and json.loads(text), loaded(calls)]) for text, _, calls in found}
    assert kinds == {'[{"name": "Ann"}, []]', '["", [["now", {}]]]'}


@pytest.mark.parametrize(("name", "first"), [("qwen3", "\n"), ("qwen3", " "), ("granite-3.3", "<")])
def test_ordinary_text_leads_a_held_model_into_no_reasoning_and_no_call(name, first):
    model, answer = family(name), StructuredOutputsParams(json_object=True).source
    for tools in (None, TOOLS[2:] if name == "qwen3" else None):
        grammar = model.grammars.compile(model.chat(ASK, tools=tools)[2].grammar(answer))
        assert not grammar.matcher().consume_tokens(model.ids(first))


def test_text_that_looks_like_a_marker_token_is_text():
    model = family("qwen3")
    reply = model.chat(ASK, tools=TOOLS)[2]
    text = '</think><tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    token_ids = model.ids("<think>") + model.spelled(text) + model.ids("<tool_call></think>")
    token_ids += model.spelled(text)
    assert model.accepts(reply, token_ids)
    assert model.parse(reply, token_ids) == (text, f"{text}<tool_call>", [])


def test_added_tokens_that_mark_nothing_stay_allowed():
    model = family("smollm3")
    reply = model.chat(ASK, tools=TOOLS)[2]
    assert model.accepts(reply, model.ids("<code>x<code>"))
    assert model.parse(reply, model.ids("<code>x<code>"))[0] == "<code>x<code>"


@pytest.mark.parametrize("name", [*SYNTAXES, "gpt-oss", "like-llama-3", "like-gemma-3"])
def test_a_reply_that_is_cut_off_loses_nothing(name):
    model = family(name)
    calls = [("get", {"city": "Oslo Z", "days": 27})]
    reply, token_ids = written(name, calls, reasoning="Think Q")
    whole = model.parse(reply, token_ids)[2][0][1]
    for end in range(1, len(token_ids)):
        reader = model.read(reply, token_ids[:end], step=1000)
        content, reasoning, found = joined(reader.deltas)
        arguments = "".join(each.arguments for each in found)
        assert whole.startswith(arguments.partition("\\n")[0])  # A tag may have been cut.
        assert reader.has_whole_calls == (arguments == whole)
        raw = model.library.decode(token_ids[:end])
        for word in ("Think", "Q", "ci", "Os", "Z", "2", "27"):
            assert (word in raw) == (word in f"{content} {reasoning} {arguments}")


@pytest.mark.parametrize("name", NAMES)
def test_any_tokens_at_all_are_read_alike_however_they_are_cut(name):
    model, generator = family(name), random.Random(name)
    reply, valid = written(name, CALLS[1:2], reasoning="Hm.")
    for _ in range(30):
        token_ids = [generator.choice(valid) if generator.random() < 0.05 else t for t in valid]
        assert model.parse(reply, token_ids) == model.parse(reply, token_ids, step=1000)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</think>", ("", "a", [])),
        ("ink>b", ("", "a</th", [])),
        ("<tool_call>", ("b", "a", [])),
        ("</tool_call>", ("b", "a", [("now", "{}")])),
        ("</think>c", ("b", "a", [("now", "{}")])),
    ],
)
def test_stop_strings_see_markers(stop, expected):
    model = family("qwen3")
    text = '<think>a</think>b<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    assert model.parse(model.chat(ASK, tools=TOOLS)[2], model.ids(text), stops=(stop,)) == expected


def run_traced(function, on_line):
    def trace(frame, event, _):
        if "replies" not in frame.f_code.co_filename.rpartition("braze")[2]:
            return None
        on_line()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return function()
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("name", SYNTAXES)
def test_work_grows_no_faster_than_the_reply(name):
    def lines(length):
        counter = count()
        calls = [("get", {"city": "<\n\\ " * length})] + [("now", {})] * (length // 10)
        reply, token_ids = written(name, calls, reasoning="a" + " \n" * length + "b")
        run_traced(lambda: family(name).read(reply, token_ids), counter.__next__)
        return next(counter)

    assert lines(200) < 4.2 * lines(50)


def test_an_interrupted_update_can_be_repeated():
    model = family("qwen3")
    reply, token_ids = written("qwen3", CALLS[2:], reasoning="Hm.", content="So.")
    expected = model.parse(reply, token_ids)
    for line in range(0, 3000, 41):
        detokenizer = Detokenizer(model.tokenizer, [], markers=reply.markers.symbols)
        reader, lines, streamed = ReplyReader(reply), count(), []

        def interrupt(lines=lines, line=line):
            if next(lines) == line:
                raise KeyboardInterrupt

        for end in range(1, len(token_ids) + 1):
            detokenizer.update(token_ids[:end])
            update = lambda: reader.update(detokenizer, end, final=end == len(token_ids))  # noqa: B023, E731
            try:
                run_traced(update, interrupt)
            except KeyboardInterrupt:
                streamed += reader.deltas[len(streamed) :]
                update()
            streamed += reader.deltas[len(streamed) :]
        content, reasoning, [made] = joined(streamed)
        assert (content, reasoning, [(made.name, made.arguments)]) == expected
        assert [each.id for each in reader.deltas if isinstance(each, CallStart)] == [made.id]
