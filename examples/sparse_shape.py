"""Voxelise a shape, teach a small sparse network its normals, and save a picture.

The network sees only which voxels are occupied. Needs trimesh and matplotlib.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import trimesh
from matplotlib.figure import Figure
from torch import Tensor, nn

import braze.sparse as sp


class Network(nn.Module):
    """A U-Net of one level, with windowed attention at the bottom."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(sp.SparseConv3d(1, width, 5), sp.SparseSiLU())
        self.coarse = nn.Sequential(
            sp.SparseDownsample(2),
            sp.SparseConv3d(width, width, 3),
            sp.transformer.SparseTransformerBlock(width, 2, attn_mode="windowed", window_size=4),
            sp.SparseUpsample(2),
        )
        self.head = nn.Sequential(
            sp.SparseGroupNorm(4, width), sp.SparseSiLU(), sp.SparseLinear(width, 3)
        )

    def forward(self, x: sp.SparseTensor) -> sp.SparseTensor:
        fine = self.stem(x)
        return self.head(fine + self.coarse(fine))


def surface_points(path: Path | None, count: int) -> Tensor:
    shape = trimesh.creation.torus(1.0, 0.4) if path is None else trimesh.load(path)
    if isinstance(shape, trimesh.Scene):
        shape = shape.to_mesh()
    if isinstance(shape, trimesh.Trimesh) and shape.area:
        return torch.tensor(np.array(trimesh.sample.sample_surface(shape, count, seed=0)[0]))
    return torch.tensor(np.array(shape.vertices))


def voxelise(points: Tensor, resolution: int) -> sp.SparseTensor:
    points = points - points.amin(0)
    places = (points / points.max().clamp(min=1e-30) * (resolution - 1)).round().int().unique(dim=0)
    return sp.SparseTensor(torch.ones(len(places), 1), F.pad(places, (1, 0)))


@torch.no_grad()
def normals(x: sp.SparseTensor) -> Tensor:
    """Where each voxel's neighbours spread least, unsigned. A convolution sums their moments."""
    offsets = torch.cartesian_prod(*[torch.arange(-2.0, 3.0)] * 3)
    moments = sp.SparseConv3d(1, 9, 5, bias=False)
    products = torch.einsum("ki,kj->ijk", offsets, offsets)
    moments.conv.weight.copy_(products.reshape_as(moments.conv.weight))
    return torch.linalg.eigh(moments(x).feats.view(-1, 3, 3)).eigenvectors[:, :, 0].abs()


def draw(places: Tensor, colours: dict[str, Tensor], resolution: int, path: Path) -> None:
    figure = Figure(figsize=(5 * len(colours), 4.5))
    figure.subplots_adjust(0, 0, 1, 0.92, wspace=0)
    for number, (title, colour) in enumerate(colours.items(), 1):
        axes = figure.add_subplot(1, len(colours), number, projection="3d", title=title)
        style = {"s": (330 / resolution) ** 2, "marker": "s", "depthshade": False, "lw": 0}
        axes.scatter(*places.T.numpy(), c=colour.abs().clamp(max=1).numpy(), **style)
        axes.set_aspect("equal")
        axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", type=Path, help="mesh or point cloud; default: a torus")
    parser.add_argument("--output", type=Path, default=Path("sparse_shape.png"))
    parser.add_argument("--resolution", type=int, default=48)
    parser.add_argument("--steps", type=int, default=60, help="of training")
    arguments = parser.parse_args()
    if arguments.shape and not arguments.shape.is_file():
        parser.error(f"there is no file {arguments.shape}")
    if not 2 <= arguments.resolution <= 1024:
        parser.error("the resolution must be from 2 to 1024")

    torch.manual_seed(0)
    points = surface_points(arguments.shape, 40 * arguments.resolution**2)
    x = voxelise(points, arguments.resolution)
    network, target = Network(), normals(x)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    with torch.inference_mode():  # Without gradients, Braze's kernels run.
        before = network(x).feats
    for _ in range(arguments.steps):
        optimizer.zero_grad()
        F.mse_loss(network(x).feats, target).backward()
        optimizer.step()
    with torch.inference_mode():
        after = network(x).feats

    colours = {"Normals": target, "Untrained": before, f"After {arguments.steps} steps": after}
    draw(x.coords[:, 1:], colours, arguments.resolution, arguments.output)
    errors = (F.mse_loss(each, target) for each in (before, after))
    print("{:,} voxels; error {:.4f} before training, {:.4f} after".format(len(target), *errors))
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
