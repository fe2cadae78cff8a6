"""Convolution: each kind of layer against PyTorch and the processor's peak, and int8's quality."""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images

import braze
from benchmarks.harness import describe_machine, interleave, positive
from braze import runtime
from braze.backends.cpu.language import Array, Kernel, Lanes, Var, fma
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import current_target
from braze.ops import conv
from braze.runtime.processor import compute_units

PEAK_CHAINS, PEAK_STEPS = 12, 100_000


class Layer(NamedTuple):
    inputs: int
    outputs: int
    size: tuple[int, int]
    taps: tuple[int, int]
    stride: int = 1
    groups: int = 1


LAYERS = {
    "ResNet stem, 7x7": Layer(3, 64, (224, 224), (7, 7), 2),
    "3x3, 64 at 56": Layer(64, 64, (56, 56), (3, 3)),
    "1x1, 64 to 256 at 56": Layer(64, 256, (56, 56), (1, 1)),
    "3x3 by 2, 128 at 56": Layer(128, 128, (56, 56), (3, 3), 2),
    "3x3, 256 at 14": Layer(256, 256, (14, 14), (3, 3)),
    "1x1, 1024 to 256 at 14": Layer(1024, 256, (14, 14), (1, 1)),
    "3x3, 512 at 7": Layer(512, 512, (7, 7), (3, 3)),
    "3x3, 128 at 256": Layer(128, 128, (256, 256), (3, 3)),
    "3x3, 26 groups of 8 at 14": Layer(208, 208, (14, 14), (3, 3), groups=26),
    "Depthwise 3x3, 144 at 56": Layer(144, 144, (56, 56), (3, 3), groups=144),
    "Depthwise 3x3 by 2, 96 at 112": Layer(96, 96, (112, 112), (3, 3), 2, 96),
    "Depthwise 7x7, 384 at 14": Layer(384, 384, (14, 14), (7, 7), groups=384),
    "Depthwise 5x5, 1152 at 7": Layer(1152, 1152, (7, 7), (5, 5), groups=1152),
    "Patches of 14, to 384": Layer(3, 384, (224, 224), (14, 14), 14),
    "Whisper, 3 by 2": Layer(384, 384, (1, 3000), (1, 3), 2),
    "wav2vec2, 10 by 5": Layer(1, 512, (1, 32_000), (1, 10), 5),
}


@kernel
def multiply_add(k: Kernel, x: Array) -> None:
    """Nothing but independent FMAs, on every thread."""
    places = [Lanes(n * k.lanes, k.lanes) for n in range(PEAK_CHAINS)]
    factor, totals = x[k.thread, places[0]], [Var(x[k.thread, i]) for i in places]
    with k.loop(PEAK_STEPS):
        for total in totals:
            total.value = fma(factor, factor, total.value)
    for i, total in zip(places, totals, strict=True):
        x[k.thread, i] = total.value


def seconds(work: Callable[[], object], _round: int) -> float:
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def recorded(work: Callable[[], object]) -> Callable[[], None]:
    with runtime.record() as graph:
        work()
    return graph.replay


def layers(rounds: int) -> None:
    """The convolution alone, which is PyTorch's best case: nothing is folded into it."""
    lanes = current_target().lanes
    peak = recorded(partial(multiply_add, torch.zeros(compute_units(), PEAK_CHAINS * lanes)))
    peak_work = PEAK_CHAINS * PEAK_STEPS * lanes * compute_units()
    print("| Layer | PyTorch, ms | Braze, ms | Ratio | Of the fp32 peak | int8, ms |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, (inputs, outputs, size, taps, stride, groups) in LAYERS.items():
        x, weight = torch.randn(1, inputs, *size), torch.randn(outputs, inputs // groups, *taps)
        padding = [0 if count == stride else count // 2 for count in taps]
        axes = *conv.sliding(size, taps, (stride, stride), padding, (1, 1)), groups
        runs = {
            "peak": peak,
            "torch": partial(F.conv2d, x, weight, None, stride, padding, 1, groups),
            "braze": recorded(partial(conv.convolution, x, weight.flatten(1), *axes)),
        }
        if groups == 1:
            packed = conv.pack_filters(weight.flatten(1))
            runs["int8"] = recorded(partial(conv.convolution, x, packed, *axes))
        samples = interleave({key: partial(seconds, run) for key, run in runs.items()}, rounds)
        ms = {key: 1e3 * statistics.median(values) for key, values in samples.items()}
        work = weight.numel() * axes[0].outputs * axes[1].outputs
        share = work / ms["braze"] / (peak_work / ms["peak"])
        int8 = f"{ms['int8']:.2f}" if "int8" in ms else ""
        times = f"{ms['torch']:.2f} | {ms['braze']:.2f} | {ms['torch'] / ms['braze']:.2f}"
        print(f"| {name} | {times} | {share:.0%} | {int8} |", flush=True)


def quality(repository: str, count: int) -> None:
    """On crops of scikit-learn's two photographs, of any size from 150 pixels up."""
    model = transformers.AutoModelForImageClassification.from_pretrained(repository).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    fast = braze.fuse(copy.deepcopy(model), quantization="int8")
    draw, photographs, cosines, agreed = random.Random(0), load_sample_images().images, [], 0
    for number in range(count):
        photograph, side = photographs[number % 2], draw.randint(150, 420)
        top, left = (draw.randrange(size - side) for size in photograph.shape[:2])
        crop = photograph[top : top + side, left : left + side].copy()
        x = processor(crop, return_tensors="pt").pixel_values.contiguous()
        with torch.inference_mode():
            expected, logits = model(x).logits[0], fast(x).logits[0]
        # A shift of all logits changes no answer, and would flatter the cosine.
        cosines.append(
            F.cosine_similarity(logits - logits.mean(), expected - expected.mean(), 0).item()
        )
        agreed += int(logits.argmax() == expected.argmax())
    print(
        f"{repository} in int8: cosine of centred logits {statistics.mean(cosines):.5f}, "
        f"at least {min(cosines):.5f}; top-1 agrees with fp32 on {agreed} of {count} crops"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conv", description=__doc__)
    parser.add_argument("--part", choices=("layers", "quality"), help="default: both")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--model", nargs="+", default=["microsoft/resnet-50"])
    parser.add_argument("--crops", type=positive, default=200)
    options = parser.parse_args()
    print(describe_machine(["torch"]), end="\n\n")
    if options.part != "quality":
        with torch.inference_mode():
            layers(options.rounds)
    if options.part != "layers":
        for repository in options.model:
            quality(repository, options.crops)


if __name__ == "__main__":
    main()
