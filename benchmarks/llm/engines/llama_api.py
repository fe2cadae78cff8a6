"""What llama.cpp and its fork share. The clock runs only while they decode and pick tokens."""

import abc
import time
from pathlib import Path

import gguf
import numpy as np

from benchmarks.llm.models import read_config
from benchmarks.llm.workloads import Workload

BATCH_TOKENS = 2048
MICRO_BATCH_TOKENS = 512


class LlamaEngine(abc.ABC):
    """`api` has the C functions by their names, and `loaded` is the `llama_model` of `path`."""

    def __init__(self, model: str, path: Path, api: object, loaded: object) -> None:
        self.path, self.api, self.model = path, api, loaded
        self.vocabulary = read_config(model)["vocab_size"]
        self.batch = api.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.workload, self.context = None, None

    @abc.abstractmethod
    def new_context(self, sequences: int, length: int) -> object: ...

    @abc.abstractmethod
    def forget(self, sequence: int, start: int) -> None:
        """Drop a sequence's keys and values from a position on."""

    def seconds(self, workload: Workload, prompts: list[list[int]]) -> float:
        start = workload.kept
        if workload != self.workload:
            self.replace_context(workload.sequences, workload.length)
            self.workload, start = workload, 0
        for sequence in range(workload.sequences):
            self.forget(sequence, start)
        tokens, prefill = self.step([prompt[start:] for prompt in prompts], start)
        decode = 0.0
        for position in range(workload.prompt_tokens, workload.prompt_tokens + workload.steps):
            tokens, elapsed = self.step(tokens, position)
            decode += elapsed
        return decode if workload.steps else prefill

    def logits(self, tokens: list[int], path: str, first: int) -> np.ndarray:
        self.replace_context(1, len(tokens))
        size = 1 if path == "decode" else MICRO_BATCH_TOKENS
        rows = []
        for start in range(0, len(tokens), size):
            chunk = tokens[start : start + size]
            is_wanted = start + len(chunk) > first
            self.fill([chunk], start, all_logits=is_wanted)
            logits = self.decode(len(chunk) if is_wanted else 1)
            if is_wanted:
                rows.append(logits[max(first - start, 0) :].copy())
        return np.concatenate(rows)

    def weight_bytes(self) -> int:
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.path).tensors)

    def replace_context(self, sequences: int, length: int) -> None:
        if self.context:
            self.api.llama_free(self.context)
        self.workload, self.context = None, self.new_context(sequences, length)
        if not self.context:
            raise RuntimeError("The engine refused its settings.")

    def step(self, rows: list[list[int]], position: int) -> tuple[list, float]:
        """Feed each sequence its row of tokens; return the next tokens, as rows, and the time."""
        self.fill(rows, position)
        began = time.perf_counter()
        tokens = self.decode(len(rows)).argmax(axis=1, keepdims=True)
        elapsed = time.perf_counter() - began
        return tokens.tolist(), elapsed

    def fill(self, rows: list[list[int]], position: int, all_logits: bool = False) -> None:
        batch, index = self.batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index] = token
                batch.pos[index] = position + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = sequence
                batch.logits[index] = all_logits or offset == len(row) - 1
                index += 1
        batch.n_tokens = index

    def decode(self, outputs: int) -> np.ndarray:
        if status := self.api.llama_decode(self.context, self.batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        logits = self.api.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (outputs, self.vocabulary))
