"""The feed-forward net and the plain transformer blocks."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from braze.sparse.attention import SerializeMode, SparseMultiHeadAttention
from braze.sparse.attention.operands import Operand
from braze.sparse.batch import Batch, packed
from braze.sparse.dense import LayerNorm32
from braze.sparse.linear import SparseLinear
from braze.sparse.nonlinearity import SparseGELU
from braze.sparse.triples import Sizes

__all__ = ["SparseFeedForwardNet", "SparseTransformerBlock", "SparseTransformerCrossBlock"]


class SparseFeedForwardNet(nn.Module):
    """Linear, tanh GELU, linear."""

    def __init__(self, channels: int, mlp_ratio: float = 4.0) -> None:
        super().__init__()
        hidden = int(channels * mlp_ratio)
        self.mlp = nn.Sequential(
            SparseLinear(channels, hidden), SparseGELU("tanh"), SparseLinear(hidden, channels)
        )

    def forward(self, x: Batch) -> Batch:
        result: Batch = self.mlp(x)
        return result


def block_norm(channels: int, *, affine: bool) -> LayerNorm32:
    """The norm before each branch of a block."""
    return LayerNorm32(channels, eps=1e-6, elementwise_affine=affine)


def add_branch(x: Batch, norm: nn.Module, branch: nn.Module, *more: Operand) -> Batch:
    """`x + branch(norm(x), *more)`."""
    update: Batch = branch(x.replace(norm(x.feats)), *more)
    return x + update


def cross_attention(
    self_attn: SparseMultiHeadAttention, ctx_channels: int, qk_rms_norm: bool
) -> SparseMultiHeadAttention:
    """Cross-attention of the class, width, heads and biases of a block's self-attention."""
    sizes = self_attn.channels, self_attn.num_heads, ctx_channels
    bias = self_attn.to_qkv.bias is not None
    return type(self_attn)(*sizes, "cross", qkv_bias=bias, qk_rms_norm=qk_rms_norm)


class Block(nn.Module):
    """With `use_checkpoint`, the backward pass runs the block again instead of keeping its work."""

    _forward: Callable[..., Any]

    def __init__(self, use_checkpoint: bool) -> None:
        super().__init__()
        self.use_checkpoint = use_checkpoint

    def _run(self, x: Batch, *more: Operand) -> Batch:
        arguments = packed("x", x), *more
        result: Batch
        if self.use_checkpoint:
            result = checkpoint(self._forward, *arguments, use_reentrant=False)
        else:
            result = self._forward(*arguments)
        return result


class SelfAttentionBlock(Block):
    """Self-attention and an MLP, each added to its input."""

    def __init__(
        self,
        attn: SparseMultiHeadAttention,
        mlp_ratio: float,
        use_checkpoint: bool,
        ln_affine: bool,
    ) -> None:
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(attn.channels, affine=ln_affine)
        self.norm2 = block_norm(attn.channels, affine=ln_affine)
        self.attn = attn
        self.mlp = SparseFeedForwardNet(attn.channels, mlp_ratio)

    def forward(self, x: Batch) -> Batch:
        return self._run(x)

    def _forward(self, x: Batch) -> Batch:
        x = add_branch(x, self.norm1, self.attn)
        return add_branch(x, self.norm2, self.mlp)


class CrossAttentionBlock(Block):
    """Self-attention, cross-attention and an MLP, each added to its input."""

    def __init__(
        self,
        self_attn: SparseMultiHeadAttention,
        ctx_channels: int,
        mlp_ratio: float,
        use_checkpoint: bool,
        qk_rms_norm_cross: bool,
        ln_affine: bool,
    ) -> None:
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(self_attn.channels, affine=ln_affine)
        self.norm2 = block_norm(self_attn.channels, affine=ln_affine)
        self.norm3 = block_norm(self_attn.channels, affine=ln_affine)
        self.self_attn = self_attn
        self.cross_attn = cross_attention(self_attn, ctx_channels, qk_rms_norm_cross)
        self.mlp = SparseFeedForwardNet(self_attn.channels, mlp_ratio)

    def forward(self, x: Batch, context: Operand) -> Batch:
        return self._run(x, context)

    def _forward(self, x: Batch, context: Operand) -> Batch:
        x = add_branch(x, self.norm1, self.self_attn)
        x = add_branch(x, self.norm2, self.cross_attn, context)
        return add_branch(x, self.norm3, self.mlp)


class SparseTransformerBlock(SelfAttentionBlock):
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
        ln_affine: bool = False,
    ) -> None:
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        super().__init__(attn, mlp_ratio, use_checkpoint, ln_affine)


class SparseTransformerCrossBlock(CrossAttentionBlock):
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
        ln_affine: bool = False,
    ) -> None:
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        super().__init__(
            attn, ctx_channels, mlp_ratio, use_checkpoint, qk_rms_norm_cross, ln_affine
        )
