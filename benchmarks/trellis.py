"""TRELLIS with the released configs and random weights: a step of each flow model, or a whole run.

python -m benchmarks.trellis steps CHECKOUT
python -m benchmarks.trellis weights CHECKOUT FOLDER
python -m benchmarks.trellis run CHECKOUT FOLDER [--steps N]

BRAZE_QUANTIZATION chooses the precision.
"""

import argparse
import copy
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import braze.sparse as sp
from benchmarks import harness, trellis_weights
from braze import settings
from braze.trellis import accelerate
from braze.trellis.checkout import import_trellis

_CONDITION_TOKENS = 1374
_FLOW_MODELS = ("sparse_structure_flow_model", "slat_flow_model")


class _OnFeatures(nn.Module):
    """TRELLIS's dense block with a sparse block's weights, which for one item is the same."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: sp.SparseTensor, mod: Tensor, context: Tensor) -> sp.SparseTensor:
        return x.replace(self.block(x.feats[None], mod, context)[0])


def in_pytorch(trellis: Any, model: Any) -> Callable[..., Any]:
    """A copy in float32 on PyTorch's operators, whose blocks are all TRELLIS's own code."""
    model = copy.deepcopy(model).float()
    model.dtype = torch.float32
    for index, block in enumerate(model.blocks):
        if isinstance(block, sp.transformer.ModulatedSparseTransformerCrossBlock):
            own, cross = block.self_attn, block.cross_attn
            with torch.device("meta"):
                dense = trellis.modules.transformer.ModulatedTransformerCrossBlock(
                    own.channels, cross.ctx_channels, own.num_heads, qk_rms_norm=own.qk_rms_norm
                )
            dense.load_state_dict(block.state_dict(), assign=True)
            model.blocks[index] = _OnFeatures(dense)

    def run(*inputs: Any) -> Any:
        with settings.override(backend="reference"):
            return model(*inputs)

    return run


def _noise(name: str, side: int) -> Any:
    if name == "sparse_structure_flow_model":
        return torch.randn(1, 8, side, side, side)
    shell = trellis_weights.distances_to_sphere(side).abs() < trellis_weights.THICKNESS / 2 / side
    coords = shell[None].nonzero()
    return sp.SparseTensor(torch.randn(len(coords), 8), coords)


@torch.no_grad()
def _compare(trellis: Any, name: str, config: dict[str, Any], rounds: int) -> None:
    model = trellis_weights.random_model(trellis.models, config)
    sides = {"PyTorch": in_pytorch(trellis, model), "Braze": accelerate(model)}
    x, time_step = _noise(name, model.resolution), torch.tensor([700.0])
    width = config["args"]["cond_channels"]
    image = F.layer_norm(torch.randn(1, _CONDITION_TOKENS, width), (width,))
    conditions = {"image": image, "blank": torch.zeros_like(image)}
    results = {}

    def one_pass(side: str, condition: str, _round: int) -> float:
        start = time.perf_counter()
        result = sides[side](x, time_step, conditions[condition])
        results[side, condition] = getattr(result, "feats", result).flatten()
        return time.perf_counter() - start

    first = one_pass("Braze", "image", 0)  # It compiles, and reads the condition.
    runs = {(s, c): partial(one_pass, s, c) for c in conditions for s in sides}
    seconds = {key: statistics.median(x) for key, x in harness.interleave(runs, rounds).items()}
    strength = trellis_weights.SAMPLER["params"]["cfg_strength"]
    for side in sides:
        (with_image, blank) = (results[side, condition] for condition in conditions)
        results[side, "guided"] = with_image + strength * (with_image - blank)
        seconds[side, "guided"] = seconds[side, "image"] + seconds[side, "blank"]
    rows = []
    for kind, label in (("image", "Step with no guidance"), ("guided", "Guided step, two passes")):
        theirs, ours = (seconds[side, kind] for side in sides)
        cosine = F.cosine_similarity(*(results[side, kind].double() for side in sides), dim=0)
        rows.append(
            [label, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}", f"{cosine:.5f}"]
        )
    size = f"{len(x.feats):,} voxels" if isinstance(x, sp.SparseTensor) else "dense"
    title = f"{name}, {size}, {config['args']['num_blocks']} blocks (first pass {first:.1f} s)"
    print(harness.table(title, ["", "Braze, s", "PyTorch, s", "Speed", "Cosine"], rows), flush=True)


def _run(checkout: Path, folder: Path, steps: int) -> None:
    image = checkout / "assets/example_image/T.png"
    command = [sys.executable, "-m", "braze", "trellis", image, "--checkout", checkout]
    command += ["--model", folder, "--steps", str(steps)]
    start = time.perf_counter()
    subprocess.run([*command, "-o", folder / "model.glb", "-o", folder / "model.ply"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"In all {time.perf_counter() - start:.0f} s. Peak memory {peak / 1e9:.1f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "weights", "run"])
    parser.add_argument("checkout", type=Path, help="a clone of TRELLIS")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("random-trellis"))
    parser.add_argument("--steps", type=harness.positive, default=2, help="for run")
    parser.add_argument("--rounds", type=harness.positive, default=1, help="for steps")
    parser.add_argument("--blocks", type=harness.positive, help="for steps: fewer than 24")
    parser.add_argument("--model", choices=_FLOW_MODELS, help="for steps: only this one")
    args = parser.parse_args()
    print(harness.describe_machine(["torch"]), flush=True)
    if args.part == "run":
        _run(args.checkout, args.folder, args.steps)
        return
    configs = trellis_weights.released_configs(args.checkout)
    with settings.override(device="cpu"):
        trellis = import_trellis(args.checkout)
        if args.part == "weights":
            del configs["slat_decoder_rf"]
            trellis_weights.write_pipeline(
                trellis.models, configs, "dinov2_vitl14_reg", args.folder
            )
            return
        for name in [args.model] if args.model else _FLOW_MODELS:
            configs[name]["args"]["num_blocks"] = args.blocks or configs[name]["args"]["num_blocks"]
            _compare(trellis, name, configs[name], args.rounds)


if __name__ == "__main__":
    main()
