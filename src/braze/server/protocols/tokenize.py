"""vLLM's /tokenize and /detokenize, and Anthropic's count_tokens.

Clients use them to learn whether a text fits, so they take more than the context holds.
"""

from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import Field

from braze.errors import ArgumentError, ContextLengthError
from braze.llm import LLM
from braze.server import limits
from braze.server.encoding import Encoded, Json, string_fragments
from braze.server.events import Usage
from braze.server.protocols.base import Chat, Query
from braze.server.protocols.chat import ChatFields
from braze.server.protocols.fields import Fields
from braze.server.protocols.messages import PromptFields
from braze.server.tokens import text_pieces
from braze.server.workers import move_to


class TokenizeFields(Fields):
    model: str | None = None
    return_token_strs: bool = False


class TextBody(TokenizeFields):
    prompt: str
    add_special_tokens: bool = True


class ChatBody(TokenizeFields, ChatFields):
    idle = {"add_special_tokens": (False,)}


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class Tokenized(NamedTuple):
    token_ids: list[int]
    with_texts: bool


class Tokenize(Query[Tokenized]):
    path = "/tokenize"

    def prepare(self, fields: Json, key_index: int | None) -> Tokenized:
        body = (TextBody if fields.get("messages") is None else ChatBody).parse(fields)
        self.catalog.card(body.model)
        if isinstance(body, ChatBody):
            return Tokenized(_chat_tokens(self.llm, body.chat()), body.return_token_strs)
        most = _most_tokens(self.llm)
        with suppress(ContextLengthError):  # Its message would speak of the context.
            token_ids = self.llm.tokenizer.encode(
                body.prompt, add_special_tokens=body.add_special_tokens, limit=most
            )
            if len(token_ids) <= most:
                return Tokenized(token_ids, body.return_token_strs)
        raise ArgumentError(f"prompt may have at most {most:,} tokens")

    def answer(self, prepared: Tokenized, usage: Usage) -> Json:
        token_ids, with_texts = prepared
        return {
            "count": len(token_ids),
            "max_model_len": self.llm.max_model_len,
            "tokens": iter(token_ids),
            "token_strs": map(self.llm.tokenizer.token_text, token_ids) if with_texts else None,
        }


class Detokenize(Query[list[int]]):
    path = "/detokenize"

    def prepare(self, fields: Json, key_index: int | None) -> list[int]:
        body, size = DetokenizeBody.parse(fields), self.llm.config.vocab_size
        self.catalog.card(body.model)
        if len(body.tokens) > (most := _most_tokens(self.llm)):
            raise ArgumentError(f"tokens may have at most {most:,} ids")
        for token in body.tokens:
            if not 0 <= token < size:
                raise ArgumentError(f"token id {token} is outside the vocabulary (0 to {size - 1})")
        return body.tokens

    def answer(self, prepared: list[int], usage: Usage) -> Json:
        return {"prompt": Encoded(string_fragments(text_pieces(self.llm.tokenizer, prepared)))}


class CountTokens(Query[int]):
    path = "/v1/messages/count_tokens"

    def prepare(self, fields: Json, key_index: int | None) -> int:
        body = PromptFields.parse(fields)
        self.catalog.card(body.model)
        return len(_chat_tokens(self.llm, body.chat()))

    def answer(self, prepared: int, usage: Usage) -> Json:
        return {"input_tokens": prepared}


def _most_tokens(llm: LLM) -> int:
    return max(limits.MAX_TOKENIZED, llm.max_model_len)


def _chat_tokens(llm: LLM, chat: Chat) -> list[int]:
    pixels, limit = limits.MAX_IMAGE_PIXELS, _most_tokens(llm)
    if chat.has_images():  # They are embedded, and the context is what bounds that work.
        move_to("images")
        limit = llm.max_model_len
    elif chat.options.tools:
        move_to("grammars")
    return llm.prepare_chat(chat.messages, pixels, chat.options, limit=limit).token_ids
