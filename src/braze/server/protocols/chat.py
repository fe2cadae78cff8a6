"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from braze.server import limits
from braze.server.errors import ApiError
from braze.server.events import Candidate, Position, Text
from braze.server.protocols.base import GenerationRequest, Json
from braze.server.protocols.openai import (
    Body,
    OpenAIProtocol,
    Strict,
    TokenCount,
    TopCount,
    finite_logprob,
    meaningful,
    token_name,
)


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any  # The engine checks it.
    name: str | None = None

    @field_validator("content")
    @classmethod
    def _limit_parts(cls, content: Any) -> Any:
        if isinstance(content, list) and len(content) > limits.MAX_MESSAGES:
            raise ValueError(f"a message may have at most {limits.MAX_MESSAGES} parts")
        return content


class ChatBody(Body):
    messages: Annotated[list[Message], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_empty_fields(cls, messages: Any) -> Any:
        """Clients send an answer back as they got it, with every field that it lacks as null."""
        if not isinstance(messages, list):
            return messages
        return list(map(meaningful, messages[: limits.MAX_MESSAGES + 1]))

    def conversation(self) -> list[dict[str, Any]]:
        """Chat templates know "developer" by its older name."""
        return [
            message.model_dump(exclude_none=True)
            | {"role": "system" if message.role == "developer" else message.role}
            for message in self.messages
        ]


class ChatProtocol(OpenAIProtocol):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl"
    answer_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def parse(self, fields: Json) -> GenerationRequest:
        body = ChatBody.parse(fields)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        max_tokens = body.max_completion_tokens or body.max_tokens
        params = body.sampling_params(
            max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None
        )
        self._begin(body, params)
        self._top_count = body.top_logprobs
        return GenerationRequest(
            model=body.model,
            params=params,
            needed_tokens=max_tokens or 1,
            stream=body.stream,
            cache_salt=body.cache_salt or "",
            messages=body.conversation(),
        )

    def stream_start(self, choices: int) -> Iterator[str]:
        delta = {"role": "assistant", "content": ""}
        for index in range(choices):
            yield from self._chunk(
                choices=[{"index": index, "delta": delta, "finish_reason": None}]
            )

    def _content(self, text: Text, *, is_chunk: bool) -> Json:
        logprobs = None if text.logprobs is None else {"content": map(self._entry, text.logprobs)}
        if is_chunk:
            return {"delta": {"content": text.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": text.text}, "logprobs": logprobs}

    def _entry(self, position: Position) -> Json:
        top = list(map(_describe, position.ranked[: self._top_count]))
        return _describe(position.chosen) | {"top_logprobs": top}


def _describe(candidate: Candidate) -> Json:
    return {
        "token": token_name(candidate),
        "logprob": finite_logprob(candidate),
        "bytes": list(candidate.utf8),
    }
