"""OpenAI's older completions, which continue a prompt."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import Field

from braze.llm import Content
from braze.server import limits
from braze.server.encoding import Json
from braze.server.errors import ApiError
from braze.server.events import Candidate, Echo, Output, Position
from braze.server.protocols.base import GenerationRequest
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
    idle = {**Body.idle, "suffix": ("",), "add_special_tokens": (True,)}

    prompt: Any
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False

    def prompts(self) -> list[object]:
        """`prompt` is text or token ids, or a list of either."""
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) * self.n > limits.MAX_BATCH_CHOICES:
            message = f"the number of prompts times n may be at most {limits.MAX_BATCH_CHOICES}"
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
        if body.max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
            raise ApiError(400, "max_tokens of 0 needs echo or prompt_logprobs", param="max_tokens")
        counts = body.prompt_logprobs, body.logprobs if body.echo else None
        params = body.params(
            max_tokens=_DEFAULT_MAX_TOKENS if body.max_tokens is None else max(body.max_tokens, 1),
            logprobs=body.logprobs,
            prompt_logprobs=max((each for each in counts if each is not None), default=None),
        )
        self._begin(body, params)
        self._echoes, self._top_count = body.echo, body.logprobs or 0
        self._offsets: Counter[int] = Counter()  # of each choice's next token in its text
        return GenerationRequest(
            model=body.model,
            params=params,
            needed_tokens=body.max_tokens or 1,
            stream=body.stream,
            cache_salt=body.cache_salt,
            prompts=body.prompts(),
            echo=body.echo,
            scores_only=body.max_tokens == 0,
        )

    def _content(self, output: Output, *, is_chunk: bool) -> Json:
        echo = output.prompt if self._echoes else None
        echoed = echo.text() if echo else ""
        text = "".join(delta.text for delta in output.deltas if isinstance(delta, Content))
        logprobs = None
        if output.logprobs is not None:
            logprobs = self._columns(output.choice, echo, len(echoed), output.logprobs)
        return {"text": echoed + text, "logprobs": logprobs, **self._prompt_logprobs(output.prompt)}

    def _columns(
        self, choice: int, echo: Echo | None, echoed: int, positions: Iterable[Position]
    ) -> Json:
        """The large column is encoded first, and fills the three small ones as it goes."""
        tokens: list[str] = []
        logprobs: list[float | None] = []
        offsets: list[int] = []

        def tops(positions: Iterable[Position], widths: list[int]) -> Iterator[Json]:
            for chosen, ranked in positions:
                listed = list(dict.fromkeys((*ranked[: self._top_count], chosen)))
                names = _distinct_names(listed)
                tokens.append(names[listed.index(chosen)])
                logprobs.append(finite_logprob(chosen))
                widths.append(_characters(chosen.utf8))
                yield dict(zip(names, map(finite_logprob, listed), strict=True))

        def all_tops() -> Iterator[Json | None]:
            if echo is not None:
                tokens.append(token_name(echo.first_token))
                logprobs.append(None)
                yield None
                widths = [_characters(echo.first_token)]
                yield from tops(echo.logprobs or (), widths)
                # The tokens may begin with what the text lacks: a BOS, or SentencePiece's space.
                starts = accumulate(widths[:-1], initial=echoed - sum(widths))
                offsets.extend(max(start, 0) for start in starts)
                self._offsets[choice] = echoed
            widths = []
            yield from tops(positions, widths)
            offsets.extend(accumulate(widths, initial=self._offsets[choice]))
            self._offsets[choice] = offsets.pop()

        return {
            "top_logprobs": all_tops(),
            "tokens": iter(tokens),
            "token_logprobs": iter(logprobs),
            "text_offset": iter(offsets),
        }


def _characters(utf8: bytes) -> int:
    """A character counts at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _distinct_names(ranked: list[Candidate]) -> list[str]:
    """Names are keys here, and tokens can share a text, as `A` and `<0x41>` do.

    The likeliest keeps it. The next is named by its bytes, and any further one by its id.
    """
    names: list[str] = []
    for candidate in ranked:
        name = token_name(candidate.utf8)
        if name in names:
            name = bytes_name(candidate.utf8)
        names.append(f"token_id:{candidate.token_id}" if name in names else name)
    return names
