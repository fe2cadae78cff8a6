"""The feed-forward net and the plain transformer blocks."""

from collections.abc import Callable

from torch import nn
from torch.utils.checkpoint import checkpoint

from braze.sparse.attention import SerializeMode, SparseMultiHeadAttention
from braze.sparse.attention.operands import Operand
from braze.sparse.basic import SparseTensor, sparse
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

    def forward(self, x: SparseTensor) -> SparseTensor:
        result: SparseTensor = self.mlp(x)
        return result


def block_norm(channels: int, *, affine: bool) -> LayerNorm32:
    """The norm before each branch of a block."""
    return LayerNorm32(channels, eps=1e-6, elementwise_affine=affine)


def add_branch(x: SparseTensor, norm: nn.Module, branch: nn.Module, *more: Operand) -> SparseTensor:
    """`x + branch(norm(x), *more)`."""
    update: SparseTensor = branch(x.replace(norm(x.feats)), *more)
    return x + update


class Block(nn.Module):
    """With `use_checkpoint`, the backward pass runs the block again instead of keeping its work."""

    _forward: Callable[..., SparseTensor]

    def __init__(self, use_checkpoint: bool) -> None:
        super().__init__()
        self.use_checkpoint = use_checkpoint

    def _run(self, x: SparseTensor, *more: Operand) -> SparseTensor:
        arguments = sparse("x", x), *more
        if not self.use_checkpoint:
            return self._forward(*arguments)
        result: SparseTensor = checkpoint(self._forward, *arguments, use_reentrant=False)
        return result


class SparseTransformerBlock(Block):
    """Self-attention and an MLP, each added to its input."""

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
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(channels, affine=ln_affine)
        self.norm2 = block_norm(channels, affine=ln_affine)
        windows = attn_mode, window_size, shift_sequence, shift_window, serialize_mode
        self.attn = SparseMultiHeadAttention(
            channels, num_heads, None, "self", *windows, qkv_bias, use_rope, qk_rms_norm
        )
        self.mlp = SparseFeedForwardNet(channels, mlp_ratio)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self._run(x)

    def _forward(self, x: SparseTensor) -> SparseTensor:
        x = add_branch(x, self.norm1, self.attn)
        return add_branch(x, self.norm2, self.mlp)


class SparseTransformerCrossBlock(Block):
    """Self-attention, cross-attention and an MLP, each added to its input."""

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
        super().__init__(use_checkpoint)
        self.norm1 = block_norm(channels, affine=ln_affine)
        self.norm2 = block_norm(channels, affine=ln_affine)
        self.norm3 = block_norm(channels, affine=ln_affine)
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

    def forward(self, x: SparseTensor, context: Operand) -> SparseTensor:
        return self._run(x, context)

    def _forward(self, x: SparseTensor, context: Operand) -> SparseTensor:
        x = add_branch(x, self.norm1, self.self_attn)
        x = add_branch(x, self.norm2, self.cross_attn, context)
        return add_branch(x, self.norm3, self.mlp)
