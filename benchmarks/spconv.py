"""U-Nets written against `spconv.pytorch`, on Braze and on spconv's CPU build.

Both load one checkpoint. Every timed pass starts from bare features and indices, in random order as
a data loader gives them, so it pays for its maps. spconv's CPU build is right only on one thread.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import braze.sparse.spconv.pytorch as ours
from benchmarks.harness import describe_machine, interleave, medians, positive, progress, table
from benchmarks.sparse import keep_freed_memory, ratio, surface


class Design(NamedTuple):
    """Channels and residual blocks at each level, on the way down and up, from the finest."""

    stem_kernel: int
    down_kernel: int
    down: tuple[tuple[int, int], ...]
    up: tuple[tuple[int, int], ...]


DESIGNS = {
    # The widths and depths of Pointcept's SpUNet.
    "indoor": Design(
        5,
        2,
        ((32, 0), (32, 2), (64, 3), (128, 4), (256, 6)),
        ((96, 2), (96, 2), (128, 2), (256, 2)),
    ),
    # The widths and strided kernels of OpenPCDet's UNetV2.
    "lidar": Design(3, 3, ((16, 1), (32, 1), (64, 1), (64, 1)), ((16, 1), (32, 1), (64, 1))),
}


def unet(spconv: ModuleType, design: Design) -> nn.Module:
    def normed(conv: Any, *sizes: int, key: str | None, relu: bool = True) -> nn.Module:
        layers = conv(*sizes, bias=False, indice_key=key), nn.BatchNorm1d(sizes[1])
        return spconv.SparseSequential(*layers, *[nn.ReLU()] * relu)

    class Block(spconv.SparseModule):
        def __init__(self, inputs: int, width: int, key: str) -> None:
            super().__init__()
            self.first = normed(spconv.SubMConv3d, inputs, width, 3, key=key)
            self.second = normed(spconv.SubMConv3d, width, width, 3, key=key, relu=False)
            self.skip = spconv.Identity()
            if inputs != width:
                self.skip = normed(spconv.SubMConv3d, inputs, width, 1, key=None, relu=False)

        def forward(self, x: Any) -> Any:
            y = self.second(self.first(x))
            return y.replace_feature((y.features + self.skip(x).features).relu())

    class Level(spconv.SparseModule):
        def __init__(self, level: int) -> None:
            super().__init__()
            (width, blocks), key = design.down[level], f"subm{level}"
            self.before = spconv.SparseSequential(
                *(Block(width, width, key) for _ in range(blocks))
            )
            self.width, self.coarser = width, None
            if level == len(design.up):
                return
            inner, size, pair = Level(level + 1), design.down_kernel, f"down{level}"
            (self.width, blocks), strided = design.up[level], (size, 2, size % 2)
            self.coarser = spconv.SparseSequential(
                normed(spconv.SparseConv3d, width, design.down[level + 1][0], *strided, key=pair),
                inner,
                normed(spconv.SparseInverseConv3d, inner.width, self.width, size, key=pair),
            )
            inputs = [width + self.width, *[self.width] * (blocks - 1)]
            self.after = spconv.SparseSequential(*(Block(n, self.width, key) for n in inputs))

        def forward(self, x: Any) -> Any:
            x = self.before(x)
            if self.coarser is None:
                return x
            y = self.coarser(x)
            return self.after(y.replace_feature(torch.cat((y.features, x.features), 1)))

    stem = normed(spconv.SubMConv3d, 6, design.down[0][0], design.stem_kernel, key="stem")
    return spconv.SparseSequential(stem, Level(0), spconv.SubMConv3d(design.up[0][0], 20, 1))


def segment(spconv: ModuleType, net: nn.Module, features: Tensor, indices: Tensor) -> Tensor:
    shape = (indices[:, 1:].amax(0) + 96).tolist()
    return net(spconv.SparseConvTensor(features, indices, shape, 1)).features


def seconds(call: Callable[[], object], threads: int, _round_number: int) -> float:
    torch.set_num_threads(threads)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def compare(
    theirs: ModuleType, name: str, voxels: int, threads: int, rounds: int
) -> list[list[str]]:
    indices = surface(voxels)
    inputs = torch.randn(len(indices), 6), indices[torch.randperm(len(indices))]
    net, peer = unet(ours, DESIGNS[name]), unet(theirs, DESIGNS[name])
    calls = {
        "Braze": functools.partial(segment, ours, net, *inputs),
        "spconv": functools.partial(segment, theirs, peer, *inputs),
    }
    with torch.no_grad():
        # With a real pass's statistics, the deepest layers count in the output as the first do.
        for module in net.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = 1.0
        calls["Braze"]()
        peer.eval().load_state_dict(net.eval().state_dict())
        torch.set_num_threads(1)
        actual, expected = (call() for call in calls.values())
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        error = float((actual - expected).norm() / expected.norm())
        runs = {
            f"{library} {count}": functools.partial(seconds, call, count)
            for count in sorted({1, threads})
            for library, call in calls.items()
        }
        samples = interleave(runs, rounds)
    times, rows = medians(samples), []
    for count, peer_count in dict.fromkeys([(threads, 1), (1, 1), (threads, threads)]):
        pair = f"Braze {count}", f"spconv {peer_count}"
        label = f"{name}, {len(indices):,} voxels; threads {count} and {peer_count}"
        figures = [f"{1000 * times[each]:.0f}" for each in pair]
        figures += [f"{ratio(samples, *pair[::-1]):.2f}", f"{error:.0e}" if peer_count == 1 else ""]
        rows.append([label, *figures])
        progress(" | ".join(rows[-1]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spconv", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--voxels", type=positive, default=50_000, help="default: 50000")
    arguments, threads = parser.parse_args(), torch.get_num_threads()
    with warnings.catch_warnings(action="ignore"):
        import spconv.pytorch as theirs

    torch.manual_seed(0)
    keep_freed_memory()
    machine = describe_machine(["braze", "torch", "spconv"])
    print(f"{machine} Rounds: {arguments.rounds}, interleaved.\n")
    sizes = arguments.voxels, threads, arguments.rounds
    rows = [row for name in DESIGNS for row in compare(theirs, name, *sizes)]
    print(table("A U-Net in fp32", ["", "Braze, ms", "spconv, ms", "Speed", "Difference"], rows))


if __name__ == "__main__":
    main()
