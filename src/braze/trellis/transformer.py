"""The blocks of a flow model, dense or sparse, as few passes over Braze's operators."""

from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from braze import ops
from braze.errors import StateError
from braze.expr import Expr
from braze.ops.formulas import Formula
from braze.ops.sparse import activate, head_norm
from braze.sparse import SparseTensor


@Formula
def add_gated(x: Expr, update: Expr, gate: Expr) -> Expr:
    return x + update * gate


def attend(query: Tensor, key: Tensor, value: Tensor, *, low_precision: bool = False) -> Tensor:
    """Full attention of one sequence, from [tokens, heads, size] to [tokens, channels]."""
    starts = (torch.tensor([0, len(rows)], dtype=torch.int32) for rows in (query, key))
    return ops.varlen_attention(query, key, value, *starts, low_precision=low_precision).flatten(1)


class _Projection:
    def __init__(self, layer: nn.Linear, format: str) -> None:
        self.weight = ops.pack_weight(layer.weight, format)
        self.bias = None if layer.bias is None else layer.bias.detach().float()

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        return ops.linear(x, self.weight, self.bias, **options)


class _Attention:
    """What self-attention and cross-attention share."""

    def __init__(self, layer: Any, format: str) -> None:
        self.heads, self.size = layer.num_heads, layer.channels // layer.num_heads
        self.output = _Projection(layer.to_out, format)
        self.query_gain, self.key_gain = (
            getattr(layer, name).gamma.detach().float() if layer.qk_rms_norm else None
            for name in ("q_rms_norm", "k_rms_norm")
        )

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.view(len(rows), -1, self.heads, self.size).unbind(1)


def _normed(heads: Tensor, gain: Tensor | None) -> Tensor:
    return heads if gain is None else head_norm(heads, gain)


class _Keys(NamedTuple):
    key: Tensor
    value: Tensor


class _Block:
    """TRELLIS's `ModulatedTransformerCrossBlock` or its sparse twin, on the rows of one item."""

    def __init__(self, block: Any, format: str) -> None:
        self.low_precision = format != "none"
        format = "none" if format == "auto" else format  # Guidance multiplies int8's errors.
        # One row a step costs nothing, and its errors would reach every token alike.
        self.modulation = (
            None if block.share_mod else _Projection(block.adaLN_modulation[1], "none")
        )
        self.eps = block.norm1.eps
        self.cross_norm = block.norm2.weight.detach().float(), block.norm2.bias.detach().float()
        self.own = _Attention(block.self_attn, format)
        self.cross = _Attention(block.cross_attn, format)
        self.qkv = _Projection(block.self_attn.to_qkv, format)
        self.cross_query = _Projection(block.cross_attn.to_q, format)
        self.cross_kv = _Projection(block.cross_attn.to_kv, "none")  # It runs once a sample.
        self.up, self.down = (_Projection(block.mlp.mlp[index], format) for index in (0, 2))

    def read(self, context: Tensor) -> _Keys | Tensor:
        """The context's keys and values. With one key, the result of cross-attention itself."""
        key, value = self.cross.split(self.cross_kv(context))
        if len(context) == 1:
            return self.cross.output(value.flatten(1))
        return _Keys(_normed(key, self.cross.key_gain), value)

    def update(self, x: Tensor, mod: Tensor, context: _Keys | Tensor) -> None:
        """Run the block on `x`, in place."""
        if self.modulation is not None:
            mod = self.modulation(activate(mod, "silu"))
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = mod.view(6, -1)
        own, cross, low_precision = self.own, self.cross, self.low_precision

        rows = ops.layer_norm(x, 1 + scale, shift, self.eps)
        query, key, value = own.split(self.qkv(rows))
        query, key = _normed(query, own.query_gain), _normed(key, own.key_gain)
        own.output(attend(query, key, value, low_precision=low_precision), out=rows)
        add_gated(x, rows, gate, out=x)

        if isinstance(context, Tensor):
            x += context
        else:
            ops.layer_norm(x, *self.cross_norm, self.eps, out=rows)
            query = _normed(cross.split(self.cross_query(rows))[0], cross.query_gain)
            cross.output(attend(query, *context, low_precision=low_precision), residual=x, out=x)

        ops.layer_norm(x, 1 + mlp_scale, mlp_shift, self.eps, out=rows)
        self.down(self.up(rows, activation="gelu_tanh"), out=rows)
        add_gated(x, rows, mlp_gate, out=x)


class FlowTransformer(nn.Module):
    """All of a flow model's blocks, called as one of them is. For inference only.

    A sampler gives the same condition at every step, so its keys and values are kept. Guidance
    alternates it with a blank one, whose tokens are all equal: every query then gets that token's
    value, and cross-attention is a constant.
    """

    def __init__(self, blocks: Iterable[nn.Module], format: str) -> None:
        super().__init__()
        self.format = format
        self._blocks = [_Block(block, format) for block in blocks]
        self._contexts: dict[bool, tuple[Tensor, list[_Keys | Tensor]]] = {}

    @torch.no_grad()
    def forward(
        self, x: Tensor | SparseTensor, mod: Tensor, context: Tensor
    ) -> Tensor | SparseTensor:
        result = (x.feats if isinstance(x, SparseTensor) else x).clone()
        items = [result[rows] for rows in x.layout] if isinstance(x, SparseTensor) else list(result)
        mod, context = mod.expand(len(items), -1), context.expand(len(items), -1, -1)
        for index, rows in enumerate(items):
            if len(rows):
                for block, keys in zip(self._blocks, self._read(context[index]), strict=True):
                    block.update(rows, mod[index, None], keys)
        return x.replace(result) if isinstance(x, SparseTensor) else result

    def _save_to_state_dict(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            "an accelerated flow model no longer has its blocks' weights, so it cannot be saved or "
            "loaded into; for that, use trellis.models.from_pretrained"
        )

    _load_from_state_dict = _save_to_state_dict

    def _read(self, context: Tensor) -> list[_Keys | Tensor]:
        is_blank = torch.equal(context, context[:1].expand_as(context))
        tokens = context[:1] if is_blank else context
        kept = self._contexts.get(is_blank)
        if kept is None or not torch.equal(kept[0], tokens):
            kept = tokens.clone(), [block.read(tokens) for block in self._blocks]
            self._contexts[is_blank] = kept
        return kept[1]
