"""Each family's chat template, in a small vocabulary that has the family's marker tokens."""

import json
import re
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from braze.llm import ChatOptions
from braze.llm.sampling.grammar import Grammars
from braze.llm.text.detokenizer import Detokenizer
from braze.llm.text.messages import read_messages
from braze.llm.text.replies.parser import ReplyReader, joined
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles

TEMPLATES = Path(__file__).with_name("chat_templates")
_THINK = "<think> </think> "
_HERMES = "<tool_call> </tool_call> "
_RESULT = "<tool_response> </tool_response> "
_MISTRAL = "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
_MISTRAL += "[TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_DEEPSEEK = " ".join(
    f"<\uff5c{name}\uff5c>"
    for name in ["User", "Assistant", "tool▁sep"]
    + [f"tool▁{a}▁{b}" for a in ("calls", "call", "output", "outputs") for b in ("begin", "end")]
)
_LFM = "<|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|>"
_GRANITE = "<|end_of_text|> <|start_of_role|> <|end_of_role|> "
# name: the special tokens, of which the first is EOS, and the other added tokens
_TOKENS = {
    "qwen2.5": ("<|im_end|> <|im_start|>", _HERMES),
    "qwen3": ("<|im_end|> <|im_start|>", _HERMES + _RESULT + _THINK),
    "qwen3.5": ("<|im_end|> <|im_start|>", _HERMES + _RESULT + _THINK),
    "smollm3": ("<|im_end|> <|im_start|>", _HERMES + _RESULT + _THINK + "<code>"),
    "glm-4.5": (
        "<|user|> <|observation|> <|assistant|> <|system|> [gMASK] <sop>",
        _HERMES + _RESULT + _THINK + "<arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gpt-oss": ("<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>", ""),
    "deepseek-r1": ("<\uff5cend▁of▁sentence\uff5c>", _THINK + _DEEPSEEK),
    "deepseek-v3.1": ("<\uff5cend▁of▁sentence\uff5c>", _THINK + _DEEPSEEK),
    "gemma-4": (
        (
            '<turn|> <|turn> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> <|think|> '
            "<|tool_response> <tool_response|> <|channel> <channel|>"
        ),
        "",
    ),
    "granite-3.3": (_GRANITE + "<|tool_call|>", ""),
    "granite-4.0": (_GRANITE, _HERMES + _RESULT + "<tools> </tools>"),
    "mistral-nemo": (f"</s> {_MISTRAL}", ""),
    "mistral-small-3.2": (f"</s> {_MISTRAL} [ARGS] [CALL_ID] [TOOL_CONTENT]", ""),
    "ministral-3": (f"</s> {_MISTRAL} [ARGS] [THINK] [/THINK]", ""),
    "phi-4-mini": (
        "<|end|> <|user|> <|assistant|> <|system|>",
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
    ),
    "olmo-3": (
        "<|im_end|> <|im_start|>",
        "<functions> </functions> <function_calls> </function_calls>",
    ),
    "like-llama-3": (
        "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
    ),
    "like-lfm2": (_LFM, ""),
    "like-lfm2.5": (_LFM, _THINK),
    "like-gemma-3": ("<end_of_turn> <start_of_turn>", ""),
}
NAMES = tuple(_TOKENS)
# Its merges cross the formats' boundaries, as a real vocabulary's do.
_SAMPLE = (
    """{"name": "a", "arguments": {"b": ["c"]}}\n</tool_call> <think>\n</parameter>\n f(a='b')]"""
)


class Family:
    def __init__(self, name, template=None):
        library = tokenizers.Tokenizer(models.BPE())
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        library.train_from_iterator(re.findall(r"(?s).{1,4}", _SAMPLE), trainer)
        special, visible = map(str.split, _TOKENS[name])
        library.add_special_tokens([*special, "<s>"])
        library.add_tokens([AddedToken(each, normalized=False) for each in visible])
        self.library, self.markers = library, special + visible
        self.template = template or (TEMPLATES / f"{name}.jinja").read_text("utf-8")
        self.named = {"bos_token": "<s>", "eos_token": special[0]}
        files = TokenizerFiles(name, library.to_str(), self.named, chat_template=self.template)
        self.tokenizer = Tokenizer(files)
        self.grammars = Grammars(partial(self.tokenizer.vocabulary, library.get_vocab_size()))

    @cached_property
    def oracle(self):
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(
            tokenizer_object=self.library, chat_template=self.template, **self.named
        )

    def chat(self, messages, **options):
        """The prompt's text and ids, and the reply."""
        conversation, _ = read_messages(messages, sees=False)
        return self.tokenizer.prepare_chat(conversation, ChatOptions(**options))

    def ids(self, text):
        return self.library.encode(text).ids

    def spelled(self, text):
        """With no marker as a token, and one character to a token."""
        return [token for character in text for token in self.ids(character)]

    def ended(self, reply, token_ids):
        """Those before the first that ends the reply."""
        ends = self.tokenizer.eos_ids | reply.end_ids
        return token_ids[: next((n for n, each in enumerate(token_ids) if each in ends), None)]

    def read(self, reply, token_ids, step=1, stops=()):
        detokenizer = Detokenizer(
            self.tokenizer, [], stops, is_chat=True, markers=reply.markers.symbols
        )
        reader = ReplyReader(reply)
        for end in [*range(step, len(token_ids), step), len(token_ids)]:
            detokenizer.update(token_ids[:end], final=end == len(token_ids))
            final = end == len(token_ids) or detokenizer.stopped_by is not None
            reader.update(detokenizer, end, final=final)
            if final:
                return reader
        raise AssertionError

    def parse(self, reply, token_ids, **options):
        """The content, the reasoning, and each call's name and arguments as text."""
        content, reasoning, calls = joined(self.read(reply, token_ids, **options).deltas)
        return content, reasoning, [(call.name, call.arguments) for call in calls]

    def accepts(self, reply, token_ids, answer=None):
        matcher = self.grammars.compile(reply.grammar(answer)).matcher()
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def walk(self, reply, random, answer=None, limit=600):
        """Random tokens that the grammar allows, or None if they do not end within `limit`."""
        matcher = self.grammars.compile(reply.grammar(answer)).matcher()
        ends, token_ids = self.tokenizer.eos_ids | reply.end_ids, []
        while len(token_ids) < limit:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            assert not matcher.is_error(), (
                matcher.get_error(),
                self.library.decode(token_ids, False),
            )
            allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
            token = random.choices(allowed, [self._weights[each] for each in allowed])[0]
            if token in ends:
                return token_ids
            token_ids.append(token)
            matcher.consume_token(token)
            # Chance would never spell out a closing tag.
            for tag in ("\n</parameter>", "</think>", "<tool_call>"):
                if random.random() < 0.1 and matcher.validate_tokens(ids := self.ids(tag)) == len(
                    ids
                ):
                    matcher.consume_tokens(ids)
                    token_ids += ids
        return None

    @cached_property
    def _weights(self):
        texts = map(self.tokenizer.token_text, range(self.library.get_vocab_size()))
        return [
            40 if text in self.markers else 20 if text in set("\"'\\{}[](),:") else 1
            for text in texts
        ]


family = cache(Family)


def tool(name, properties=None, required=(), **fields):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | fields}


def call(name, arguments, call_id="abcDEF123"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
