"""DINOv2, which encodes the image. Its weights come from safetensors, and no code is fetched."""

import math

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from braze import ops
from braze.errors import ArgumentError, ModelError
from braze.trellis.files import find_file, read_config
from braze.trellis.transformer import add_gated, attend

# From the names of `torch.hub`, which pipelines use, to Meta's copies on the Hugging Face hub.
_REPOSITORIES = {
    f"dinov2_vit{size[0]}14{suffix}": f"facebook/dinov2{variant}-{size}"
    for size in ("small", "base", "large")
    for suffix, variant in (("", ""), ("_reg", "-with-registers"))
}


def normalize_pixels(images: Tensor) -> Tensor:
    """From RGB in 0..1 to ImageNet's standard scores."""
    mean = images.new_tensor((0.485, 0.456, 0.406))
    deviation = images.new_tensor((0.229, 0.224, 0.225))
    return (images - mean[:, None, None]) / deviation[:, None, None]


class ImageEncoder(nn.Module):
    """`name` is one of `torch.hub`'s, or a repository or folder in transformers' layout."""

    def __init__(self, name: str) -> None:
        super().__init__()
        source = _REPOSITORIES.get(name, name)
        config = read_config(source, "config.json")
        is_known = config.get("model_type") in ("dinov2", "dinov2_with_registers")
        if not is_known or config.get("use_swiglu_ffn"):
            raise ModelError(f"the image encoder {source} is not a small, base or large DINOv2")
        self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
        self._patch, self._eps = config["patch_size"], config["layer_norm_eps"]
        path = find_file(source, "model.safetensors")
        try:
            self._weights = load_file(path)
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged: {error}") from None
        if (
            last := f"encoder.layer.{self._layers - 1}.attention.output.dense.bias"
        ) not in self._weights:
            raise ModelError(f"{path} has no {last}")

    @torch.no_grad()
    def forward(self, images: Tensor, is_training: bool = True) -> dict[str, Tensor]:
        """The tokens before the last norm, as DINOv2 gives them when told `is_training`."""
        return {"x_prenorm": torch.stack([self._encode(image.float()) for image in images])}

    def _encode(self, image: Tensor) -> Tensor:
        x = self._embed(image)
        for index in range(self._layers):
            layer = f"encoder.layer.{index}"
            rows = ops.layer_norm(x, *self._pair(f"{layer}.norm1"), self._eps)
            query, key, value = (
                ops.linear(rows, *self._pair(f"{layer}.attention.attention.{part}"))
                for part in ("query", "key", "value")
            )
            rows = attend(*(each.view(len(x), self._heads, -1) for each in (query, key, value)))
            rows = ops.linear(rows, *self._pair(f"{layer}.attention.output.dense"))
            add_gated(x, rows, self._weights[f"{layer}.layer_scale1.lambda1"], out=x)
            rows = ops.layer_norm(x, *self._pair(f"{layer}.norm2"), self._eps)
            rows = ops.linear(rows, *self._pair(f"{layer}.mlp.fc1"), activation="gelu")
            rows = ops.linear(rows, *self._pair(f"{layer}.mlp.fc2"))
            add_gated(x, rows, self._weights[f"{layer}.layer_scale2.lambda1"], out=x)
        return x

    def _embed(self, image: Tensor) -> Tensor:
        """The class token, any registers, and the patches row by row."""
        positions = self._weights["embeddings.position_embeddings"][0]
        side = math.isqrt(len(positions) - 1) * self._patch
        if image.shape != (3, side, side):
            raise ArgumentError(f"an image must be [3, {side}, {side}], not {list(image.shape)}")
        weight, bias = self._pair("embeddings.patch_embeddings.projection")
        pixels = F.unfold(image, self._patch, stride=self._patch).T
        patches = ops.linear(pixels, weight.flatten(1), bias, residual=positions[1:])
        first = self._weights["embeddings.cls_token"][0] + positions[:1]
        registers = self._weights.get("embeddings.register_tokens", patches[None, :0])[0]
        return torch.cat((first, registers, patches)).float()

    def _pair(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
