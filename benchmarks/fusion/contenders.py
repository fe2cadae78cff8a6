"""Ways to speed up a loaded PyTorch model in fp32. Each runs in a process of its own.

Each takes a case and a folder for what it exports or compiles, reuses what it finds there, and
gives something that is called as the model is. Its imports count towards its first answer.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from benchmarks.fusion import measure
from benchmarks.harness import cores, version

if TYPE_CHECKING:
    from benchmarks.fusion.cases import Case

# OpenVINO sends no telemetry if it cannot import this.
sys.modules["openvino_telemetry"] = None


def fuse(case: "Case", _folder: Path) -> Any:
    import braze

    return braze.fuse(case.model)


def compiled(case: "Case", **options: Any) -> Any:
    model = case.model
    if not case.generation:
        return torch.compile(model, **options)
    # `generate` calls these itself, on lengths that change at every step.
    for module in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        module.forward = torch.compile(module.forward, dynamic=True, **options)
    return model


def braze_backend(case: "Case", _folder: Path) -> Any:
    return compiled(case, backend="braze")


def inductor(case: "Case", _folder: Path) -> Any:
    from torch._inductor import config

    config.freezing = True
    return compiled(case)


class FirstOutput(torch.nn.Module):
    """A case's call with its inputs in order, as exporters want it."""

    def __init__(self, case: "Case") -> None:
        super().__init__()
        self.case, self.model, self.example = case, case.model, case.inputs(-1)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.case.call(self.model, dict(zip(self.example, inputs, strict=True)))


def through_optimum(case: "Case", folder: Path, package: Any, prefix: str, **options: Any) -> Any:
    """Optimum exports the steps and runs them under transformers' own `generate`."""
    config = case.model.config
    task = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    task = "SpeechSeq2Seq" if case.model.main_input_name == "input_features" else task
    kind, saved = getattr(package, f"{prefix}ModelFor{task}"), folder / "exported"
    if saved.exists():
        return kind.from_pretrained(saved, **options)
    model = kind.from_pretrained(config.name_or_path, export=True, **options)
    model.save_pretrained(saved)
    return model


def onnx_runtime(case: "Case", folder: Path) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()  # All of its optimisations are on by default.
    options.intra_op_num_threads = cores()
    if case.generation:
        import optimum.onnxruntime

        # The encoder's pool must not spin while the decoder's works.
        if case.model.config.is_encoder_decoder:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        return through_optimum(case, folder, optimum.onnxruntime, "ORT", session_options=options)
    path = folder / "model.onnx"
    if not path.exists():
        module = FirstOutput(case)
        names, example = list(module.example), tuple(module.example.values())
        torch.onnx.export(module, example, path, input_names=names, dynamo=False)
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda **x: torch.from_numpy(session.run(None, {n: x[n].numpy() for n in names})[0])


def openvino(case: "Case", folder: Path) -> Any:
    import openvino as ov

    # By default it computes in bf16 where it can, and keeps keys and values in 8 bits.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": str(cores())}
    if case.generation:
        import optimum.intel

        options = {"ov_config": settings, "load_in_8bit": False}
        return through_optimum(case, folder, optimum.intel, "OV", **options)
    path = folder / "model.xml"
    if not path.exists():
        module = FirstOutput(case)
        example = tuple(module.example.values())
        shapes = [list(each.shape) for each in example]
        converted = ov.convert_model(module, example_input=example, input=shapes)
        ov.save_model(converted, path, compress_to_fp16=False)
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda **x: torch.from_numpy(request.infer([each.numpy() for each in x.values()])[0])


CONTENDERS: dict[str, Callable[["Case", Path], Any]] = {
    "fuse": fuse,
    "braze-backend": braze_backend,
    "inductor": inductor,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
}
# These run in virtual environments of their own, which the variables name.
ENVIRONMENTS = {"onnxruntime": "ONNXRUNTIME_VENV", "openvino": "OPENVINO_VENV"}


def compiles() -> int:
    """The graphs that Dynamo has traced, and the kernels that Braze has compiled."""
    from torch._dynamo.utils import counters

    braze = sys.modules.get("braze")
    return counters["stats"]["unique_graphs"] + (braze.runtime.compile_count() if braze else 0)


class Contender:
    def __init__(self, name: str, model: str, folder: Path) -> None:
        # Inductor keeps its precompiled headers in the temporary folder, and finds it on import.
        for variable in ("BRAZE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
            os.environ[variable] = str(folder)
        tempfile.tempdir = None
        from benchmarks.fusion.cases import load

        self.name, self.folder, self.case = name, folder, load(model)

    def version(self) -> str:
        return f"{self.name} {version(self.name)} with transformers {version('transformers')}"

    def first_answer(self, on_onednn: bool) -> float:
        if on_onednn and self.name == "inductor":
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # See `measure.onednn_matmul`.
        preparing, self.model = measure.timed(CONTENDERS[self.name], self.case, self.folder)
        if self.name in ENVIRONMENTS:
            torch.set_num_threads(1)  # PyTorch's threads would spin while the peer's work.
        with torch.inference_mode():  # For the inputs too, or Dynamo would trace twice.
            inputs = self.case.inputs(-1)
            return preparing + measure.timed(self.case.call, self.model, inputs)[0]

    @torch.inference_mode()
    def warm_up(self) -> float:
        return measure.warm_up(self.case, self.model, compiles)

    @torch.inference_mode()
    def run(self, turns: range) -> tuple[float, np.ndarray]:
        return measure.run(self.case, self.model, turns)
