"""TRELLIS.2's attention: rotary positions after the norm, and heads in two sets of windows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import indexed_attention
from braze.sparse.attention import modules
from braze.sparse.attention.full_attn import sparse_scaled_dot_product_attention
from braze.sparse.attention.modules import SparseMultiHeadRMSNorm
from braze.sparse.attention.operands import Operand, like
from braze.sparse.attention.rope import ROPE_FREQ, rotate
from braze.sparse.attention.windowed_attn import (
    cube_windows,
    sparse_windowed_scaled_dot_product_cross_attention,
    sparse_windowed_scaled_dot_product_self_attention,
)
from braze.sparse.basic import SparseTensor, sparse
from braze.sparse.triples import Sizes, integer

__all__ = [
    "SparseMultiHeadAttention",
    "SparseMultiHeadRMSNorm",
    "SparseRotaryPositionEmbedder",
    "sparse_scaled_dot_product_attention",
    "sparse_windowed_scaled_dot_product_cross_attention",
    "sparse_windowed_scaled_dot_product_self_attention",
]


class SparseRotaryPositionEmbedder(nn.Module):
    """Rotates rows [H, D] of `q`, and of `k` if given, by the positions of `q`'s voxels.

    `rope_freq` is the highest frequency, and the base whose powers divide it.
    """

    def __init__(self, head_dim: int, dim: int = 3, rope_freq: Sequence[float] = ROPE_FREQ) -> None:
        super().__init__()
        checks.choice("dim", dim, (3,))
        if integer("head_dim", head_dim, low=1) % 2:
            raise ArgumentError(f"head_dim is {head_dim}; rotary positions need an even one")
        if not isinstance(rope_freq, Sequence) or len(rope_freq) != 2 or not rope_freq[1] > 0:
            raise ArgumentError(f"rope_freq is {rope_freq!r}; it must be (highest, base above 0)")
        self.head_dim, self.dim = head_dim, dim
        self.rope_freq = rope_freq[0], rope_freq[1]

    def forward(
        self, q: SparseTensor, k: SparseTensor | None = None
    ) -> SparseTensor | tuple[SparseTensor, SparseTensor]:
        voxels = sparse("q", q).grid.voxels

        def rotated(name: str, x: SparseTensor) -> SparseTensor:
            checks.floats(name, sparse(name, x).feats, (len(voxels), "heads", self.head_dim))
            return x.replace(rotate(x.feats, voxels, self.rope_freq))

        return rotated("q", q) if k is None else (rotated("q", q), rotated("k", k))


class SparseMultiHeadAttention(modules.SparseMultiHeadAttention):
    """Self-attention in "full", "windowed" or "double_windowed" mode, or full cross-attention.

    In "double_windowed" mode, half of the heads have their windows shifted by half a window.
    """

    _modes = ("full", "windowed", "double_windowed")

    def __init__(
        self,
        channels: int,
        num_heads: int,
        ctx_channels: int | None = None,
        type: str = "self",
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_window: Sizes | None = None,
        qkv_bias: bool = True,
        use_rope: bool = False,
        rope_freq: Sequence[float] = ROPE_FREQ,
        qk_rms_norm: bool = False,
    ) -> None:
        windows = attn_mode, window_size, None, shift_window, None
        super().__init__(
            channels, num_heads, ctx_channels, type, *windows, qkv_bias, use_rope, qk_rms_norm
        )
        self.head_dim = channels // num_heads
        if attn_mode == "double_windowed" and (
            num_heads % 2 or integer("window_size", self.window_size) % 2
        ):
            raise ArgumentError(
                f"double_windowed attention needs an even num_heads and window_size, not "
                f"{num_heads} and {window_size}"
            )
        if use_rope:
            self.rope = SparseRotaryPositionEmbedder(self.head_dim, rope_freq=rope_freq)

    def _encode(self, x: Operand, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self._normalize(q, k)
        if not self.use_rope:
            return q, k
        queries, keys = self.rope(sparse("x", x).replace(q), like(x, k))
        return queries.feats, keys.feats

    def _attend(self, x: Operand, source: Operand, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.attn_mode != "double_windowed":
            return super()._attend(x, source, q, k, v)

        def attend(heads: slice, shift: int) -> Tensor:
            windows = cube_windows(sparse("x", x), self.window_size, shift)
            return indexed_attention(q[:, heads], k[:, heads], v[:, heads], *windows)

        # The halves change places, and checkpoints' `to_out` expects them so.
        half = self.num_heads // 2
        later, earlier = slice(half, None), slice(half)
        return torch.cat((attend(later, 0), attend(earlier, self.window_size // 2)), 1)
