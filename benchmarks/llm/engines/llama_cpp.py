"""llama.cpp through its C interface."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import llama_cpp as llama

from benchmarks.harness import cores
from benchmarks.llm.engines.llama_api import BATCH_TOKENS, LlamaEngine
from benchmarks.llm.models import cached, gguf_name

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
        llama.llama_log_set(log_errors, None)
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


class Engine(LlamaEngine):
    def __init__(self, model: str, format: str, flash_attention: bool) -> None:
        llama.llama_log_set(log_errors, None)
        llama.llama_backend_init()
        require_native_build()
        path = quantized_file(model, format)
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        loaded = llama.llama_model_load_from_file(bytes(path), params)
        if not loaded:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        super().__init__(model, path, llama, loaded)
        self.flash_attention = flash_attention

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

    def forget(self, sequence: int, start: int) -> None:
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), sequence, start, -1)


if __name__ == "__main__":
    quantized_file(*sys.argv[1:])
