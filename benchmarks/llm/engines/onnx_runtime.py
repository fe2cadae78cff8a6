"""ONNX Runtime GenAI, with models from its own builder."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import cores, version
from benchmarks.llm.models import cached, checkpoint
from benchmarks.llm.workloads import Workload

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime_genai as genai

# Integer arithmetic, and gate and up as one product.
BUILDER_OPTIONS = ["accuracy_level=4", "fuse_mlp_gate_up=true"]


def build(model: str, format: str, options: list[str], folder: Path) -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", format]
    command += ["-i", checkpoint(model), "-o", folder, "-c", folder.with_name("downloads")]
    command += ["--extra_options", "hf_token=false", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"ONNX Runtime's model builder failed.\n{result.stderr}")


def built_folder(model: str, format: str, all_logits: bool) -> Path:
    """The timed model computes logits for the last position only, so quality needs a second."""
    options = [*BUILDER_OPTIONS, f"prune_lm_head={str(not all_logits).lower()}"]
    name = "-".join(["onnx", version("onnxruntime-genai"), format, *options])
    return cached(model, name, lambda path: build(model, format, options, path))


@functools.cache
def load(folder: Path) -> genai.Model:
    config = genai.Config(str(folder))
    session = {"session_options": {"intra_op_num_threads": cores()}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    return genai.Model(config)


def new_generator(model: genai.Model, sequences: int, length: int) -> genai.Generator:
    params = genai.GeneratorParams(model)
    params.set_search_options(
        batch_size=sequences, do_sample=False, min_length=length + 1, max_length=length + 1
    )
    return genai.Generator(model, params)


class Engine:
    def __init__(self, model: str, format: str) -> None:
        self.folder = functools.partial(built_folder, model, format)
        self.generators: dict[Workload, genai.Generator] = {}

    def seconds(self, workload: Workload, prompts: list[list[int]]) -> float:
        if workload not in self.generators:
            model = load(self.folder(all_logits=False))
            self.generators = {workload: new_generator(model, workload.sequences, workload.length)}
            start = 0
        else:
            start = workload.kept if workload.sequences == 1 else 0  # A batch rewinds only to 0.
            self.generators[workload].rewind_to(start)
        generator = self.generators[workload]
        tokens = np.array(prompts, dtype=np.int32)[:, start:]

        began = time.perf_counter()
        generator.append_tokens(tokens)
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(workload.steps):
            generator.generate_next_token()
        ended = time.perf_counter()

        if len(generator.get_sequence(0)) != workload.length:
            raise RuntimeError("ONNX Runtime stopped early.")
        return ended - prefilled if workload.steps else prefilled - began

    def logits(self, tokens: list[int], path: str, first: int) -> np.ndarray:
        generator = new_generator(load(self.folder(all_logits=True)), 1, len(tokens))
        generator.append_tokens(np.array([tokens], dtype=np.int32))
        return generator.get_output("logits")[0, first:].copy()

    def weight_bytes(self) -> int:
        return (self.folder(all_logits=True) / "model.onnx.data").stat().st_size
