"""How each family writes reasoning and tool calls, and how its chat template shows that.

The strings here are patterns, which the parser and the grammar read alike. A marker is that token
if the vocabulary has it, and text if not. Whitespace may be any or none, and so it may be around
JSON's punctuation. Of several patterns, the first is the one that the model was trained on.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

NAME = "\1"  # of the tool or the argument
ID = "\2" * 9  # Mistral's, of letters and digits


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    answer_open: str = ""
    answer_close: str = ""


@dataclass(frozen=True)
class Syntax:
    """How an object's members are written. A "raw" value is JSON, or a string with no quotes."""

    values: Literal["json", "python", "gemma", "raw"]
    open: str
    key: str
    comma: str
    close: str
    value_close: str = ""
    padding: str = ""  # on each side of a raw value


@dataclass(frozen=True)
class CallFormat:
    """Calls are `trigger open call (separator call)* close`, and one is `head arguments tail`."""

    triggers: tuple[str, ...]
    heads: tuple[str, ...]
    arguments: Syntax
    tails: tuple[str, ...] = ("",)
    open: str = ""
    separator: str | None = None  # None if a reply holds at most one call
    close: str = ""
    end_tokens: tuple[str, ...] = ()  # They end the reply, whatever the model's files say.
    needs_trigger: bool = True  # If not, a reply that begins with "{" is a call.


JSON = Syntax("json", "{", f'"{NAME}": ', ", ", "}")
PYTHON = Syntax("python", "(", f"{NAME}=", ", ", ")")
GEMMA = Syntax("gemma", "{", f"{NAME}:", ",", "}")
GEMMA_QUOTE = '<|"|>'

_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
_JSON_LIST = CallFormat((), (_JSON_HEAD,), JSON, ("}",), open="[", separator=", ", close="]")

HERMES = CallFormat(
    ("<tool_call>",), (f"\n{_JSON_HEAD}",), JSON, ("}\n</tool_call>",), separator="\n<tool_call>"
)
QWEN_XML = replace(
    HERMES,
    heads=(f"\n<function={NAME}>",),
    arguments=Syntax("raw", "", f"\n<parameter={NAME}>", "", "", "</parameter>", "\n"),
    tails=("\n</function>\n</tool_call>",),
)
GLM = replace(
    HERMES,
    heads=(NAME,),
    arguments=Syntax(
        "raw", "", f"\n<arg_key>{NAME}</arg_key>\n<arg_value>", "", "", "</arg_value>"
    ),
    tails=("\n</tool_call>",),
    end_tokens=("<|observation|>",),
)
LLAMA = CallFormat(
    ("<|python_tag|>",),
    (f'{{"name": "{NAME}", "parameters": ',),
    JSON,
    ("}",),
    end_tokens=("<|eom_id|>",),
    needs_trigger=False,
)
MISTRAL_LIST = replace(_JSON_LIST, triggers=("[TOOL_CALLS]",), tails=("}", f', "id": "{ID}"}}'))
MISTRAL = CallFormat(("[TOOL_CALLS]",), (f"{NAME}[ARGS]",), JSON, separator="[TOOL_CALLS]")
MISTRAL_WITH_IDS = replace(MISTRAL, heads=(f"{NAME}[CALL_ID]{ID}[ARGS]", *MISTRAL.heads))
GRANITE = replace(_JSON_LIST, triggers=("<|tool_call|>", "<tool_call>"))  # 3.1 writes the second.
PHI = replace(_JSON_LIST, triggers=("<|tool_call|>",), close="]<|/tool_call|>")
OLMO = CallFormat(("<function_calls>",), (NAME,), PYTHON, separator="\n", close="</function_calls>")
LFM = CallFormat(
    ("<|tool_call_start|>",), (NAME,), PYTHON, open="[", separator=", ", close="]<|tool_call_end|>"
)
GEMMA_4 = CallFormat(
    ("<|tool_call>",),
    (f"call:{NAME}",),
    GEMMA,
    ("<tool_call|>",),
    separator="<|tool_call>",
    end_tokens=("<|tool_response>",),
)


def _deepseek(name: str) -> str:
    return f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>"


DEEPSEEK_3_1 = CallFormat(
    (_deepseek("calls begin"),),
    (_deepseek("call begin") + NAME + _deepseek("sep"),),
    JSON,
    (_deepseek("call end"),),
    separator="",
    close=_deepseek("calls end"),
)
DEEPSEEK_3 = replace(
    DEEPSEEK_3_1,
    heads=(f"{_deepseek('call begin')}function{_deepseek('sep')}{NAME}\n```json\n",),
    tails=(f"\n```{_deepseek('call end')}",),
    separator="\n",
)

# In gpt-oss's harmony, a reply is a row of messages. Each one's header says what it holds.
HARMONY_BODY, HARMONY_END, HARMONY_NEXT = "<|message|>", "<|end|>", "<|start|>assistant"
HARMONY_PREAMBLE = f"<|channel|>commentary{HARMONY_BODY}"
HARMONY_REASONING = ReasoningFormat(
    f"<|channel|>analysis{HARMONY_BODY}", HARMONY_END, f"<|channel|>final{HARMONY_BODY}"
)
HARMONY = CallFormat(
    (),
    tuple(
        f"{address}{content_type}{HARMONY_BODY}"
        for address in (
            f"<|channel|>commentary to=functions.{NAME}",
            f" to=functions.{NAME}<|channel|>commentary",
            f"<|channel|>analysis to=functions.{NAME}",
        )
        for content_type in (" <|constrain|>json", " json", "")
    ),
    JSON,
    end_tokens=("<|call|>", "<|return|>"),
    needs_trigger=False,
)

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_REASONING = ReasoningFormat("[THINK]", "[/THINK]")

# What a template's source holds if it has the format. The first that fits counts.
_CALL_SIGNS = (
    (("<|channel|>", HARMONY_BODY), HARMONY),
    (("<|tool_call>", GEMMA_QUOTE), GEMMA_4),
    (("<tool_call>", "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), GLM),
    (("<tool_call>", "arguments"), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), MISTRAL_WITH_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_LIST),
    ((_deepseek("calls begin"), "```json"), DEEPSEEK_3),
    ((_deepseek("calls begin"),), DEEPSEEK_3_1),
    (("<|tool|>", "<|/tool|>"), PHI),
    (("<|start_of_role|>", "<|tool_call|>"), GRANITE),
    (("<function_calls>", "<functions>"), OLMO),
    (("<|tool_call_start|>",), LFM),
    (("<|im_start|>", "List of tools: "), LFM),
    (("<|start_header_id|>", '"parameters": '), LLAMA),
)
_REASONING_SIGNS = (
    (("<|channel|>", HARMONY_BODY), HARMONY_REASONING),
    (("<|channel>thought",), ReasoningFormat("<|channel>thought", "<channel|>")),
    (("[THINK]",), MISTRAL_REASONING),
    (
        ("<think>", "<response>"),
        replace(THINK, answer_open="<response>", answer_close="</response>"),
    ),
    (
        ("Here is my thought process:",),
        ReasoningFormat("Here is my thought process:", "Here is my response:"),
    ),
    (("think>",), THINK),
)


def call_format(template: str) -> CallFormat | None:
    return next((each for signs, each in _CALL_SIGNS if all(s in template for s in signs)), None)


def reasoning_format(template: str, tokens: Collection[str]) -> ReasoningFormat | None:
    """A model whose template says nothing of reasoning may still have `tokens` for it."""
    found = (each for signs, each in _REASONING_SIGNS if all(s in template for s in signs))
    return next(found, THINK if THINK.close in tokens else None)
