"""The engines.

Each module has a class `Engine(model, format, **setting)` with three methods:

- `seconds(workload, prompts)` runs a workload greedily, past any end token, and returns the time
  of its timed part;
- `logits(tokens, path, first)` returns float32 [positions from `first` on, vocabulary], through
  "prefill" or "decode";
- `weight_bytes()`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.harness import processor
from benchmarks.llm.engines import installed
from benchmarks.llm.models import CACHE, gguf_name
from benchmarks.llm.worker import Worker


@dataclass(frozen=True)
class Contender:
    """An engine with one weight format, whose weights are in `file` under the model's cache.

    It is timed at its fastest setting. Quality is measured with the first, the most accurate.
    """

    title: str
    module: str
    package: str
    format: str
    bits: int
    settings: dict[str, dict] = field(default_factory=lambda: {"default": {}})
    paths: tuple[str, ...] = ("prefill",)
    file: str | None = None

    @property
    def is_peer(self) -> bool:
        return self.package != "braze"

    def start(self, model: str, setting: str | None = None, **options: object) -> Worker:
        options = self.settings[setting or next(iter(self.settings))] | options
        is_apart = self.package == installed.OPENVINO
        python = installed.openvino_python() if is_apart else sys.executable
        target = f"{__name__}.{self.module}:Engine"
        return Worker(target, model, self.format, python=python, **options)

    def remembered(self, model: str, name: str, inputs: object, measure: Callable) -> object:
        """The result of `measure`, kept until `inputs`, the peer, its file or the CPU changes."""

        def stamp() -> str:
            weights = CACHE / model / self.file if self.file else None
            written = weights.stat().st_mtime_ns if weights and weights.exists() else None
            return repr((inputs, installed.version(self.package), written, processor()))

        path = CACHE / model / f"{self.module}-{self.format}-{name}.json"
        kept = json.loads(path.read_text()) if path.exists() else {}
        if kept.get("stamp") != stamp():
            kept = {"value": measure(), "stamp": stamp()}  # Measuring may write the file.
            path.write_text(json.dumps(kept))
        return kept["value"]


def braze_with(quantization: str, bits: int) -> Contender:
    paths = ("prefill", "decode") + ("long",) * (bits == 8)
    return Contender(f"Braze {quantization}", "braze", "braze", quantization, bits, paths=paths)


def llama_cpp_with(format: str, bits: int) -> Contender:
    settings = {
        "flash attention off": {"flash_attention": False},
        "flash attention on": {"flash_attention": True},
    }
    paths = ("prefill", "decode") + ("long",) * (bits == 8)
    title, file = f"llama.cpp {format}", gguf_name(format)
    return Contender(title, "llama_cpp", "llama-cpp-python", format, bits, settings, paths, file)


def ik_llama_cpp_with(format: str, bits: int) -> Contender:
    repack, q8_cache = {"repack": True}, {"q8_cache": True}
    settings = {  # By its own flags. Flash attention is on by default.
        "-rtr -fa 0": repack | {"flash_attention": False},
        "default": {},
        "-rtr": repack,
        "-ctk q8_0 -ctv q8_0": q8_cache,
        "-rtr -ctk q8_0 -ctv q8_0": repack | q8_cache,
    }
    title, file = f"ik_llama.cpp {format}", gguf_name(format)
    return Contender(title, "ik_llama_cpp", installed.IK, format, bits, settings, file=file)


def openvino_with(format: str, bits: int) -> Contender:
    # By default it quantises activations in groups of 32, and computes in bfloat16 if it can.
    group, float32 = "DYNAMIC_QUANTIZATION_GROUP_SIZE", {"INFERENCE_PRECISION_HINT": "f32"}
    settings = {
        "default": {},
        "groups of 128": {group: 128},
        "groups of 128, f32": {group: 128} | float32,
    }
    title, file = f"OpenVINO GenAI {format}", f"openvino-{format}"
    return Contender(title, "openvino_genai", installed.OPENVINO, format, bits, settings, file=file)


def onnx_runtime_with(format: str, bits: int) -> Contender:
    title = f"ONNX Runtime GenAI {format}"
    return Contender(title, "onnx_runtime", "onnxruntime-genai", format, bits)


CONTENDERS = {
    "braze-none": braze_with("none", 16),
    "braze-int8": braze_with("int8", 8),
    "ik-q8": ik_llama_cpp_with("Q8_0", 8),
    "llama-q8": llama_cpp_with("Q8_0", 8),
    "openvino-int8": openvino_with("int8", 8),
    "onnx-int8": onnx_runtime_with("int8", 8),
    "ct2-int8": Contender(
        "CTranslate2 int8", "ctranslate2", "ctranslate2", "int8", 8, file="ctranslate2-int8"
    ),
    "braze-int4": braze_with("int4", 4),
    "ik-q4km": ik_llama_cpp_with("Q4_K_M", 4),
    "llama-q4km": llama_cpp_with("Q4_K_M", 4),
    "llama-q4": llama_cpp_with("Q4_0", 4),
    "openvino-int4": openvino_with("int4", 4),
    "onnx-int4": onnx_runtime_with("int4", 4),
}
