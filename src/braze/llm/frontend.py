"""From what a caller gives to checked requests, whoever then steps the engine."""

from collections import abc
from functools import partial
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.arguments import naming_prompt, one_each
from braze.llm.engine.loop import Engine
from braze.llm.engine.request import Request, Requests
from braze.llm.engine.sequence import Prompt
from braze.llm.images import Vision
from braze.llm.loading import ModelFiles
from braze.llm.outputs import RequestOutput
from braze.llm.pooling.pooler import Pooler
from braze.llm.prompts import Prompts
from braze.llm.sampling.params import SamplingParams
from braze.llm.sources.adapter import Adapter
from braze.llm.sources.adapter_cache import AdapterCache, LoRARequest
from braze.llm.text.chat_options import ChatKeywords, ChatOptions

PromptInput = str | abc.Mapping[str, Any]
Conversation = abc.Sequence[abc.Mapping[str, Any]]
ParamsInput = SamplingParams | abc.Sequence[SamplingParams] | None
LoraInput = LoRARequest | abc.Sequence[LoRARequest | None] | None


class Frontend:
    """The part of `LLM` that makes requests, and runs none. Any thread may call it."""

    def __init__(
        self,
        files: ModelFiles,
        engine: Engine,
        max_model_len: int,
        vision: Vision | None,
        sampling_defaults: dict[str, float | int],
        seed: int | None,
    ) -> None:
        self.engine, self.max_model_len = engine, max_model_len
        self.tokenizer, self.config = files.tokenizer, files.config
        self.sampling_defaults = sampling_defaults
        self._pooler = files.pooling.pooler if files.pooling else None
        limits = self.config.vocab_size, max_model_len
        self._prompts = Prompts(self.tokenizer, *limits, vision)
        self._requests = Requests(self.tokenizer, *limits, seed)
        self._adapters = AdapterCache({})

    @property
    def pooler(self) -> Pooler:
        """What makes the sequences of `embed` and `score`. Raises for a model that generates."""
        if self._pooler is None:
            raise ArgumentError(
                "this model generates text, and gives no embeddings or scores; load an embedding "
                'model or a reranker, or this one with runner="pooling" (--runner pooling)'
            )
        return self._pooler

    def prompt_requests(
        self, prompts: object, params: ParamsInput, lora: LoraInput
    ) -> list[Request]:
        """Those of a call of `generate`."""
        if isinstance(prompts, str | bytes | abc.Mapping) or not isinstance(prompts, abc.Iterable):
            return self._requests_for(self.prepare_prompt, [prompts], params, lora)
        return self._requests_for(self.prepare_prompt, list(prompts), params, lora)

    def chat_requests(
        self, messages: Any, params: ParamsInput, lora: LoraInput, options: ChatKeywords
    ) -> list[Request]:
        """Those of a call of `chat`."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: abc.Sequence[Any] = messages if several else [messages]
        prepare = partial(self.prepare_chat, options=ChatOptions.of(options))
        return self._requests_for(prepare, conversations, params, lora)

    def stream_request(
        self,
        prompt: object,
        params: SamplingParams | None,
        lora: LoRARequest | None,
        options: ChatKeywords,
    ) -> Request:
        """That of a call of `stream`."""
        is_chat = isinstance(prompt, list | tuple)
        if options and not is_chat:
            raise ArgumentError(f"{', '.join(options)} can be given only with a conversation")
        as_chat = partial(self.prepare_chat, options=ChatOptions.of(options))
        prepare = as_chat if is_chat else self.prepare_prompt
        request = self._request(prepare, prompt, params, self.load_adapter(lora))
        if len(request.sequences) > 1:
            raise ArgumentError(f"stream gives one completion, but n is {len(request.sequences)}")
        return request

    def prepare_prompt(self, prompt: object, *, truncate: int | None = None) -> Prompt:
        """`truncate` is the request's `truncate_prompt_tokens`."""
        self._check_generates()
        return self._prompts.text(prompt, truncate)

    def prepare_chat(
        self,
        messages: Any,
        most_pixels: int | None = None,
        options: ChatOptions | None = None,
        *,
        truncate: int | None = None,
        limit: int | None = None,
    ) -> Prompt:
        """Images are scaled down, if need be, to share `most_pixels`.

        A prompt that is only to be counted may have `limit` tokens, whatever the context holds.
        """
        self._check_generates()
        self.engine.check_open()
        prompts = self._prompts if limit is None else self._prompts.with_limit(limit)
        return prompts.chat(messages, most_pixels, options or ChatOptions(), truncate)

    def prepare_grammars(self) -> None:
        """For a server, so that no client's grammar stalls the others.

        It indexes the vocabulary now, which holds the GIL. And from here on, a request whose
        grammar keeps slowing the steps fails, and all grammars share a budget of memory.
        """
        if self._pooler is not None:
            return
        self._requests.grammars.is_shared = True
        self._requests.grammars.index()

    def load_adapter(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter as its files now are, checked against this model."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            raise ArgumentTypeError(f"lora_request must be a LoRARequest, not {request!r:.80}")
        self.engine.check_open()
        return self._adapters.load(request)

    def new_request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: bytes = b"",
        adapter: Adapter | None = None,
    ) -> Request:
        """Check and copy `params`, and compile any grammar, which releases the GIL.

        Only requests with the same `cache_salt` and adapter share the prefix cache's entries.
        """
        params = params.with_defaults(self.sampling_defaults)
        return self._requests.new(prompt, params, cache_salt, adapter)

    def _check_generates(self) -> None:
        if self._pooler is not None:
            raise ArgumentError(
                "this is a pooling model, which generates no text: use `embed` or `score`, or "
                "/v1/embeddings or /v1/rerank"
            )

    def _request(
        self,
        prepare: abc.Callable[..., Prompt],
        prompt: object,
        params: object,
        adapter: Adapter | None,
    ) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise ArgumentTypeError(f"expected SamplingParams, not {params!r:.80}")
        prepared = prepare(prompt, truncate=params.truncate_prompt_tokens)
        return self.new_request(prepared, params, b"", adapter)

    def _requests_for(
        self,
        prepare: abc.Callable[..., Prompt],
        prompts: abc.Sequence[object],
        params: ParamsInput,
        lora: LoraInput,
    ) -> list[Request]:
        each_params = one_each(params, "SamplingParams", len(prompts))
        loras = one_each(lora, "LoRARequests", len(prompts))
        adapters: dict[object, Adapter | None] = {}  # Each folder is looked at once.
        requests = []
        for index, (prompt, own_lora) in enumerate(zip(prompts, loras, strict=True)):
            key = own_lora.lora_path if isinstance(own_lora, LoRARequest) else id(own_lora)
            with naming_prompt(index, len(prompts)):
                if key not in adapters:
                    adapters[key] = self.load_adapter(own_lora)
                requests.append(self._request(prepare, prompt, each_params[index], adapters[key]))
        return requests


def results_of(requests: list[Request]) -> list[RequestOutput]:
    """Of requests that have ended. If one failed, its error is raised, and holds them all."""
    results = [request.output() for request in requests]
    for index, request in enumerate(requests):
        for sequence in request.sequences:
            if sequence.error:
                raise type(sequence.error)(f"prompt {index}: {sequence.error}", results)
    return results
