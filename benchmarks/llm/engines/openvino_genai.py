"""OpenVINO GenAI, with models from its own exporter. This runs in OpenVINO's environment."""

import functools
import itertools
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import cores
from benchmarks.llm.models import cached, checkpoint
from benchmarks.llm.workloads import Workload

# OpenVINO and NNCF send no telemetry if they cannot import this.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402

EXPORT_OPTIONS = {"int8": [], "int4": ["--group-size", "128", "--ratio", "1.0"]}


def export(model: str, format: str, folder: Path) -> None:
    command = [sys.executable, "-m", __name__, "export", "openvino"]
    command += ["--model", checkpoint(model), "--task", "text-generation-with-past"]
    command += ["--weight-format", format, *EXPORT_OPTIONS[format], folder]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"OpenVINO's exporter failed.\n{result.stderr}")


class Engine:
    def __init__(self, model: str, format: str, **properties: object) -> None:
        self.folder = cached(model, f"openvino-{format}", functools.partial(export, model, format))
        self.properties = {"INFERENCE_NUM_THREADS": cores(), **properties}
        self.request_ids = itertools.count()

    @functools.cached_property
    def pipeline(self) -> genai.ContinuousBatchingPipeline:
        """What `LLMPipeline` runs on a CPU, with its scheduler's settings, but stepped by us."""
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = sys.maxsize
        scheduler.enable_prefix_caching = True
        return genai.ContinuousBatchingPipeline(self.folder, scheduler, "CPU", self.properties)

    @functools.cached_property
    def plain_model(self) -> openvino.InferRequest:
        """The pipeline gives out no logits."""
        path = self.folder / "openvino_model.xml"
        return openvino.Core().compile_model(path, "CPU", self.properties).create_infer_request()

    def seconds(self, workload: Workload, prompts: list[list[int]]) -> float:
        pipeline = self.pipeline
        config = genai.GenerationConfig(max_new_tokens=workload.steps + 1, ignore_eos=True)
        rows = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        stamps = [time.perf_counter()]
        handles = [pipeline.add_request(next(self.request_ids), row, config) for row in rows]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            stamps.append(time.perf_counter())
        lengths = {len(handle.read_all()[0].generated_ids) for handle in handles}
        if lengths != {workload.steps + 1} or len(stamps) != workload.steps + 2:
            raise RuntimeError("OpenVINO did not give every sequence one token a step.")
        return stamps[-1] - stamps[1] if workload.steps else stamps[1] - stamps[0]

    def logits(self, tokens: list[int], path: str, first: int) -> np.ndarray:
        ids = np.array([tokens], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        self.plain_model.reset_state()
        return self.plain_model.infer(inputs)["logits"][0, first:]

    def weight_bytes(self) -> int:
        return (self.folder / "openvino_model.bin").stat().st_size


if __name__ == "__main__":  # optimum-cli, without telemetry.
    from optimum.commands.optimum_cli import main

    main()
