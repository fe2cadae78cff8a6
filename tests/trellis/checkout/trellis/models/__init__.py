import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from trellis.modules import sparse as sp
from trellis.modules.transformer import ModulatedTransformerCrossBlock
from trellis.representations import Gaussian
from trellis.representations.mesh.cube2mesh import SparseFeatures2Mesh


def from_pretrained(path):
    config = json.loads(Path(f"{path}.json").read_text())
    model = globals()[config["name"]](**config["args"])
    model.load_state_dict(load_file(f"{path}.safetensors"))
    return model


class Flow(nn.Module):
    def __init__(self, resolution, model_channels, cond_channels, num_blocks, num_heads, **_):
        super().__init__()
        self.resolution, self.time = resolution, nn.Linear(64, model_channels)
        sizes = model_channels, cond_channels, num_heads
        self.blocks = nn.ModuleList(self.block(*sizes, qk_rms_norm=True) for _ in range(num_blocks))
        self.input_layer, self.out_layer = self.ends(model_channels)

    def run_blocks(self, h, t, cond):
        mod = self.time((t[:, None] / torch.arange(1, 65)).sin())
        for block in self.blocks:
            h = block(h, mod, cond)
        return h


class SparseStructureFlowModel(Flow):
    block = ModulatedTransformerCrossBlock

    def ends(self, width):
        self.register_buffer("pos_emb", torch.randn(self.resolution**3, width))
        return nn.Linear(8, width), nn.Linear(width, 8)

    def forward(self, x, t, cond):
        h = self.run_blocks(self.input_layer(x.flatten(2).mT) + self.pos_emb, t, cond)
        return self.out_layer(F.layer_norm(h, h.shape[-1:])).mT.reshape(x.shape)


class SLatFlowModel(Flow):
    block = sp.transformer.ModulatedSparseTransformerCrossBlock

    def ends(self, width):
        self.input_blocks = nn.Sequential(sp.SparseConv3d(width, width, 3))
        return sp.SparseLinear(8, width), sp.SparseLinear(width, 8)

    def forward(self, x, t, cond):
        return self.out_layer(self.run_blocks(self.input_blocks(self.input_layer(x)), t, cond))


class SparseStructureDecoder(nn.Module):
    def __init__(self, channels, **_):
        super().__init__()
        coarse, fine = channels
        self.input_layer = nn.Conv3d(8, coarse, 3, padding=1)
        upsample = nn.ModuleDict({"conv": nn.Conv3d(coarse, 8 * fine, 3, padding=1)})
        self.blocks = nn.ModuleList([upsample])
        last = nn.Conv3d(fine, 1, 3, padding=1)
        self.out_layer = nn.Sequential(nn.LayerNorm(fine), nn.SiLU(), last)

    def forward(self, z):
        children = self.blocks[0].conv(self.input_layer(z)).unflatten(1, (-1, 2, 2, 2))
        h = torch.einsum("bcijkxyz->bxiyjzkc", children)
        h = self.out_layer[0](h.reshape(len(z), *[2 * z.shape[-1]] * 3, -1))
        return self.out_layer[1:](h.movedim(-1, 1))


class SLatMeshDecoder(nn.Module):
    def __init__(self, resolution, model_channels, **_):
        super().__init__()
        self.model_channels = model_channels
        self.mesh_extractor = SparseFeatures2Mesh(res=2 * resolution)
        self.out_layer = nn.Linear(8, 101)

    def forward(self, x):
        cubes = sp.SparseSubdivide()(x.replace(self.out_layer(x.feats)))
        return [self.mesh_extractor(item, training=self.training) for item in cubes]


class SLatGaussianDecoder(nn.Module):
    def __init__(self, resolution, **_):
        super().__init__()
        self.resolution, self.out_layer = resolution, nn.Linear(8, 4)

    def forward(self, x):
        places = (x.coords[:, 1:] + 0.5) / self.resolution - 0.5
        return [Gaussian(places + 0.01 * x.feats[:, :3].tanh(), self.out_layer(x.feats))]
