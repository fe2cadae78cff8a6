"""A tiny model with a template for tools and reasoning, which says what a test tells it to."""

import json

import msgspec

from tests.llm.checkpoints import EOS, edit_json, write_checkpoint

TEMPLATE = r"""
{%- if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for message in messages %}
{{- '[' + message.role + ']' }}
{%- if message.reasoning_content %}
{{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
{%- endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '\n' if message.content or not loop.first }}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
{%- endfor %}
{{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
NO_THINKING = "<think>\n\n</think>\n\n"

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Århus"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Look it up", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CITIES = [{"city": "Oslo"}, {"city": "Århus"}]
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def call(arguments):
    spelt = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{spelt}\n</tool_call>"


THOUGHT = "<think>\nTwo cities.\n</think>\n\n"
CALLING = f"{THOUGHT}I will look.\n{call(CITIES[0])}\n{call(CITIES[1])}"
# The prompts of the same two turns, in whatever wire format they are sent.
_LISTED = json.dumps(TOOL, ensure_ascii=False)
FIRST_PROMPT = f"[tools]{_LISTED}[system]Be brief</s>[user]Weather?</s>[assistant]"
SECOND_PROMPT = f"{FIRST_PROMPT}{CALLING}</s>[tool]3</s>[tool]5</s>[assistant]"


def write_agent_checkpoint(folder):
    write_checkpoint(folder, max_position_embeddings=100_000)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


class Script:
    """Only the sampled tokens are replaced: grammars, parsing and stopping are the engine's own."""

    def __init__(self, llm, monkeypatch):
        self.prompts, self._replies = [], []
        self._llm, self._new_request = llm, llm.new_request
        monkeypatch.setattr(llm, "new_request", self._scripted_request)

    def say(self, *replies):
        """The next requests get these, and any after them are sampled."""
        self._replies += replies

    def _scripted_request(self, prompt, *rest):
        request = self._new_request(prompt, *rest)
        self.prompts.append(prompt.text)
        if self._replies:
            tokens = self._llm.tokenizer.encode(self._replies.pop(0), add_special_tokens=False)
            for sequence in request.sequences:
                _dictate(sequence, [*tokens, EOS])
        return request


def _dictate(sequence, tokens):
    def apply(end, result):
        if result.token is not None and not sequence.finish_reason:
            result = msgspec.structs.replace(result, token=tokens[sequence.generated])
        type(sequence).apply(sequence, end, result)

    sequence.apply = apply
