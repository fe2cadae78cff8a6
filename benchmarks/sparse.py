"""`braze.sparse` against spconv's CPU build and plain PyTorch, on the surface of a sphere.

Every timed call starts from bare features and coordinates, so it pays for checking them and for
its neighbour maps or windows.
"""

import argparse
import ctypes
import functools
import math
import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import braze.sparse as sp
from benchmarks import sparse_peers as peers
from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from braze.sparse.conv_weights import quantize_convolutions

Call = Callable[[], Tensor]
Samples = Mapping[str, Sequence[float]]

CONVOLUTIONS = [  # voxels, channels, precision
    (20_000, 64, "fp32"),
    (20_000, 128, "fp32"),
    *((5_000, 1024, precision) for precision in ("fp32", "bf16", "int8")),
]
_FLOAT_PEERS = {"torch.mm": peers.gather_mm_scatter, "oneDNN": peers.gather_onednn_scatter}
CONVOLUTION_PEERS = {
    "fp32": _FLOAT_PEERS | {"spconv": peers.spconv},
    "bf16": _FLOAT_PEERS,
    "int8": {"torch._int_mm": peers.gather_int8_scatter},
}
SAMPLE_SECONDS = 0.15
# A shell this thick gives a voxel about 15 neighbours, as a voxelised mesh does.
THICKNESS = 1.5


def surface(voxels: int) -> Tensor:
    """The coordinates of about that many voxels."""
    radius = math.sqrt(voxels / (4 * math.pi * THICKNESS))
    side = 2 * math.ceil(radius + THICKNESS / 2)
    squares = (torch.arange(side) - (side - 1) / 2).square()
    distance = (squares[:, None, None] + squares[:, None] + squares).sqrt()
    return ((distance - radius).abs() < THICKNESS / 2)[None].nonzero().int().contiguous()


def seconds(call: Call, _round_number: int) -> float:
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SAMPLE_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def race(calls: Mapping[str, Call], rounds: int) -> Samples:
    return interleave({name: functools.partial(seconds, c) for name, c in calls.items()}, rounds)


def ratio(samples: Samples, above: str, below: str) -> float:
    """The median, over the rounds, of one time divided by the other."""
    return statistics.median(a / b for a, b in zip(samples[above], samples[below], strict=True))


def report(label: str, samples: Samples) -> list[str]:
    """Each time, and Braze's speed over the fastest peer's."""
    times = medians(samples)
    best = min(times.keys() - {"Braze"}, key=times.__getitem__)
    milliseconds = (f"{1000 * each:.1f}" for each in times.values())
    return [label, *milliseconds, f"{ratio(samples, best, 'Braze'):.2f}"]


def convolve(layer: nn.Module, feats: Tensor, coords: Tensor) -> Tensor:
    return layer(sp.SparseTensor(feats, coords)).feats


def attend_in_windows(qkv: Tensor, coords: Tensor) -> Tensor:
    x = sp.SparseTensor(qkv, coords)
    return sp.sparse_windowed_scaled_dot_product_self_attention(x, 8).feats


def attend_fully(qkv: Tensor, coords: Tensor) -> Tensor:
    return sp.sparse_scaled_dot_product_attention(sp.SparseTensor(qkv, coords)).feats


def race_convolutions(voxels: int, channels: int, precision: str, rounds: int) -> list[str]:
    """Braze and the fastest peer at a precision, each with its relative error from float64."""
    coords, layer = surface(voxels), sp.SparseConv3d(channels, channels, 3)
    feats = torch.randn(len(coords), channels)
    exact = peers.gather_mm_scatter(*(x.double() for x in layer.parameters()))
    expected = exact(feats.double(), coords)
    if precision == "bf16":
        layer, feats = layer.bfloat16(), feats.bfloat16()
    elif precision == "int8":
        quantize_convolutions(layer, "int8")
    parameters = layer.conv.weight.data, layer.conv.bias.data
    calls = {"Braze": functools.partial(convolve, layer, feats, coords)}
    for name, make in CONVOLUTION_PEERS[precision].items():
        calls[name] = functools.partial(make(*parameters), feats, coords)
    errors = {name: (call() - expected).norm() / expected.norm() for name, call in calls.items()}
    samples = race(calls, rounds)
    times, label = medians(samples), f"{len(coords):,} voxels, {channels:,} channels, {precision}"
    cells = {name: [f"{1000 * times[name]:.1f}", f"{errors[name]:.1e}"] for name in calls}
    progress(f"{label}: " + "; ".join("{} {} ms, error {}".format(n, *cells[n]) for n in cells))
    best = min(times.keys() - {"Braze"}, key=times.__getitem__)
    return [label, *cells["Braze"], best, *cells[best], f"{ratio(samples, best, 'Braze'):.2f}"]


def convolution(rounds: int) -> str:
    rows = [race_convolutions(*case, rounds) for case in CONVOLUTIONS]
    header = ["", "Braze, ms", "Error", "Fastest peer", "Its ms", "Its error", "Speed"]
    return table("Submanifold 3x3x3 convolution", header, rows)


def attention(rounds: int) -> str:
    windows = "Windows of 8", 20_000, 12, attend_in_windows
    rows = []
    for label, voxels, heads, ours, peer, theirs in (
        (*windows, "a plain loop", functools.partial(peers.plain_loop, window=8)),
        (*windows, "a tuned loop", functools.partial(peers.tuned_loop, window=8)),
        ("Full", 5_000, 16, attend_fully, "one call", lambda qkv, _: peers.attend(*qkv.unbind(1))),
    ):
        coords = surface(voxels)
        inputs = torch.randn(len(coords), 3, heads, 64), coords
        torch.testing.assert_close(ours(*inputs), theirs(*inputs), atol=1e-4, rtol=1e-4)
        calls = {
            "Braze": functools.partial(ours, *inputs),
            "SDPA": functools.partial(theirs, *inputs),
        }
        case = f"{label}, {len(coords):,} voxels, {heads} heads; SDPA in {peer}"
        rows.append(report(case, race(calls, rounds)))
    return table("Attention", ["fp32, heads of 64", "Braze, ms", "SDPA, ms", "Speed"], rows)


def block(rounds: int, peer_dtype: torch.dtype) -> str:
    """One block of TRELLIS's large image model, with its linear layers in fp16."""
    layer = sp.transformer.ModulatedSparseTransformerCrossBlock(1024, 1024, 16, qk_rms_norm=True)
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            module.half()
    coords = surface(5_000)
    inputs = [torch.randn(s).half() for s in ((len(coords), 1024), (1, 1024), (1, 1374, 1024))]
    state = {
        name: value.to(torch.promote_types(value.dtype, peer_dtype))
        for name, value in layer.state_dict().items()
    }
    peer_inputs = [each.to(peer_dtype) for each in inputs]
    calls = {
        "Braze": lambda: layer(sp.SparseTensor(inputs[0], coords), *inputs[1:]).feats,
        "PyTorch": functools.partial(peers.cross_block, state, 16, *peer_inputs),
    }
    torch.testing.assert_close(*(call().float() for call in calls.values()), atol=0.02, rtol=0.01)
    row = report(f"{len(coords):,} voxels, context of 1,374", race(calls, rounds))
    header = ["1,024 channels", "Braze in float16, ms", f"PyTorch in {peer_dtype}, ms", "Speed"]
    return table("Modulated cross block", [each.replace("torch.", "") for each in header], [row])


def scaled_call(operation: str, coords: Tensor) -> Call:
    if operation == "Windowed attention":
        return functools.partial(attend_in_windows, torch.randn(len(coords), 3, 12, 64), coords)
    layer = sp.SparseConv3d(64, 64, 3)
    return functools.partial(convolve, layer, torch.randn(len(coords), 64), coords)


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@torch.inference_mode()
def peak_bytes(operation: str, coords: list[list[int]]) -> int:
    """What one call adds to a fresh process, at its peak, beyond its inputs. Needs Linux."""
    scaled_call(operation, surface(100))()
    call = scaled_call(operation, torch.tensor(coords, dtype=torch.int32))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def scaling(rounds: int) -> str:
    surfaces = {"small": surface(20_000), "large": surface(200_000)}
    rows = []
    for operation in ("Convolution", "Windowed attention"):
        calls = {name: scaled_call(operation, coords) for name, coords in surfaces.items()}
        for call in calls.values():
            call()
        samples = race(calls, rounds)
        del calls, call
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            tasks = [(operation, coords.tolist()) for coords in surfaces.values()]
            small, large = pool.starmap(peak_bytes, tasks, chunksize=1)
        times = " to ".join(f"{1000 * each:.1f}" for each in medians(samples).values())
        time_ratio = f"{ratio(samples, 'large', 'small'):.1f}"
        sizes = f"{small / 2**20:.0f} to {large / 2**20:.0f}"
        rows.append([operation, times, time_ratio, sizes, f"{large / small:.1f}"])
    title = "From {:,} voxels to {:,}".format(*map(len, surfaces.values()))
    return table(title, ["", "ms", "Ratio", "Peak MiB", "Ratio"], rows)


PARTS: dict[str, Callable[[int], str]] = {
    "convolution": convolution,
    "attention": attention,
    "block": functools.partial(block, peer_dtype=torch.float32),
    "block-fp16": functools.partial(block, peer_dtype=torch.float16),
    "scaling": scaling,
}


def keep_freed_memory() -> None:
    """Spare the peers their page faults, which otherwise depend on what ran before."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all of them")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    keep_freed_memory()
    machine = describe_machine(["braze", "torch", "spconv"])
    print(f"{machine} Rounds: {arguments.rounds}, interleaved.\n")
    for part in arguments.part or PARTS:
        with torch.inference_mode():
            print(PARTS[part](arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
