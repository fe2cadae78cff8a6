"""OpenAI's older completions, which continue a prompt."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from braze.server import limits
from braze.server.errors import ApiError
from braze.server.events import Candidate, Position, Text
from braze.server.protocols.base import GenerationRequest, Json
from braze.server.protocols.openai import (
    Body,
    OpenAIProtocol,
    TopCount,
    bytes_name,
    finite_logprob,
    token_name,
)

_DEFAULT_MAX_TOKENS = 16


class CompletionsBody(Body):
    prompt: Any
    logprobs: TopCount | None = None

    def prompts(self) -> list[object]:
        """`prompt` is text or token ids, or a list of either."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) * self.n > limits.MAX_CHOICES:
            message = f"the number of prompts times n may be at most {limits.MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        if not all(isinstance(each, str) or _is_token_ids(each) for each in prompts):
            message = "prompt must be a string, a list of integers, or a list of either"
            raise ApiError(400, message, param="prompt")
        return [each if isinstance(each, str) else {"prompt_token_ids": each} for each in prompts]


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)  # Not a bool.


class CompletionsProtocol(OpenAIProtocol):
    path = "/v1/completions"
    id_prefix = "cmpl"
    answer_object = chunk_object = "text_completion"

    def parse(self, fields: Json) -> GenerationRequest:
        body = CompletionsBody.parse(fields)
        params = body.sampling_params(
            max_tokens=body.max_tokens or _DEFAULT_MAX_TOKENS, logprobs=body.logprobs
        )
        self._begin(body, params)
        self._offsets: Counter[int] = Counter()  # of each choice's next token in its text
        return GenerationRequest(
            model=body.model,
            params=params,
            needed_tokens=body.max_tokens or 1,
            stream=body.stream,
            cache_salt=body.cache_salt or "",
            prompts=body.prompts(),
        )

    def _content(self, text: Text, *, is_chunk: bool) -> Json:
        logprobs = None if text.logprobs is None else self._columns(text.choice, text.logprobs)
        return {"text": text.text, "logprobs": logprobs}

    def _columns(self, choice: int, positions: Iterable[Position]) -> Json:
        """The large column is encoded first, and fills the three small ones as it goes."""
        tokens: list[str] = []
        logprobs: list[float] = []
        offsets: list[int] = []

        def tops() -> Iterator[Json]:
            for chosen, ranked in positions:
                names = _distinct_names(ranked)
                tokens.append(names[ranked.index(chosen)])
                logprobs.append(finite_logprob(chosen))
                offsets.append(self._offsets[choice])
                # A character counts at its first byte.
                self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in chosen.utf8)
                yield dict(zip(names, map(finite_logprob, ranked), strict=True))

        return {
            "top_logprobs": tops(),
            "tokens": iter(tokens),
            "token_logprobs": iter(logprobs),
            "text_offset": iter(offsets),
        }


def _distinct_names(ranked: list[Candidate]) -> list[str]:
    """Names are keys here, and tokens can share a text, as `A` and `<0x41>` do.

    The likeliest keeps it. The next is named by its bytes, and any further one by its id.
    """
    names: list[str] = []
    for candidate in ranked:
        name = token_name(candidate)
        if name in names:
            name = bytes_name(candidate)
        names.append(f"token_id:{candidate.token_id}" if name in names else name)
    return names
