"""The engines.

Each module has a class `Engine(model, format, **setting)` with two methods:

- `seconds(workload, prompts)` runs a workload greedily, past any end token, and returns the time
  of its timed part;
- `logits(tokens, path)` returns float32 [tokens, vocabulary], through "prefill" or "decode".
"""

from dataclasses import dataclass, field

from benchmarks.llm.worker import Worker


@dataclass(frozen=True)
class Contender:
    """An engine with one weight format. All its settings are timed, and the fastest counts.

    Quality is measured with the first setting, which is the most accurate.
    """

    title: str
    module: str
    package: str
    format: str
    bits: int
    settings: dict[str, dict] = field(default_factory=lambda: {"default": {}})
    paths: tuple[str, ...] = ("prefill",)

    @property
    def is_peer(self) -> bool:
        return self.package != "braze"

    @property
    def is_8_bit_peer(self) -> bool:
        return self.is_peer and self.bits == 8

    def start(self, model: str, setting: str | None = None) -> Worker:
        options = self.settings[setting or next(iter(self.settings))]
        return Worker(f"{__name__}.{self.module}:Engine", model, self.format, **options)


def braze_with(quantization: str, bits: int) -> Contender:
    paths = ("prefill", "decode")
    return Contender(f"Braze {quantization}", "braze", "braze", quantization, bits, paths=paths)


def llama_cpp_with(format: str, bits: int) -> Contender:
    settings = {
        "flash attention off": {"flash_attention": False},
        "flash attention on": {"flash_attention": True},
    }
    paths = ("prefill", "decode")
    title = f"llama.cpp {format}"
    return Contender(title, "llama_cpp", "llama-cpp-python", format, bits, settings, paths)


def onnx_runtime_with(format: str, bits: int) -> Contender:
    title = f"ONNX Runtime GenAI {format}"
    return Contender(title, "onnx_runtime", "onnxruntime-genai", format, bits)


CONTENDERS = {
    "braze-none": braze_with("none", 16),
    "braze-int8": braze_with("int8", 8),
    "llama-q8": llama_cpp_with("Q8_0", 8),
    "onnx-int8": onnx_runtime_with("int8", 8),
    "ct2-int8": Contender("CTranslate2 int8", "ctranslate2", "ctranslate2", "int8", 8),
    "braze-int4": braze_with("int4", 4),
    "llama-q4": llama_cpp_with("Q4_0", 4),
    "onnx-int4": onnx_runtime_with("int4", 4),
}
