"""Attention in each format of the KV cache: its time, and what it adds to a model's KL divergence.

Paged attention is timed over all of a model's layers, so that the cache comes from memory.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.harness import describe_machine, interleave, medians, positive
from benchmarks.llm.models import checkpoint
from benchmarks.llm.workloads import text_tokens
from braze import LLM, ops, runtime, settings
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec
from braze.llm.cache.storage import allocate_cache
from braze.runtime.arithmetic import cdiv

CPU = torch.device("cpu")
SHAPES = {  # layers, key heads, query heads, head size
    "SmolLM2-360M": (32, 5, 15, 64),
    "SmolLM3-3B": (36, 4, 16, 128),
}
FORMATS = {  # kv_cache_dtype, whether the keys are plain
    "float16": ("float16", True),
    "int16 keys": ("int8", False),
    "int8 keys": ("int8", True),
}
PROMPT_CHUNK, PROMPT_LAYERS = 256, 4
SCORED_TOKENS = 512


def seconds(run: Callable[[], object], _round_number: int) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def print_times(label: str, runs: dict[str, Callable[[], object]], rounds: int) -> None:
    times = medians(interleave({name: partial(seconds, run) for name, run in runs.items()}, rounds))
    figures = ", ".join(f"{name} {1e3 * each:.1f} ms" for name, each in times.items())
    print(f"{label}: {figures}", flush=True)


def filled_caches(shape: str, format: str, context: int) -> list[tuple[torch.Tensor, ...]]:
    (layers, heads, _, size), (dtype, is_plain) = SHAPES[shape], FORMATS[format]
    with settings.override(kv_cache_dtype=dtype):
        spec = CacheSpec.attention(heads, (size, size), CPU, window=None, has_plain_keys=is_plain)
    caches = allocate_cache([spec] * layers, {spec.retention: cdiv(context, PAGE_SIZE)}, CPU)
    key, value = torch.randn(2, context, heads, size)
    for cache in caches:
        ops.write_kv(key, value, *cache, torch.arange(context))
    return caches


def time_paged(shape: str, context: int, rounds: int) -> None:
    caches = {format: filled_caches(shape, format, context) for format in FORMATS}
    table = torch.arange(cdiv(context, PAGE_SIZE))[None]
    for tokens in (1, 2, 4, 8, 16, PROMPT_CHUNK):
        layers = PROMPT_LAYERS if tokens == PROMPT_CHUNK else SHAPES[shape][0]
        query, runs = torch.randn(tokens, *SHAPES[shape][2:]), {}
        lengths = torch.tensor([0, tokens]), torch.tensor([context])
        out = torch.empty_like(query)
        for format, each in caches.items():
            with runtime.record() as graph:
                for cache in each[:layers]:
                    ops.paged_attention(query, *cache, table, *lengths, out=out)
            runs[format] = graph.replay
        print_times(f"{shape}, {layers} layers, {tokens} of {context} tokens", runs, rounds)


def time_dense(queries: int, keys: int, rounds: int) -> None:
    qkv = torch.randn(queries, 16, 64), *torch.randn(2, keys, 16, 64)
    ours = partial(ops.varlen_attention, *qkv, torch.tensor([0, queries]), torch.tensor([0, keys]))
    by_head = [each.transpose(0, 1).contiguous()[None] for each in qkv]
    runs = {
        "PyTorch": partial(F.scaled_dot_product_attention, *by_head),
        "float32": ours,
        "low_precision": partial(ours, low_precision=True),
    }
    for run in runs.values():
        run()
    print_times(f"16 heads of 64, {queries} queries, {keys} keys", runs, rounds)


def print_quality(model: str, context: int) -> None:
    """Over the last tokens of the context. Unquantised Braze is within 1e-6 of float32."""

    def log_probabilities(weights: str, cache: str) -> torch.Tensor:
        options = {"quantization": weights, "kv_cache_dtype": cache, "kv_cache_tokens": context + 1}
        with LLM(checkpoint(model), device="cpu", **options) as llm:
            return llm.logits(text_tokens(model)[:context])[-SCORED_TOKENS:].log_softmax(-1)

    expected = log_probabilities("none", "float16")
    for cache in ("float16", "auto", "int8"):
        kl = (expected.exp() * (expected - log_probabilities("int8", cache))).sum(-1).mean()
        print(f"{model}, {context} tokens, int8 weights, {cache} cache: KL {kl:.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["paged", "dense", "quality"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--context", type=positive, default=4608, help="at least 256")
    parser.add_argument("--model", default="135m", help="as benchmarks.llm names it")
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    print(describe_machine(["braze", "torch"]))
    with torch.inference_mode():
        for shape in SHAPES if "paged" in options.parts else ():
            time_paged(shape, options.context, options.rounds)
        for keys in (options.context, 1374) if "dense" in options.parts else ():
            time_dense(options.context, keys, options.rounds)
    if "quality" in options.parts:
        print_quality(options.model, options.context)


if __name__ == "__main__":
    main()
