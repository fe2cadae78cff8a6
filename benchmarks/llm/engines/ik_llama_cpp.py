"""ik_llama.cpp, a fork of llama.cpp with faster CPU kernels, on the files that llama.cpp runs."""

import ctypes
import hashlib
import subprocess
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from pathlib import Path

from benchmarks.harness import cores
from benchmarks.llm.engines import installed
from benchmarks.llm.engines.llama_api import LlamaEngine
from benchmarks.llm.models import CACHE, cached, gguf_name

PARAMETERS = Path(__file__).with_name("ik_parameters.cpp")


class Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", POINTER(c_float)),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
        ("unused", c_int32 * 3),
    )


SIGNATURES = {
    "load_model": (c_void_p, c_char_p, c_bool),
    "new_context": (c_void_p, c_void_p, c_int32, c_int32, c_int32, c_bool, c_bool),
    "llama_batch_init": (Batch, c_int32, c_int32, c_int32),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_free": (None, c_void_p),
    "llama_get_logits": (POINTER(c_float), c_void_p),
    "llama_kv_cache_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
}


def compile_parameters(path: Path) -> None:
    source = installed.ik_source()
    command = ["c++", "-shared", "-fPIC", PARAMETERS, "-o", path]
    command += ["-I", source / "include", "-I", source / "ggml/include"]
    for library in installed.ik_libraries():
        command += [library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(command, check=True)


def load_library() -> ctypes.CDLL:
    inputs = PARAMETERS.read_text(), installed.ik_source(), installed.version(installed.IK)
    name = f"parameters-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    api = ctypes.CDLL(cached(installed.IK, name, compile_parameters))
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(api, name)
        function.restype, function.argtypes = result, arguments
    return api


class Engine(LlamaEngine):
    def __init__(
        self,
        model: str,
        format: str,
        repack: bool = False,
        flash_attention: bool = True,
        q8_cache: bool = False,
    ) -> None:
        path = CACHE / model / gguf_name(format)
        if not path.exists():  # In another process, since both libraries have the same symbols.
            quantizer = [sys.executable, "-m", "benchmarks.llm.engines.llama_cpp", model, format]
            subprocess.run(quantizer, check=True)
        api = load_library()
        loaded = api.load_model(bytes(path), repack)
        if not loaded:
            raise RuntimeError(f"ik_llama.cpp could not load {path}.")
        super().__init__(model, path, api, loaded)
        self.attention = flash_attention, q8_cache

    def new_context(self, sequences: int, length: int) -> object:
        return self.api.new_context(self.model, sequences, length, cores(), *self.attention)

    def forget(self, sequence: int, start: int) -> None:
        self.api.llama_kv_cache_seq_rm(self.context, sequence, start, -1)
