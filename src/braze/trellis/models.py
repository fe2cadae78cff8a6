"""Putting TRELLIS's models on Braze's kernels. They are known by their layers' names."""

from typing import Any, TypeVar

from torch import float32, nn

from braze import settings
from braze.errors import ArgumentError, StateError, warn_once
from braze.sparse.conv_weights import quantize_convolutions
from braze.sparse.dense import Linear
from braze.trellis.conv import GridConv3d
from braze.trellis.surface import SurfaceExtractor
from braze.trellis.transformer import FlowTransformer

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, quantization: str | None = None) -> Model:
    """Change one of TRELLIS's models, in place, for inference on the CPU.

    `quantization` is by default the setting's. It applies to flow models: "auto" keeps float
    weights, and all but "none" bring low-precision attention. Decoders keep float arithmetic.
    """
    chosen = {} if quantization is None else {"quantization": quantization}
    with settings.override(**chosen):
        format = settings.current().quantization
    if any(not parameter.is_cpu for parameter in model.parameters()):
        raise ArgumentError("accelerate() is for the CPU, and this model is on another device")
    _accelerate(model.requires_grad_(False), format)
    return model


def _accelerate(model: Any, format: str) -> None:
    blocks = getattr(model, "blocks", ())
    if blocks and isinstance(blocks[0], FlowTransformer) and blocks[0].format != format:
        raise StateError(
            f"this model is already accelerated with quantization {blocks[0].format}; for "
            f"{format}, set BRAZE_QUANTIZATION before it is loaded"
        )
    is_flow_model = bool(blocks) and all(map(_is_flow_block, blocks))
    if is_flow_model and not all(map(_can_fuse, blocks)):
        warn_once(
            "this flow model's blocks are not quantised or fused: that needs TRELLIS's own, with "
            "full attention and no rotary positions"
        )
    elif is_flow_model:
        model.blocks = nn.ModuleList([FlowTransformer(blocks, format)])
        _compute_in_float32(model)
        # Not those after the blocks: guidance multiplies what its two passes round differently.
        if format not in ("auto", "none") and hasattr(model, "input_blocks"):
            quantize_convolutions(model.input_blocks, format)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        elif GridConv3d.can_replace(layer):
            layer.__class__ = GridConv3d
    if any(isinstance(layer, GridConv3d) for layer in model.modules()):
        _compute_in_float32(model)
    if hasattr(getattr(model, "mesh_extractor", None), "reg_c"):
        model.mesh_extractor = SurfaceExtractor(model.mesh_extractor)


def _is_flow_block(block: Any) -> bool:
    return hasattr(block, "share_mod") and hasattr(block, "cross_attn")


def _can_fuse(block: Any) -> bool:
    if hasattr(block, "modulation"):  # TRELLIS.2's learned offsets.
        return False
    return block.self_attn.attn_mode == "full" and not block.self_attn.use_rope


def _compute_in_float32(model: Any) -> None:
    model.float()
    model.dtype = float32  # TRELLIS casts its activations to this.
