"""`LLM`: checks what the caller gives, and hands it to the engine."""

import os
from collections import abc
from typing import Any, Self

import torch

from braze import settings
from braze.errors import ArgumentError, ArgumentTypeError, ContextLengthError, NumericalError
from braze.llm.cache.sizing import Capacity
from braze.llm.engine.request import Request, Stream, checked_token_ids
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.images import shrunk
from braze.llm.loading import ModelFiles
from braze.llm.outputs import RequestOutput
from braze.llm.progress import progress_bar
from braze.llm.sampling.params import SamplingParams
from braze.llm.sources.adapter import Adapter
from braze.llm.sources.adapter_cache import AdapterCache, LoRARequest
from braze.llm.text.messages import read_messages
from braze.ops.selection import select_device

PromptInput = str | abc.Mapping[str, Any]
Conversation = abc.Sequence[abc.Mapping[str, Any]]
ParamsInput = SamplingParams | abc.Sequence[SamplingParams] | None
LoraInput = LoRARequest | abc.Sequence[LoRARequest | None] | None


class LLM:
    """A language model, ready to generate. Several threads may share one.

    Args:
        model: A name on the Hugging Face hub, a folder, or a GGUF file.
        quantization: "auto", "int8", "int4" or "none". By default, the setting.
        device: "auto", "cpu", or another PyTorch device. By default, the setting.
        max_model_len: The most tokens in a prompt and its output. By default, the model's limit.
        kv_cache_tokens: The tokens that the KV cache holds, over all sequences.
        enable_prefix_caching: Reuse the keys and values of prompts that start alike.
        tensor_parallel_size: How many ranks split each layer.
        pipeline_parallel_size: How many stages the layers are shared out over.
        data_parallel_size: How many replicas the requests are shared out over.
        enable_expert_parallel: Whether replicas share out a mixture's experts. By default they do.
        enable_lora: Needed by vLLM, and without effect here: any adapters work as they come.
        max_loras: Likewise.
        max_lora_rank: Likewise.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantization: str | None = None,
        device: str | torch.device | None = None,
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        data_parallel_size: int = 1,
        enable_expert_parallel: bool | None = None,
        enable_lora: bool = True,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentTypeError(
                f"model must be a hub name, a folder or a GGUF file, not {model!r:.80}"
            )
        for name, count in (("max_model_len", max_model_len), ("kv_cache_tokens", kv_cache_tokens)):
            if count is not None:
                _check_count(name, count)
        sizes = tensor_parallel_size, pipeline_parallel_size, data_parallel_size
        for kind, size in zip(("tensor", "pipeline", "data"), sizes, strict=True):
            _check_count(f"{kind}_parallel_size", size)
        _check_flag("enable_prefix_caching", enable_prefix_caching)
        if enable_expert_parallel is not None:
            _check_flag("enable_expert_parallel", enable_expert_parallel)
        capacity = Capacity(max_model_len, kv_cache_tokens, enable_prefix_caching)
        given = {"quantization": quantization, "device": None if device is None else str(device)}
        overrides = {name: value for name, value in given.items() if value is not None}
        with settings.override(**overrides), torch.inference_mode():
            self.device = select_device()
            files = ModelFiles(model, self.device, capacity, sizes, enable_expert_parallel)
            loaded = files.load()
        self.engine, self.max_model_len, self.weight_bytes, self._vision, self.quantization = loaded
        self.tokenizer, self.config = files.tokenizer, files.config
        self.sampling_defaults = files.sampling_defaults
        try:
            self._warm_up(data_parallel_size)
        except BaseException:
            self.close()
            raise
        self._adapters = AdapterCache(self.engine.layer_shapes)

    def generate(
        self,
        prompts: PromptInput | abc.Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoraInput = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a string, or `{"prompt_token_ids": [...]}`.

        `use_tqdm`, which is vLLM's name for it, shows a progress bar if stderr is a terminal.
        `lora_request` is one adapter for all prompts, or a list with one (or None) for each.
        """
        if isinstance(prompts, str | bytes | abc.Mapping) or not isinstance(prompts, abc.Iterable):
            prompts = [prompts]
        return self._complete(
            [self.prepare_prompt(prompt) for prompt in prompts],
            sampling_params,
            lora_request,
            use_tqdm,
        )

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoraInput = None,
    ) -> list[RequestOutput]:
        """Answer a conversation (a list of `{"role": ..., "content": ...}`), or a list of them."""
        several = isinstance(messages, list | tuple) and any(
            isinstance(item, list | tuple) for item in messages
        )
        conversations: abc.Sequence[Any] = messages if several else [messages]
        return self._complete(
            [self.prepare_chat(each) for each in conversations],
            sampling_params,
            lora_request,
            use_tqdm,
        )

    def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Iterate over pieces of the text that `generate` gives, or `chat` for a conversation."""
        chat = isinstance(prompt, list | tuple)
        request = self.new_request(
            self.prepare_chat(prompt) if chat else self.prepare_prompt(prompt),
            sampling_params,
            adapter=self.load_adapter(lora_request),
        )
        if len(request.sequences) > 1:
            raise ArgumentError(f"stream gives one completion, but n is {len(request.sequences)}")
        return Stream(self.engine, request)

    def logits(
        self, token_ids: abc.Iterable[int], *, lora_request: LoRARequest | None = None
    ) -> torch.Tensor:
        """The float32 logits that follow each token, as [tokens, vocabulary]."""
        prompt = Prompt(None, self._checked_prompt(token_ids, room=0))
        shape = len(prompt.token_ids), self.config.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        sequence = Sequence(
            prompt,
            SamplingParams(),
            self.tokenizer,
            self.max_model_len,
            adapter=self.load_adapter(lora_request),
            prompt_logits=logits,
        )
        self._finish([sequence])
        if sequence.error:
            raise sequence.error
        return logits

    def close(self) -> None:
        """Free the model, and end any ranks. Requests still running raise `StateError`."""
        self.engine.close()
        self._vision, self._adapters = None, AdapterCache({})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _warm_up(self, replicas: int) -> None:
        """Launch every kernel once, so that no request waits for the compiler."""
        params = SamplingParams(max_tokens=2, ignore_eos=True, n=replicas)
        self._finish(self.new_request(Prompt(None, [0, 0][: self.max_model_len]), params).sequences)

    def prepare_prompt(self, prompt: object) -> Prompt:
        if isinstance(prompt, abc.Mapping) and prompt.keys() == {"prompt_token_ids"}:
            return Prompt(None, self._checked_prompt(prompt["prompt_token_ids"]))
        if isinstance(prompt, abc.Mapping) and prompt.keys() == {"prompt"}:
            prompt = prompt["prompt"]
        if not isinstance(prompt, str):
            raise ArgumentTypeError(
                f"a prompt is a string or {{'prompt_token_ids': [...]}}, not {prompt!r:.80}"
            )
        token_ids = self.tokenizer.encode(prompt, limit=self.max_model_len) if prompt else []
        return Prompt(prompt, self._checked_prompt(token_ids))

    def prepare_chat(self, messages: Any, most_pixels: int | None = None) -> Prompt:
        """Images are scaled down, if need be, to share `most_pixels`."""
        self.engine.check_open()
        conversation, pictures = read_messages(messages, sees=self._vision is not None)
        text, token_ids = self.tokenizer.encode_chat(conversation, limit=self.max_model_len)
        token_ids = self._checked_prompt(token_ids)
        if self._vision is None or not pictures:
            return Prompt(text, token_ids, is_chat=True)
        if most_pixels is not None:
            pictures = [shrunk(each, most_pixels // len(pictures)) for each in pictures]
        token_ids, images = self._vision.insert(token_ids, pictures, self.max_model_len)
        return Prompt(text, token_ids, images, is_chat=True)

    def _checked_prompt(self, values: object, room: int = 1) -> list[int]:
        token_ids = checked_token_ids(values, self.config.vocab_size, "the prompt")
        if not token_ids:
            raise ArgumentError("the prompt is empty")
        if len(token_ids) + room > self.max_model_len:
            raise ContextLengthError(
                f"the prompt has {len(token_ids)} tokens, but the context holds "
                f"{self.max_model_len} (max_model_len){', the output included' if room else ''}"
            )
        return token_ids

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
        params: object,
        cache_salt: bytes = b"",
        adapter: Adapter | None = None,
    ) -> Request:
        """Only requests with the same `cache_salt` and adapter share the prefix cache's entries."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise ArgumentTypeError(f"expected SamplingParams, not {params!r:.80}")
        checked_token_ids(params.stop_token_ids, self.config.vocab_size, "stop_token_ids")
        arguments = prompt, params.with_defaults(self.sampling_defaults), self.tokenizer
        sequences = [
            Sequence(
                *arguments, self.max_model_len, index=index, cache_salt=cache_salt, adapter=adapter
            )
            for index in range(params.n)
        ]
        return Request(prompt, sequences)

    def _complete(
        self, prompts: list[Prompt], params: ParamsInput, lora: LoraInput, use_tqdm: bool
    ) -> list[RequestOutput]:
        _check_flag("use_tqdm", use_tqdm)
        each_params = _one_each(params, "SamplingParams", len(prompts))
        loras = _one_each(lora, "LoRARequests", len(prompts))
        adapters: dict[object, Adapter | None] = {}  # Each folder is looked at once.
        requests = []
        for prompt, own_params, own_lora in zip(prompts, each_params, loras, strict=True):
            key = own_lora.lora_path if isinstance(own_lora, LoRARequest) else id(own_lora)
            if key not in adapters:
                adapters[key] = self.load_adapter(own_lora)
            requests.append(self.new_request(prompt, own_params, adapter=adapters[key]))
        self._finish([sequence for request in requests for sequence in request.sequences], use_tqdm)
        results = [request.output() for request in requests]
        for index, request in enumerate(requests):
            for sequence in request.sequences:
                if sequence.error:
                    raise NumericalError(f"prompt {index}: {sequence.error}", results)
        return results

    def _finish(self, sequences: list[Sequence], shows_progress: bool = False) -> None:
        try:
            self.engine.add(sequences)
            with progress_bar("Generating", len(sequences), shown=shows_progress) as advance:
                for sequence in sequences:
                    while not sequence.finish_reason:
                        self.engine.step(offline=True)
                    advance(1)
        finally:
            self.engine.cancel(sequences)


def _one_each(given: Any, name: str, prompts: int) -> abc.Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * prompts
    if len(each) != prompts:
        raise ArgumentError(f"{len(each)} {name} were given for {prompts} prompts")
    return each


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")


def _check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")
