"""CTranslate2. It runs its own decoding loop, so the time of each step comes from a callback."""

import json
import subprocess
import sys
import time
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.harness import cores
from benchmarks.llm.models import cached, checkpoint
from benchmarks.llm.workloads import Workload


def convert(model: str, format: str, folder: Path) -> None:
    command = [sys.executable, "-m", "ctranslate2.converters.transformers"]
    command += ["--model", checkpoint(model), "--output_dir", folder, "--quantization", format]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"CTranslate2's converter failed.\n{result.stderr}")


class Engine:
    def __init__(self, model: str, format: str) -> None:
        folder = cached(model, f"ctranslate2-{format}", lambda path: convert(model, format, path))
        self.weights = folder / "model.bin"
        self.pieces = json.loads((folder / "vocabulary.json").read_text())
        self.generator = ctranslate2.Generator(
            str(folder), device="cpu", compute_type=format, intra_threads=cores()
        )

    def seconds(self, workload: Workload, prompts: list[list[int]]) -> float:
        rows = [[self.pieces[token] for token in prompt] for prompt in prompts]
        kept = workload.kept if workload.sequences == 1 else 0  # A batch has one static prompt.
        stamps: list[float] = []
        began = time.perf_counter()
        self.generator.generate_batch(
            [row[kept:] for row in rows],
            static_prompt=rows[0][:kept] or None,
            include_prompt_in_result=False,
            max_length=workload.steps + 1,
            end_token=[],
            callback=lambda _: stamps.append(time.perf_counter()),
        )
        if len(stamps) != workload.sequences * (workload.steps + 1):
            raise RuntimeError("CTranslate2 stopped early.")
        prefilled = stamps[workload.sequences - 1]
        return stamps[-1] - prefilled if workload.steps else prefilled - began

    def logits(self, tokens: list[int], path: str, first: int) -> np.ndarray:
        return np.array(self.generator.forward_batch([tokens]))[0, first:]

    def weight_bytes(self) -> int:
        return self.weights.stat().st_size
