"""Multi-head attention with its projections."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.sparse import head_norm, indexed_attention
from braze.sparse.attention.full_attn import attend_within_items
from braze.sparse.attention.operands import Operand, like, rows_of
from braze.sparse.attention.rope import rotate
from braze.sparse.attention.serialized_attn import SerializeMode, curve_windows
from braze.sparse.attention.windowed_attn import cube_windows
from braze.sparse.basic import sparse
from braze.sparse.batch import PackedBatch
from braze.sparse.dense import Linear
from braze.sparse.triples import Sizes, integer


class SparseMultiHeadRMSNorm(nn.Module):
    """Brings each head to a length of sqrt(dim), in float32, and multiplies it by `gamma`."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(heads, dim))

    def forward(self, x: Operand) -> Operand:
        feats = x.feats if isinstance(x, PackedBatch) else x
        rows = feats.flatten(0, -3) if feats.ndim > 2 else feats[None]
        result = head_norm(rows, self.gamma).view(feats.shape)
        return x.replace(result) if isinstance(x, PackedBatch) else result


class SparseMultiHeadAttention(nn.Module):
    """Self-attention in "full", "serialized" or "windowed" mode, or full cross-attention.

    In cross-attention, `x` or `context` may be dense, [B, L, C].
    """

    _modes: ClassVar[tuple[str, ...]] = ("full", "serialized", "windowed")

    low_precision = False
    """Set it to allow full attention the narrower arithmetic of `ops.varlen_attention`."""

    def __init__(
        self,
        channels: int,
        num_heads: int,
        ctx_channels: int | None = None,
        type: str = "self",
        attn_mode: str = "full",
        window_size: Sizes | None = None,
        shift_sequence: int | None = None,
        shift_window: Sizes | None = None,
        serialize_mode: SerializeMode | None = None,
        qkv_bias: bool = True,
        use_rope: bool = False,
        qk_rms_norm: bool = False,
    ) -> None:
        super().__init__()
        checks.choice("type", type, ("self", "cross"))
        checks.choice("attn_mode", attn_mode, self._modes)
        if channels % integer("num_heads", num_heads, low=1):
            raise ArgumentError(f"{channels} channels do not divide among {num_heads} heads")
        if type == "cross" and (attn_mode != "full" or use_rope):
            raise ArgumentError("cross-attention needs attn_mode='full' and use_rope=False")
        if attn_mode != "full" and window_size is None:
            raise ArgumentError(f"{attn_mode} attention needs a window_size")
        self.channels = channels
        self.ctx_channels = channels if ctx_channels is None else ctx_channels
        self.num_heads = num_heads
        self._type = type
        self.attn_mode = attn_mode
        self.window_size: Any = window_size
        self.shift_sequence = shift_sequence
        self.shift_window = shift_window
        self.serialize_mode = serialize_mode
        self.use_rope = use_rope
        self.qk_rms_norm = qk_rms_norm

        if type == "self":
            self.to_qkv = Linear(channels, 3 * channels, qkv_bias)
        else:
            self.to_q = Linear(channels, channels, qkv_bias)
            self.to_kv = Linear(self.ctx_channels, 2 * channels, qkv_bias)
        if qk_rms_norm:
            self.q_rms_norm = SparseMultiHeadRMSNorm(channels // num_heads, num_heads)
            self.k_rms_norm = SparseMultiHeadRMSNorm(channels // num_heads, num_heads)
        self.to_out = Linear(channels, channels)

    def forward(self, x: Operand, context: Operand | None = None) -> Operand:
        rows = rows_of("x", x, (self.channels,))
        if self._type == "self":
            source = x
            q, k, v = self._split(self.to_qkv(rows), 3)
        elif context is None:
            raise ArgumentError("cross-attention needs a context")
        else:
            source = context
            [q] = self._split(self.to_q(rows), 1)
            k, v = self._split(self.to_kv(rows_of("context", context, (self.ctx_channels,))), 2)
        q, k = self._encode(x, q, k)
        return like(x, self.to_out(self._attend(x, source, q, k, v).flatten(1)))

    def _encode(self, x: Operand, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """TRELLIS rotates, and then normalises."""
        if self.use_rope:
            voxels = sparse("x", x).grid.voxels
            q, k = rotate(q, voxels), rotate(k, voxels)
        return self._normalize(q, k)

    def _normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (self.q_rms_norm(q), self.k_rms_norm(k)) if self.qk_rms_norm else (q, k)

    def _split(self, rows: Tensor, parts: int) -> tuple[Tensor, ...]:
        heads = rows.reshape(len(rows), parts, self.num_heads, self.channels // self.num_heads)
        return heads.unbind(1)

    def _attend(self, x: Operand, source: Operand, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.attn_mode == "full":
            return attend_within_items(x, source, q, k, v, low_precision=self.low_precision)
        x = sparse("x", x)
        if self.attn_mode == "windowed":
            windows = cube_windows(x, self.window_size, self.shift_window)
        else:
            shifts = self.shift_sequence, self.shift_window
            windows = curve_windows(x, self.window_size, self.serialize_mode, *shifts)
        return indexed_attention(q, k, v, *windows)
