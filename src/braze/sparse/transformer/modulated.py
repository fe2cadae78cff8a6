"""Transformer blocks whose branches each item shifts, scales and gates."""

from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.sparse.attention import SerializeMode, SparseMultiHeadAttention
from braze.sparse.attention.operands import Operand
from braze.sparse.basic import SparseTensor
from braze.sparse.dense import Linear, SiLU
from braze.sparse.transformer.blocks import Block, SparseFeedForwardNet, add_branch, block_norm
from braze.sparse.triples import Sizes

__all__ = ["ModulatedSparseTransformerBlock", "ModulatedSparseTransformerCrossBlock"]


def _modulation(channels: int) -> nn.Sequential:
    return nn.Sequential(SiLU(), Linear(channels, 6 * channels))


def _add_gated(x: SparseTensor, norm: nn.Module, branch: nn.Module, mod: Tensor) -> SparseTensor:
    shift, scale, gate = mod.chunk(3, dim=1)
    result: SparseTensor = branch(x.replace(norm(x.feats)) * (1 + scale) + shift)
    return x + result * gate


class _ModulatedBlock(Block):
    """`mod` is [B, C]. With `share_mod` it has been projected already, and is [B, 6C]."""

    adaLN_modulation: nn.Sequential  # noqa: N815 - checkpoints have this name.

    def __init__(self, use_checkpoint: bool, share_mod: bool) -> None:
        super().__init__(use_checkpoint)
        self.share_mod = share_mod

    def _modulations(self, x: SparseTensor, mod: Tensor) -> tuple[Tensor, ...]:
        """For self-attention, and for the MLP."""
        batch_size, width = x.shape[0], x.shape[-1] * (6 if self.share_mod else 1)
        if mod.shape not in ((batch_size, width), (1, width)):
            raise ArgumentError(
                f"mod has shape {list(mod.shape)}; it must be [{batch_size}, {width}]"
            )
        return (mod if self.share_mod else self.adaLN_modulation(mod)).chunk(2, dim=1)


class ModulatedSparseTransformerBlock(_ModulatedBlock):
    """Self-attention and an MLP, both modulated."""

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
        super().__init__(use_checkpoint, share_mod)
        self.norm1 = block_norm(channels, affine=False)
        self.norm2 = block_norm(channels, affine=False)
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        self.attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        self.mlp = SparseFeedForwardNet(channels, mlp_ratio)
        if not share_mod:
            self.adaLN_modulation = _modulation(channels)

    def forward(self, x: SparseTensor, mod: Tensor) -> SparseTensor:
        return self._run(x, mod)

    def _forward(self, x: SparseTensor, mod: Tensor) -> SparseTensor:
        for_attention, for_mlp = self._modulations(x, mod)
        x = _add_gated(x, self.norm1, self.attn, for_attention)
        return _add_gated(x, self.norm2, self.mlp, for_mlp)


class ModulatedSparseTransformerCrossBlock(_ModulatedBlock):
    """Modulated self-attention, plain cross-attention, and a modulated MLP."""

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
        super().__init__(use_checkpoint, share_mod)
        self.norm1 = block_norm(channels, affine=False)
        self.norm2 = block_norm(channels, affine=True)
        self.norm3 = block_norm(channels, affine=False)
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        self.self_attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        self.cross_attn = SparseMultiHeadAttention(
            channels,
            num_heads,
            ctx_channels,
            "cross",
            qkv_bias=qkv_bias,
            qk_rms_norm=qk_rms_norm_cross,
        )
        self.mlp = SparseFeedForwardNet(channels, mlp_ratio)
        if not share_mod:
            self.adaLN_modulation = _modulation(channels)

    def forward(self, x: SparseTensor, mod: Tensor, context: Operand) -> SparseTensor:
        return self._run(x, mod, context)

    def _forward(self, x: SparseTensor, mod: Tensor, context: Operand) -> SparseTensor:
        for_attention, for_mlp = self._modulations(x, mod)
        x = _add_gated(x, self.norm1, self.self_attn, for_attention)
        x = add_branch(x, self.norm2, self.cross_attn, context)
        return _add_gated(x, self.norm3, self.mlp, for_mlp)
