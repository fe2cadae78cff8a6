"""Qwen2-VL's image processor and vision tower, which are those of transformers."""

import threading
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import torch

from braze.errors import ArgumentError, ContextLengthError, ModelError
from braze.llm.images import Image, open_picture
from braze.llm.layers.loader import WeightLoader
from braze.llm.sources.files import read_json


class Tower:
    """Runs in PyTorch, in float32, on the thread that makes the request."""

    def __init__(
        self, fields: dict[str, Any], image_token: int, hidden_size: int, weights: WeightLoader
    ) -> None:
        try:
            import PIL  # noqa: F401
            from transformers.models.qwen2_vl import (
                configuration_qwen2_vl,
                image_processing_pil_qwen2_vl,
                modeling_qwen2_vl,
            )
        except ImportError as error:
            raise ModelError(
                f"Qwen2-VL needs the vision extra: in a clone, pip install '.[vision]' ({error})"
            ) from None
        folder = weights.checkpoint.path
        newer = read_json(folder / "processor_config.json", optional=True).get("image_processor")
        options = newer or read_json(folder / "preprocessor_config.json")
        try:
            self._processor = image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil(**options)
            config = configuration_qwen2_vl.Qwen2VLVisionConfig.from_dict(fields)
            with torch.device("meta"):
                self._tower: Any = modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel(config)
        except Exception as error:  # transformers validates with errors of many types.
            raise ModelError(f"{folder}: a vision setting is not valid: {error}") from None
        if config.hidden_size != hidden_size:
            raise ModelError(f"{folder}: vision_config.hidden_size must be {hidden_size}")
        state = {
            name: weights.read(f"visual.{name}", *tensor.shape).float()
            for name, tensor in self._tower.state_dict().items()
        }
        self._tower.load_state_dict(state, assign=True)
        # Its frequencies are computed, not stored, so those made above hold nothing.
        self._tower.rotary_emb = type(self._tower.rotary_emb)(config).to(weights.device)
        self._tower.train(False)
        self._image_token, self._merge = image_token, config.spatial_merge_size
        self._device = weights.device
        self._running = threading.Lock()  # One image's working memory at a time.

    def insert(
        self, token_ids: list[int], sources: Sequence[object], limit: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        marks = [place for place, token in enumerate(token_ids) if token == self._image_token]
        if len(marks) != len(sources):
            raise ArgumentError(
                f"the prompt has {len(marks)} image tokens for {len(sources)} images"
            )
        expanded, images = list(token_ids), []
        with self._running, torch.inference_mode():
            for mark, source in zip(marks, sources, strict=True):
                start = mark + len(expanded) - len(token_ids)
                images.append(self._embed(source, start, room=limit - len(expanded)))
                expanded[start : start + 1] = [self._image_token] * len(images[-1].embeddings)
        return expanded, tuple(images)

    def _embed(self, source: object, start: int, room: int) -> Image:
        picture = open_picture(source)
        try:
            inputs = self._processor(images=[picture], return_tensors="pt")
        except ValueError as error:
            raise ArgumentError(f"the model cannot take this image: {error}") from None
        patches, grid = inputs["pixel_values"], inputs["image_grid_thw"]
        rows, columns = (size // self._merge for size in grid[0, 1:].tolist())
        if rows * columns > room:
            raise ContextLengthError(
                f"an image of {picture.width}x{picture.height} takes {rows * columns} tokens, but "
                f"the context (max_model_len) has room for {max(room, 0)}"
            )
        output = self._tower(patches.to(self._device), grid_thw=grid.to(self._device))
        digest = blake2b(patches.numpy().tobytes(), salt=b"%d" % columns).digest()
        return Image(start, rows, columns, output.pooler_output, digest)
