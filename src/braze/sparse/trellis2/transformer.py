"""TRELLIS's transformer blocks, with TRELLIS.2's arguments, attention and modulation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from braze.sparse.attention.rope import ROPE_FREQ
from braze.sparse.transformer.blocks import (
    CrossAttentionBlock,
    SelfAttentionBlock,
    SparseFeedForwardNet,
)
from braze.sparse.transformer.modulated import (
    ModulatedBlock,
    ModulatedCrossAttentionBlock,
    ModulatedSelfAttentionBlock,
)
from braze.sparse.trellis2.attention import SparseMultiHeadAttention
from braze.sparse.triples import Sizes

__all__ = [
    "ModulatedSparseTransformerBlock",
    "ModulatedSparseTransformerCrossBlock",
    "SparseFeedForwardNet",
    "SparseTransformerBlock",
    "SparseTransformerCrossBlock",
]


class _OffsetModulation(ModulatedBlock):
    """With `share_mod`, each block adds its own learned `modulation` to the shared one."""

    def _make_modulation(self, channels: int, share_mod: bool) -> None:
        super()._make_modulation(channels, share_mod)
        if share_mod:
            self.modulation = nn.Parameter(torch.randn(6 * channels) / channels**0.5)

    def _project(self, mod: Tensor) -> Tensor:
        return (self.modulation + mod).to(mod.dtype) if self.share_mod else super()._project(mod)


class SparseTransformerBlock(SelfAttentionBlock):
    """With TRELLIS.2's arguments."""

    def __init__(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_window: Sizes | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = ROPE_FREQ,
        qk_rms_norm: bool = False,
        qkv_bias: bool = True,
        ln_affine: bool = False,
    ) -> None:
        options = attn_mode, window_size, shift_window, qkv_bias, use_rope, rope_freq, qk_rms_norm
        attn = SparseMultiHeadAttention(channels, num_heads, None, "self", *options)
        super().__init__(attn, mlp_ratio, use_checkpoint, ln_affine)


class SparseTransformerCrossBlock(CrossAttentionBlock):
    """With TRELLIS.2's arguments, which here lack `rope_freq`."""

    def __init__(
        self,
        channels: int,
        ctx_channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_window: Sizes | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
        qkv_bias: bool = True,
        ln_affine: bool = False,
    ) -> None:
        options = attn_mode, window_size, shift_window, qkv_bias, use_rope, ROPE_FREQ, qk_rms_norm
        attn = SparseMultiHeadAttention(channels, num_heads, None, "self", *options)
        super().__init__(
            attn, ctx_channels, mlp_ratio, use_checkpoint, qk_rms_norm_cross, ln_affine
        )


class ModulatedSparseTransformerBlock(_OffsetModulation, ModulatedSelfAttentionBlock):
    """With TRELLIS.2's arguments."""

    def __init__(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_window: Sizes | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = ROPE_FREQ,
        qk_rms_norm: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        options = attn_mode, window_size, shift_window, qkv_bias, use_rope, rope_freq, qk_rms_norm
        attn = SparseMultiHeadAttention(channels, num_heads, None, "self", *options)
        super().__init__(attn, mlp_ratio, use_checkpoint, share_mod)


class ModulatedSparseTransformerCrossBlock(_OffsetModulation, ModulatedCrossAttentionBlock):
    """With TRELLIS.2's arguments."""

    def __init__(
        self,
        channels: int,
        ctx_channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_window: Sizes | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        rope_freq: Sequence[float] = ROPE_FREQ,
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        options = attn_mode, window_size, shift_window, qkv_bias, use_rope, rope_freq, qk_rms_norm
        attn = SparseMultiHeadAttention(channels, num_heads, None, "self", *options)
        super().__init__(
            attn, ctx_channels, mlp_ratio, use_checkpoint, qk_rms_norm_cross, share_mod
        )
