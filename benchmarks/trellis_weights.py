"""Checkpoints of TRELLIS's image pipeline with random weights."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from braze.trellis.adaptation import SkipRandomInit

# Each model's file under the checkout's configs/, and its key there.
_RELEASED = {
    "sparse_structure_flow_model": ("generation/ss_flow_img_dit_L_16l8_fp16", "denoiser"),
    "sparse_structure_decoder": ("vae/ss_vae_conv3d_16l8_fp16", "decoder"),
    "slat_flow_model": ("generation/slat_flow_img_dit_L_64l8p2_fp16", "denoiser"),
    "slat_decoder_gs": ("vae/slat_vae_enc_dec_gs_swin8_B_64l8_fp16", "decoder"),
    "slat_decoder_rf": ("vae/slat_vae_dec_rf_swin8_B_64l8_fp16", "decoder"),
    "slat_decoder_mesh": ("vae/slat_vae_dec_mesh_swin8_B_64l8_fp16", "decoder"),
}
SAMPLER = {
    "name": "FlowEulerGuidanceIntervalSampler",
    "args": {"sigma_min": 1e-5},
    "params": {"steps": 25, "cfg_strength": 5.0, "cfg_interval": [0.5, 1.0], "rescale_t": 3.0},
}
RADIUS = 0.4  # of the sphere, in a cube of side 1
THICKNESS = 2.4  # of its shell, in voxels
_LOUD = 5000.0  # far above what random layers add


def released_configs(checkout: Path) -> dict[str, Any]:
    return {
        name: json.loads((checkout / f"configs/{file}.json").read_bytes())["models"][key]
        for name, (file, key) in _RELEASED.items()
    }


@torch.no_grad()
def random_model(models: Any, config: dict[str, Any]) -> nn.Module:
    """Every layer takes part. TRELLIS starts its gates and output layers at zero."""
    torch.manual_seed(0)
    with SkipRandomInit():
        model = getattr(models, config["name"])(**config["args"]).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # Scores then spread enough for attention to choose.
            values = 1.5 + 0.1 * torch.randn(parameter.shape)
        elif parameter.ndim > 1:
            values = torch.randn(parameter.shape).mul_(parameter[0].numel() ** -0.5)
        else:
            spread = 0.5 if "adaLN" in name else 0.1
            values = name.endswith("weight") + spread * torch.randn(parameter.shape)
        parameter.copy_(values)
    return model


def distances_to_sphere(side: int, radius: float = RADIUS) -> torch.Tensor:
    """Signed, from the centre of each cell of a grid."""
    axis = (torch.arange(side) + 0.5) / side - 0.5
    return (torch.cartesian_prod(axis, axis, axis).norm(dim=1) - radius).view(side, side, side)


@torch.no_grad()
def write_pipeline(
    models: Any, configs: dict[str, Any], encoder: str, folder: Path, radius: float = RADIUS
) -> None:
    """The weights are random, but for a few channels that make the shape a sphere.

    Random weights alone fill half the grid with noise, which costs many times what a shape does.
    """
    (folder / "ckpts").mkdir(parents=True, exist_ok=True)
    for name, config in configs.items():
        model = random_model(models, config)
        if name == "sparse_structure_flow_model":
            _sample_distances(model, radius)
        elif name == "sparse_structure_decoder":
            _decode_shell(model, configs["slat_flow_model"]["args"]["resolution"])
        elif name == "slat_decoder_mesh":  # Each corner of a decoded cube is inside.
            model.out_layer.weight[:8] *= 0.05
            model.out_layer.bias[:8] = -1
        (folder / f"ckpts/{name}.json").write_text(json.dumps(config))
        save_file(model.state_dict(), folder / f"ckpts/{name}.safetensors")
    args = {
        "models": {name: f"ckpts/{name}" for name in configs},
        "sparse_structure_sampler": SAMPLER,
        "slat_sampler": SAMPLER,
        "slat_normalization": {"mean": [0.1] * 8, "std": [0.5] * 8},
        "image_cond_model": encoder,
    }
    pipeline = {"name": "TrellisImageTo3DPipeline", "args": args}
    (folder / "pipeline.json").write_text(json.dumps(pipeline))


def _sample_distances(flow: Any, radius: float) -> None:
    """The first latent channel becomes the distance, by way of the position embedding."""
    distances = distances_to_sphere(flow.resolution, radius).flatten()
    fixed = torch.full_like(distances, 10.0)  # This sets the last norm's divisor.
    flow.pos_emb[:, :4] = 1e6 * torch.column_stack((distances, -distances, fixed, -fixed))
    flow.out_layer.weight[0] = 0
    flow.out_layer.weight[0, 0] = -_LOUD * 10 * (2 / flow.pos_emb.shape[1]) ** 0.5


def _decode_shell(decoder: Any, side: int) -> None:
    """Channel 0 carries the distance, and the last norm lets channel 1 through where that is 0."""
    first, (norm, _, last) = decoder.input_layer, decoder.out_layer
    first.weight[0], first.weight[:, 0] = 0, 0
    first.weight[0, 0, 1, 1, 1] = 1
    halves = torch.tensor([(0.25, 0.75, 0), (0, 0.75, 0.25)])
    for conv in (block.conv for block in decoder.blocks if hasattr(block, "conv")):
        conv.weight[:8], conv.weight[:, 0] = 0, 0
        for child, axes in enumerate(product(halves, repeat=3)):
            conv.weight[child, 0] = torch.einsum("x,y,z->xyz", *axes)
    conv.bias[8:16] = _LOUD * THICKNESS / 2 / side
    norm.weight[1], norm.bias[1], last.weight[:] = 1, 0, 0
    last.weight[0, 1, 1, 1, 1], last.bias[0] = 1, -((len(norm.weight) / 2) ** 0.5)
