"""`LLM`: checks what the caller gives, and hands it to the engine."""

import os
from collections import abc
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch

from braze import settings
from braze.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, warn_once
from braze.llm.arguments import (
    check_flag,
    check_ranks,
    check_vllm_options,
    checked_capacity,
)
from braze.llm.engine.request import Request, Stream
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.engine.speculation.config import SpeculativeConfig
from braze.llm.frontend import (
    Conversation,
    Frontend,
    LoraInput,
    ParamsInput,
    PromptInput,
    results_of,
)
from braze.llm.loading import LoadOptions, ModelFiles
from braze.llm.outputs import RequestOutput
from braze.llm.pooling import offline
from braze.llm.pooling.params import EmbeddingRequestOutput, PoolingParams, ScoringRequestOutput
from braze.llm.progress import progress_bar
from braze.llm.sampling.params import SamplingParams
from braze.llm.sources.adapter_cache import AdapterCache, LoRARequest
from braze.llm.text.chat_options import ChatKeywords
from braze.ops.selection import select_device
from braze.runtime.memory import if_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class LLM(Frontend):
    """A language model, ready to generate, or to embed or score. Several threads may share one.

    Args:
        model: A name on the Hugging Face hub, a folder, or a GGUF file.
        quantization: "auto", "int8", "int4" or "none". By default, the setting.
        device: "auto", "cpu", or another PyTorch device. By default, the setting.
        revision: A branch, tag or commit of a model on the hub.
        tokenizer: A hub name or a folder, whose tokenizer and chat template replace the model's.
        dtype: Has no effect. Arithmetic is float32, and `quantization` decides the weights.
        model_impl: "braze" for a native family, "transformers", or "auto" for the first that can.
        trust_remote_code: Fetch and run the Python code that comes with the model, if it needs it.
        seed: Requests with no seed of their own draw one from this, in the order they are made.
        generation_config: "auto" takes sampling defaults from the model's files; "vllm" does not.
        max_model_len: The most tokens in a prompt and its output. By default, the model's limit;
            with LongRoPE, its original one.
        kv_cache_dtype: "auto", "float16" or "int8". By default, the setting.
        kv_cache_tokens: The tokens that the KV cache holds, over all sequences.
        enable_prefix_caching: Reuse the keys and values of prompts that start alike.
        speculative_config: Where drafts come from: `{"method": "ngram"}`, which is the default,
            "mtp" or "none"; or `{"model": draft}`.
        tensor_parallel_size: How many ranks split each layer.
        pipeline_parallel_size: How many stages the layers are shared out over.
        data_parallel_size: How many replicas the requests are shared out over.
        enable_expert_parallel: Whether replicas share out a mixture's experts. By default they do.
        runner: "generate", "pooling" (embeddings and scores), or "auto": as the files say.
        convert: "embed" is the same as `runner="pooling"`.
        task: The older name of `runner`, with "embed" or "score" for "pooling".
        pooler_config: `pooling_type` and `use_activation`, in place of what the files say.
        vllm_options: Those that no answer depends on, such as `enforce_eager`, have no effect.
            Others are refused.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantization: str | None = None,
        device: str | torch.device | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        dtype: str | torch.dtype = "auto",
        model_impl: str = "auto",
        trust_remote_code: bool = False,
        seed: int | None = None,
        generation_config: str = "auto",
        max_model_len: int | None = None,
        kv_cache_dtype: str | None = None,
        kv_cache_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        speculative_config: abc.Mapping[str, object] | None = None,
        tensor_parallel_size: int = 1,
        pipeline_parallel_size: int = 1,
        data_parallel_size: int = 1,
        enable_expert_parallel: bool | None = None,
        runner: str = "auto",
        convert: str = "auto",
        task: str = "auto",
        pooler_config: abc.Mapping[str, object] | None = None,
        **vllm_options: object,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentTypeError(
                f"model must be a hub name, a folder or a GGUF file, not {model!r:.80}"
            )
        check_vllm_options(vllm_options)
        seed = SamplingParams(seed=seed).seed
        if generation_config not in ("auto", "vllm"):
            raise ArgumentError(f"generation_config is 'auto' or 'vllm', not {generation_config!r}")
        capacity = checked_capacity(max_model_len, kv_cache_tokens, enable_prefix_caching)
        sizes = tensor_parallel_size, pipeline_parallel_size, data_parallel_size
        check_ranks(sizes, enable_expert_parallel)
        options = LoadOptions(
            revision=revision,
            tokenizer=tokenizer,
            dtype=dtype,
            model_impl=model_impl,
            trust_remote_code=trust_remote_code,
            runner=runner,
            convert=convert,
            task=task,
            pooler_config=pooler_config,
            speculation=SpeculativeConfig.of(speculative_config),
        )
        given = {"quantization": quantization, "device": None if device is None else str(device)}
        given["kv_cache_dtype"] = kv_cache_dtype
        overrides = {name: value for name, value in given.items() if value is not None}
        with settings.override(**overrides), torch.inference_mode():
            self.device = select_device()
            if self.device.type != "cpu" and vllm_options.get("gpu_memory_utilization"):
                warn_once("gpu_memory_utilization has no effect; kv_cache_tokens sizes the cache")
            files = ModelFiles(model, self.device, capacity, sizes, enable_expert_parallel, options)
            loaded = files.load()
        engine, max_model_len, self.weight_bytes, vision, self.quantization = loaded
        wants_floats = dtype in ("float", "float32", torch.float32) and quantization is None
        if wants_floats and self.quantization in ("int8", "int4"):
            warn_once(
                f"dtype is float32, but the weights are quantised to {self.quantization}; "
                'quantization="none" keeps them as they are stored'
            )
        defaults = files.sampling_defaults if generation_config == "auto" else {}
        super().__init__(files, engine, max_model_len, vision, defaults, seed)
        try:
            self._warm_up(data_parallel_size)
        except BaseException:
            self.close()
            raise
        self._adapters = AdapterCache(self.engine.layer_shapes)  # Some ranks know them only now.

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
        return self._complete(
            self.prompt_requests(prompts, sampling_params, lora_request), use_tqdm
        )

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        use_tqdm: bool = False,
        lora_request: LoraInput = None,
        **options: Unpack[ChatKeywords],
    ) -> list[RequestOutput]:
        """Answer a conversation (a list of `{"role": ..., "content": ...}`), or a list of them.

        `options` are the fields of `ChatOptions`, such as `tools` and `chat_template_kwargs`.
        """
        requests = self.chat_requests(messages, sampling_params, lora_request, options)
        return self._complete(requests, use_tqdm)

    def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Unpack[ChatKeywords],
    ) -> Stream:
        """Iterate over pieces of the text that `generate` gives, or `chat` for a conversation."""
        request = self.stream_request(prompt, sampling_params, lora_request, options)
        return Stream(self.engine, request)

    def logits(
        self, token_ids: abc.Iterable[int], *, lora_request: LoRARequest | None = None
    ) -> torch.Tensor:
        """The float32 logits that follow each token, as [tokens, vocabulary]."""
        self._check_generates()
        prompt = Prompt(None, self._prompts.checked(token_ids, room=0))
        shape = len(prompt.token_ids), self.config.vocab_size
        with if_out_of_memory(
            f"{self.device} has no room for the logits of {shape[0]:,} tokens; give fewer, or use "
            "prompt_logprobs, which keeps a few numbers a token"
        ):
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

    def embed(
        self,
        prompts: PromptInput | abc.Iterable[PromptInput],
        *,
        pooling_params: PoolingParams | abc.Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        tokenization_kwargs: abc.Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
    ) -> list[EmbeddingRequestOutput]:
        """The embedding of each prompt. Other arguments override fields of `pooling_params`."""
        options = offline.Options(
            truncate_prompt_tokens, prompt_name, tokenization_kwargs, use_tqdm
        )
        return offline.embed(self.engine, self.pooler, prompts, pooling_params, options)

    def score(
        self,
        queries: PromptInput | abc.Iterable[PromptInput],
        documents: PromptInput | abc.Iterable[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
        tokenization_kwargs: abc.Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
    ) -> list[ScoringRequestOutput]:
        """How well each document answers the one query, or its own. Larger is better."""
        options = offline.Options(
            truncate_prompt_tokens, prompt_name, tokenization_kwargs, use_tqdm
        )
        return offline.score(self.engine, self.pooler, queries, documents, pooling_params, options)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """The model's tokenizer and chat template, as an object of transformers'.

        It is a copy, so changing it does not change what this `LLM` does.
        """
        return self._transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request gets that sets nothing."""
        return SamplingParams().with_defaults(self.sampling_defaults)

    def close(self) -> None:
        """Free the model, and end any ranks. Requests still running raise `StateError`."""
        self.engine.close()
        self._prompts.vision, self._adapters = None, AdapterCache({})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _transformers_tokenizer(self) -> "PreTrainedTokenizerBase":
        tokenizer: PreTrainedTokenizerBase = self.tokenizer.for_transformers()
        return tokenizer

    def _warm_up(self, replicas: int) -> None:
        """Launch every kernel once, so that no request waits for the compiler."""
        if self._pooler is not None:
            sequences: list[Sequence] = [self._pooler.warm_up_sequence()]
        else:
            # `min_tokens` masks the first step's draw, and leaves the second one plain.
            params = SamplingParams(
                max_tokens=2, min_tokens=1, stop_token_ids=[0], n=replicas, seed=0
            )
            prompt = Prompt(None, [0, 0][: self.max_model_len])
            sequences = self.new_request(prompt, params).sequences
        self._finish(sequences)
        for sequence in sequences:
            if isinstance(sequence.error, OutOfMemoryError):  # So would every request.
                raise OutOfMemoryError(f"the model's first step: {sequence.error}")

    def _complete(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        check_flag("use_tqdm", use_tqdm)
        self._finish([sequence for request in requests for sequence in request.sequences], use_tqdm)
        return results_of(requests)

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
