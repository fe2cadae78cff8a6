"""Transformer blocks whose branches each item shifts, scales and gates."""

from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.sparse.attention import SerializeMode, SparseMultiHeadAttention
from braze.sparse.attention.operands import Operand
from braze.sparse.batch import Batch, PackedBatch
from braze.sparse.dense import Linear, SiLU
from braze.sparse.transformer.blocks import (
    Block,
    SparseFeedForwardNet,
    add_branch,
    block_norm,
    cross_attention,
)
from braze.sparse.triples import Sizes

__all__ = ["ModulatedSparseTransformerBlock", "ModulatedSparseTransformerCrossBlock"]


def _add_gated(x: Batch, norm: nn.Module, branch: nn.Module, mod: Tensor) -> Batch:
    shift, scale, gate = mod.chunk(3, dim=1)
    result: Batch = branch(x.replace(norm(x.feats)) * (1 + scale) + shift)
    return x + result * gate


class ModulatedBlock(Block):
    """`mod` is [B, C]. With `share_mod` it has been projected already, and is [B, 6C]."""

    def _make_modulation(self, channels: int, share_mod: bool) -> None:
        self.share_mod = share_mod
        if not share_mod:
            self.adaLN_modulation = nn.Sequential(SiLU(), Linear(channels, 6 * channels))

    def _project(self, mod: Tensor) -> Tensor:
        result: Tensor = mod if self.share_mod else self.adaLN_modulation(mod)
        return result

    def _modulations(self, x: PackedBatch, mod: Tensor) -> tuple[Tensor, ...]:
        """For self-attention, and for the MLP."""
        batch_size, width = x.shape[0], x.shape[-1] * (6 if self.share_mod else 1)
        if mod.shape not in ((batch_size, width), (1, width)):
            raise ArgumentError(
                f"mod has shape {list(mod.shape)}; it must be [{batch_size}, {width}]"
            )
        return self._project(mod).chunk(2, dim=1)


class ModulatedSelfAttentionBlock(ModulatedBlock):
    """Self-attention and an MLP, both modulated."""

    def __init__(
        self,
        attn: SparseMultiHeadAttention,
        mlp_ratio: float,
        use_checkpoint: bool,
        share_mod: bool,
    ) -> None:
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(attn.channels, affine=False)
        self.norm2 = block_norm(attn.channels, affine=False)
        self.attn = attn
        self.mlp = SparseFeedForwardNet(attn.channels, mlp_ratio)
        self._make_modulation(attn.channels, share_mod)

    def forward(self, x: Batch, mod: Tensor) -> Batch:
        return self._run(x, mod)

    def _forward(self, x: Batch, mod: Tensor) -> Batch:
        for_attention, for_mlp = self._modulations(x, mod)
        x = _add_gated(x, self.norm1, self.attn, for_attention)
        return _add_gated(x, self.norm2, self.mlp, for_mlp)


class ModulatedCrossAttentionBlock(ModulatedBlock):
    """Modulated self-attention, plain cross-attention, and a modulated MLP."""

    def __init__(
        self,
        self_attn: SparseMultiHeadAttention,
        ctx_channels: int,
        mlp_ratio: float,
        use_checkpoint: bool,
        qk_rms_norm_cross: bool,
        share_mod: bool,
    ) -> None:
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(self_attn.channels, affine=False)
        self.norm2 = block_norm(self_attn.channels, affine=True)
        self.norm3 = block_norm(self_attn.channels, affine=False)
        self.self_attn = self_attn
        self.cross_attn = cross_attention(self_attn, ctx_channels, qk_rms_norm_cross)
        self.mlp = SparseFeedForwardNet(self_attn.channels, mlp_ratio)
        self._make_modulation(self_attn.channels, share_mod)

    def forward(self, x: Batch, mod: Tensor, context: Operand) -> Batch:
        return self._run(x, mod, context)

    def _forward(self, x: Batch, mod: Tensor, context: Operand) -> Batch:
        for_attention, for_mlp = self._modulations(x, mod)
        x = _add_gated(x, self.norm1, self.self_attn, for_attention)
        x = add_branch(x, self.norm2, self.cross_attn, context)
        return _add_gated(x, self.norm3, self.mlp, for_mlp)


class ModulatedSparseTransformerBlock(ModulatedSelfAttentionBlock):
    """With TRELLIS's arguments."""

    def __init__(
        self,
        channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_sequence: int | None = None,
        shift_window: Sizes | None = None,
        serialize_mode: SerializeMode | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        qk_rms_norm: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        super().__init__(attn, mlp_ratio, use_checkpoint, share_mod)


class ModulatedSparseTransformerCrossBlock(ModulatedCrossAttentionBlock):
    """With TRELLIS's arguments."""

    def __init__(
        self,
        channels: int,
        ctx_channels: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_sequence: int | None = None,
        shift_window: Sizes | None = None,
        serialize_mode: SerializeMode | None = None,
        use_checkpoint: bool = False,
        use_rope: bool = False,
        qk_rms_norm: bool = False,
        qk_rms_norm_cross: bool = False,
        qkv_bias: bool = True,
        share_mod: bool = False,
    ) -> None:
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        super().__init__(
            attn, ctx_channels, mlp_ratio, use_checkpoint, qk_rms_norm_cross, share_mod
        )
