from types import SimpleNamespace as MeshExtractResult

import torch
from trellis.representations.mesh.flexicubes.flexicubes import CORNERS, FlexiCubes

PARTS = {"sdf": (0, 8, 8), "deform": (8, 32, 8), "weights": (32, 53, 0), "color": (53, 101, 8)}


class SparseFeatures2Mesh:
    """Hands its extractor the whole grid."""

    def __init__(self, res, device="cuda"):
        self.res, self.sdf_bias, self.use_color = res, -1 / res, True
        self.mesh_extractor = FlexiCubes()
        self.reg_v = torch.ones([res + 1] * 3, device=device).nonzero()
        self.reg_c = self.corners_of(torch.ones([res] * 3).nonzero())

    def corners_of(self, cubes):
        x, y, z = (cubes[:, None] + CORNERS).unbind(-1)
        return (x * (self.res + 1) + y) * (self.res + 1) + z

    def get_layout(self, feats, name):
        start, stop, corners = PARTS[name]
        return feats[:, start:stop].unflatten(1, (8, -1)) if corners else feats[:, start:stop]

    def __call__(self, cubes, training=False):
        res, places = self.res, cubes.coords[:, 1:].long()
        parts = {name: self.get_layout(cubes.feats, name) for name in PARTS}
        values = torch.cat((parts["sdf"] + self.sdf_bias, parts["deform"], parts["color"]), -1)
        rows = self.corners_of(places).view(-1, 1).expand(-1, 10)
        points = torch.eye(10)[0].repeat(len(self.reg_v), 1)
        points.scatter_reduce_(0, rows, values.flatten(0, 1), "mean", include_self=False)
        weights = torch.zeros(res, res, res, 21).index_put_(places.unbind(1), parts["weights"])
        beta, alpha, gamma = weights.view(-1, 21).split((12, 8, 1), 1)
        moved = self.reg_v / res - 0.5 + points[:, 1:4].tanh() / (2 * res)
        vertices, faces, _, colours = self.mesh_extractor(
            moved, points[:, 0], self.reg_c, res, beta, alpha, gamma[:, 0], points[:, 4:]
        )
        return MeshExtractResult(vertices=vertices, faces=faces, vertex_attrs=colours)
