"""Checks of `LLM`'s arguments, and what becomes of those that only vLLM needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError, BrazeError
from braze.llm.cache.sizing import Capacity

# These tune vLLM's own scheduler, compiler, limits or logs. No answer depends on them.
_WITHOUT_EFFECT = frozenset(
    {
        "async_scheduling",
        "block_size",
        "compilation_config",
        "disable_custom_all_reduce",
        "disable_log_requests",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_lora",
        "enforce_eager",
        "gpu_memory_utilization",
        "guided_decoding_backend",
        "limit_mm_per_prompt",
        "max_cpu_loras",
        "max_logprobs",
        "max_lora_rank",
        "max_loras",
        "max_num_batched_tokens",
        "max_num_seqs",
        "max_seq_len_to_capture",
        "swap_space",
        "use_tqdm_on_load",
    }
)
# name: (the values besides None that ask for what Braze does anyway, what to do about others)
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "cpu_offload_gb": ((0,), "a model lies wholly on its device"),
    "download_dir": ((), "set HF_HUB_CACHE"),
    "hf_overrides": (({},), "edit config.json in a copy of the model's folder"),
    "hf_token": ((True,), "set HF_TOKEN"),
    "load_format": (("auto", "safetensors", "gguf"), "weights come from safetensors or GGUF"),
    "logprobs_mode": (("raw_logprobs",), "logprobs are those before penalties and temperature"),
    "skip_tokenizer_init": ((False,), "use SamplingParams(detokenize=False)"),
    "tokenizer_mode": (("auto", "hf", "slow"), "the tokenizer comes from tokenizer.json or GGUF"),
    "tokenizer_revision": ((), "give that revision's folder as tokenizer"),
}


def check_vllm_options(options: Mapping[str, object]) -> None:
    """Refuse those that ask for something that Braze does not do."""
    for name, value in options.items():
        if name in _FIXED:
            allowed, advice = _FIXED[name]
            if value is not None and value not in allowed:
                raise ArgumentError(f"this value of {name} is not supported: {advice}")
        elif name not in _WITHOUT_EFFECT:
            raise ArgumentTypeError(f"LLM does not support the argument {name}")


def checked_capacity(
    max_model_len: int | None, kv_cache_tokens: int | None, prefix_caching: bool
) -> Capacity:
    for name, count in (("max_model_len", max_model_len), ("kv_cache_tokens", kv_cache_tokens)):
        if count is not None:
            check_count(name, count)
    check_flag("enable_prefix_caching", prefix_caching)
    return Capacity(max_model_len, kv_cache_tokens, prefix_caching)


def check_ranks(sizes: tuple[int, int, int], split_experts: bool | None) -> None:
    for kind, size in zip(("tensor", "pipeline", "data"), sizes, strict=True):
        check_count(f"{kind}_parallel_size", size)
    if split_experts is not None:
        check_flag("enable_expert_parallel", split_experts)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ArgumentError(f"{name} must be at least 1, not {value}")


def one_each(given: Any, name: str, prompts: int) -> Sequence[Any]:
    """A list as it is, or else one value for all prompts."""
    each = given if isinstance(given, list | tuple) else [given] * prompts
    if len(each) != prompts:
        raise ArgumentError(f"{len(each)} {name} were given for {prompts} prompts")
    return each


@contextmanager
def naming_prompt(index: int, prompts: int = 2) -> Iterator[None]:
    """An error says which prompt it is about, if there are several."""
    try:
        yield
    except BrazeError as error:
        if prompts > 1:
            error.args = (f"prompt {index}: {error}",)
        raise
