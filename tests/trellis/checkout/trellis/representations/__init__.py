import numpy as np
import torch
import trimesh
import utils3d


class Gaussian:
    def __init__(self, places, rotations):
        self.get_xyz = places.cuda()
        self.get_rotation = rotations / torch.ones(1, device="cuda")

    def save_ply(self, path):
        matrices = utils3d.numpy.quaternion_to_matrix(self.get_rotation.numpy())
        assert np.isfinite(utils3d.numpy.matrix_to_quaternion(matrices)).all()
        trimesh.PointCloud(self.get_xyz.numpy()).export(path, "ply")
