"""Braze, with no speculation. This steps the engine itself, to see where the prefill ends."""

import inspect
import os
import time

import numpy as np

import braze
from benchmarks.llm import resident
from benchmarks.llm.models import CACHE, checkpoint, gguf_name
from benchmarks.llm.workloads import Workload


def exactly(tokens: int, sampling: dict | None = None) -> braze.SamplingParams:
    return braze.SamplingParams(
        max_tokens=tokens, ignore_eos=True, **sampling or {"temperature": 0}
    )


class Engine:
    peak_bytes = staticmethod(resident.peak_bytes)
    reset_peak = staticmethod(resident.reset_peak)

    def __init__(
        self,
        model: str,
        format: str,
        settings: dict | None = None,
        from_gguf: bool = False,
        **options: object,
    ) -> None:
        path = CACHE / model / gguf_name(format) if from_gguf else checkpoint(model)
        quantization = "auto" if from_gguf else format
        if "speculative_config" in inspect.signature(braze.LLM).parameters:  # Not in old checkouts.
            options.setdefault("speculative_config", {"method": "none"})
        with braze.settings.override(quantization=quantization, device="cpu", **settings or {}):
            self.llm = braze.LLM(path, **options)
        self.cache_salt = b""

    def seconds(
        self, workload: Workload, prompts: list[list[int]], sampling: dict | None = None
    ) -> float:
        params = exactly(workload.steps + 1, sampling)
        if not workload.kept:  # Nothing may then come from the prefix cache.
            self.cache_salt = os.urandom(16)
        began = time.perf_counter()
        sequences = self.submit(prompts, params)
        while not all(sequence.generated for sequence in sequences):
            self.llm.engine.step(offline=True)
        if not workload.steps:
            return time.perf_counter() - began

        before = sum(sequence.generated for sequence in sequences)
        began = time.perf_counter()
        for sequence in sequences:
            while not sequence.finish_reason:
                self.llm.engine.step(offline=True)
        elapsed = time.perf_counter() - began
        # If the prefill took several steps, early sequences had some tokens before the clock began.
        timed = sum(sequence.generated for sequence in sequences) - before
        return elapsed * workload.timed_tokens / timed

    def logits(self, tokens: list[int], path: str, first: int) -> np.ndarray:
        if path == "prefill":
            return self.llm.logits(tokens)[first:].numpy()
        # An ordinary request, but each sampled token is replaced by the text's before it is read.
        [sequence] = self.submit([tokens[:1]], exactly(len(tokens)))
        rows = []
        for token in tokens:
            sequence.token_ids[-1] = token
            self.llm.engine.step(offline=True)
            rows.append(self.llm.engine._runner.logits[0].numpy().copy())
        return np.stack(rows[first:])

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        return [self.llm.tokenizer.encode(text) for text in texts]

    def submit(self, prompts: list[list[int]], params: braze.SamplingParams) -> list:
        prepared = (self.llm.prepare_prompt({"prompt_token_ids": each}) for each in prompts)
        requests = (self.llm.new_request(each, params, self.cache_salt) for each in prepared)
        sequences = [request.sequences[0] for request in requests]
        self.llm.engine.add(sequences)
        return sequences

    def source_folder(self) -> str:
        return braze.__path__[0]

    def weight_bytes(self) -> int:
        return self.llm.weight_bytes

    def largest_share_bytes(self) -> int:
        """The packed weights of the rank that holds most."""
        holders = getattr(self.llm.engine, "members", [self.llm])
        return max(each.weight_bytes for each in holders)

    def memory_bandwidth(self) -> float:
        from braze.ops import limits

        return limits.memory_bandwidth()

    def peak_arithmetic(self) -> float:
        from braze.ops import limits

        return limits.peak_arithmetic(self.llm.quantization)
