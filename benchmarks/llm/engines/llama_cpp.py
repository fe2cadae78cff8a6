"""llama.cpp through its C interface. The clock runs only while it decodes and picks tokens."""

import ctypes
import platform
import subprocess
import sys
import time
from pathlib import Path

import llama_cpp as llama
import numpy as np

from benchmarks.harness import cores
from benchmarks.llm.models import cached, gguf_name, read_config
from benchmarks.llm.workloads import Workload

BATCH_TOKENS = 2048
LOG_LEVEL_ERROR = 4


@llama.llama_log_callback
def log_errors(level: int, text: bytes, _: object) -> None:
    if level == LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


def quantized_file(model: str, format: str) -> Path:
    """The model in `format`, as llama.cpp's quantiser makes it."""

    def write(path: Path) -> None:
        # In another process, since torch's OpenMP runtime must not replace llama.cpp's own.
        writer = [sys.executable, "-m", "benchmarks.llm.engines.gguf_file", model, path]
        subprocess.run(writer, check=True)

    def quantize(path: Path) -> None:
        source = cached(model, gguf_name("BF16"), write)
        params = llama.llama_model_quantize_default_params()
        params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format}")
        if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not quantise {model} to {format}.")

    return cached(model, gguf_name(format), quantize)


def require_native_build() -> None:
    features = llama.llama_print_system_info().decode()
    if platform.machine() in ("x86_64", "AMD64") and "AVX2 = 1" not in features:
        raise RuntimeError(
            f"This llama.cpp has no AVX2 kernels, so it is too slow to be a baseline: {features}\n"
            "Build it for this processor: pip install --no-binary llama-cpp-python llama-cpp-python"
        )


class Engine:
    def __init__(self, model: str, format: str, flash_attention: bool) -> None:
        llama.llama_log_set(log_errors, None)
        llama.llama_backend_init()
        require_native_build()
        path = quantized_file(model, format)
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        self.model = llama.llama_model_load_from_file(bytes(path), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self.flash_attention = flash_attention
        self.vocabulary = read_config(model)["vocab_size"]
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.contexts: dict[Workload, object] = {}

    def seconds(self, workload: Workload, prompts: list[list[int]]) -> float:
        start = workload.kept if workload in self.contexts else 0
        if workload not in self.contexts:
            self.contexts[workload] = self.new_context(workload.sequences, workload.length)
        context = self.contexts[workload]
        for sequence in range(workload.sequences):
            llama.llama_memory_seq_rm(llama.llama_get_memory(context), sequence, start, -1)
        tokens, prefill = self.step(context, [prompt[start:] for prompt in prompts], start)
        decode = 0.0
        for position in range(workload.prompt_tokens, workload.prompt_tokens + workload.steps):
            tokens, elapsed = self.step(context, tokens, position)
            decode += elapsed
        return decode if workload.steps else prefill

    def logits(self, tokens: list[int], path: str) -> np.ndarray:
        context = self.new_context(1, len(tokens))
        chunk = 1 if path == "decode" else len(tokens)
        rows = []
        for start in range(0, len(tokens), chunk):
            self.fill([tokens[start : start + chunk]], start, all_logits=True)
            rows.append(self.decode(context, chunk).copy())
        llama.llama_free(context)
        return np.concatenate(rows)

    def token_ids(self, texts: list[str]) -> list[list[int]]:
        vocabulary, results = llama.llama_model_get_vocab(self.model), []
        for text in map(str.encode, texts):
            ids = (llama.llama_token * (len(text) + 4))()
            count = llama.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)
            results.append(ids[:count])
        return results

    def new_context(self, sequences: int, length: int) -> object:
        params = llama.llama_context_default_params()
        params.n_ctx = sequences * length
        params.n_seq_max = sequences
        params.n_batch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = cores()
        params.flash_attn_type = int(self.flash_attention)
        params.no_perf = True
        return llama.llama_init_from_model(self.model, params)

    def step(self, context: object, rows: list[list[int]], position: int) -> tuple[list, float]:
        """Feed each sequence its row of tokens; return the next tokens, as rows, and the time."""
        self.fill(rows, position)
        began = time.perf_counter()
        tokens = self.decode(context, len(rows)).argmax(axis=1, keepdims=True)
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

    def decode(self, context: object, outputs: int) -> np.ndarray:
        if status := llama.llama_decode(context, self.batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (outputs, self.vocabulary))
