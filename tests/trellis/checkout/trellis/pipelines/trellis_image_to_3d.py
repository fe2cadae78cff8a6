import numpy as np
import open3d
import rembg
import torch
import torch.nn.functional as F
from PIL import Image

from trellis.modules import sparse as sp
from trellis.pipelines import samplers
from trellis.pipelines.base import Pipeline


class TrellisImageTo3DPipeline(Pipeline):
    def __init__(self, models, image_cond_model, **parts):
        vars(self).update(parts, models=models)
        self._init_image_cond_model(image_cond_model)

    @staticmethod
    def from_pretrained(path):
        loaded = Pipeline.from_pretrained(path)
        for name in ("sparse_structure_sampler", "slat_sampler"):
            kind = loaded.args[name]
            loaded.args[name] = getattr(samplers, kind["name"])(**kind["args"])
            loaded.args[f"{name}_params"] = kind["params"]
        return TrellisImageTo3DPipeline(loaded.models, **loaded.args)

    def _init_image_cond_model(self, name):
        raise AssertionError("TRELLIS fetches code from GitHub here")

    def voxelize(self, mesh: open3d.geometry.TriangleMesh):
        return open3d.geometry.VoxelGrid.create_from_triangle_mesh(mesh)

    def preprocess_image(self, image):
        image = image if image.mode == "RGBA" else rembg.remove(image)
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")

    def get_cond(self, images):
        pixels = torch.tensor(np.stack([each.resize((518, 518)) for each in images])) / 255
        pixels = self.image_cond_model_transform(pixels.movedim(-1, 1))
        tokens = self.models["image_cond_model"](pixels, is_training=True)["x_prenorm"]
        return {"cond": F.layer_norm(tokens, tokens.shape[-1:]), "neg_cond": 0 * tokens}

    def sample_sparse_structure(self, cond, num_samples, params):
        flow = self.models["sparse_structure_flow_model"]
        noise = torch.randn(num_samples, 8, *[flow.resolution] * 3)
        params = self.sparse_structure_sampler_params | params | cond
        latent = self.sparse_structure_sampler.sample(flow, noise, **params)
        return (self.models["sparse_structure_decoder"](latent)[:, 0] > 0).nonzero()

    def sample_slat(self, cond, coords, params):
        noise = sp.SparseTensor(torch.randn(len(coords), 8), coords)
        params = self.slat_sampler_params | params | cond
        return self.slat_sampler.sample(self.models["slat_flow_model"], noise, **params)

    @torch.no_grad()
    def run(self, image, seed):
        cond = self.get_cond([self.preprocess_image(image)])
        torch.manual_seed(seed)
        latents = self.sample_slat(cond, self.sample_sparse_structure(cond, 1, {}), {})
        decoders = {"mesh": "slat_decoder_mesh", "gaussian": "slat_decoder_gs"}
        return {kind: self.models[name](latents) for kind, name in decoders.items()}
