"""From the fields of a request that generates, in any wire format, to a job."""

from collections.abc import Iterator
from functools import cache

from braze.errors import BrazeError
from braze.llm import LLM, Prompt, Sequence
from braze.server import limits
from braze.server.access import cache_salt
from braze.server.catalog import Catalog
from braze.server.encoding import Json, encode
from braze.server.errors import ApiError
from braze.server.events import Echo
from braze.server.job import ReplyJob, batch_tokens, check_batch
from braze.server.protocols.base import GenerationRequest, Protocol
from braze.server.tokens import Positions, text_pieces
from braze.server.workers import move_to


class Preparer:
    def __init__(self, llm: LLM, catalog: Catalog) -> None:
        self._llm, self._catalog = llm, catalog
        self._token_bytes = cache(llm.tokenizer.token_bytes)

    def prepare(self, protocol: Protocol, key_index: int | None, fields: Json) -> ReplyJob:
        """All that can be wrong with a request shows here, before the engine sees it."""
        request = protocol.parse(fields)
        protocol.model = model = self._catalog.card(request.model)["id"]
        if request.chat and request.chat.has_images():
            move_to("images")
        elif (request.chat and request.chat.options.tools) or request.params.bad_words:
            move_to("grammars")
        elif len(request.prompts) > limits.MAX_CHOICES:
            move_to("large")
        if request.params.truncate_prompt_tokens:
            _check_truncated(request)
        adapter, salt = self._catalog.adapter(model), cache_salt(key_index, request.cache_salt)
        prompts: list[list[Sequence]] = []
        echoes: list[Echo | None] = []
        tokens = 0
        try:
            for prompt in self._prompts(request):  # After one that fails, no more are tokenised.
                self._check_room(len(prompt.token_ids), request.needed_tokens)
                made = self._llm.new_request(prompt, request.params, salt, adapter)
                prompts.append(made.sequences)
                echoes += [self._echo(request, prompt, made.sequences[0])] * len(made.sequences)
                tokens += sum(map(batch_tokens, made.sequences))
                check_batch(len(echoes), tokens)
        except (ApiError, BrazeError) as error:
            if len(request.prompts) <= 1:
                raise
            raise ApiError.of(error, f"prompt {len(prompts)}: ") from None
        return ReplyJob(
            prompts,
            echoes,
            self._token_bytes,
            streams=request.stream,
            scores_only=request.scores_only,
        )

    def _prompts(self, request: GenerationRequest) -> Iterator[Prompt]:
        llm, truncate = self._llm, request.params.truncate_prompt_tokens
        if truncate == -1:
            truncate = max(llm.max_model_len - request.needed_tokens, 1)
        if chat := request.chat:
            pixels = limits.MAX_IMAGE_PIXELS
            yield llm.prepare_chat(chat.messages, pixels, chat.options, truncate=truncate)
        for prompt in request.prompts:
            yield llm.prepare_prompt(prompt, truncate=truncate)

    def _check_room(self, prompt_tokens: int, needed_tokens: int) -> None:
        if prompt_tokens + needed_tokens > self._llm.max_model_len:
            message = (
                f"the prompt's {prompt_tokens} tokens and max_tokens of {needed_tokens} "
                f"exceed the context of {self._llm.max_model_len}"
            )
            raise ApiError(400, message, code="context_length_exceeded", param="max_tokens")

    def _echo(self, request: GenerationRequest, prompt: Prompt, sequence: Sequence) -> Echo | None:
        is_scored = request.params.prompt_logprobs is not None
        if not (request.echo or is_scored):
            return None
        tokenizer, token_ids = self._llm.tokenizer, prompt.token_ids
        scored = sequence.prompt_logprobs, range(len(token_ids) - 1), token_ids, 1
        given = prompt.text if request.echo and not request.params.truncate_prompt_tokens else None
        return Echo(
            lambda: "".join(text_pieces(tokenizer, token_ids)) if given is None else given,
            self._token_bytes(token_ids[0]),
            Positions(*scored, self._token_bytes) if is_scored else None,
        )


def _check_truncated(request: GenerationRequest) -> None:
    texts = [each for each in request.prompts if isinstance(each, str)]
    if len(encode(request.chat.messages if request.chat else texts)) > limits.MAX_TRUNCATED_BYTES:
        message = f"text that is to be truncated may take {limits.MAX_TRUNCATED_BYTES:,} bytes"
        raise ApiError(400, message, param="truncate_prompt_tokens")
