"""The builder that hands `scaled_dot_product_attention` to the packed attention kernel."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from braze import ops
from braze.backends.cpu.kernels.fused.screening import screen_attention
from braze.errors import ArgumentError
from braze.fusion.build.base import RunBuilder
from braze.fusion.build.repeat import Repeated
from braze.fusion.frame import Frame
from braze.fusion.operation import Operation
from braze.fusion.plan.protocol import Optimization
from braze.ops import layout

# Safely inside float32's range, and that of the attention kernel's scores.
_MAX_SUM = 1e36


class Attention(Optimization):
    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        (operation,) = operations
        return Repeated(partial(_attend, operation), operations, may_fault=True)


def _attend(operation: Operation, frame: Frame) -> None:
    """PyTorch gets the call if its mask is not padding, or if a score might not be finite.

    It computes masked scores and weighs masked values by 0, so NaN and infinity among them spread.
    Our kernel never reads them.
    """
    operands = [frame.read(each) for each in operation.operands]
    query, key, value = (layout.dense(each.transpose(1, 2)) for each in operands[:3])
    mask = layout.dense(operands[3][:, 0]) if len(operands) > 3 else None
    (batch, queries, _, size), (scale,) = query.shape, frame.scalars(operation)
    bound = min(math.sqrt(_MAX_SUM / (1 + scale) / size), _MAX_SUM / key.shape[1])
    key_starts = _starts(batch, key.shape[1])
    frame.scratches.append(key_starts)
    try:
        screen_attention((query, value, key), bound, mask, key_starts)
    except ArgumentError:
        frame.run_eagerly(operation)
        return
    starts = _starts(batch, queries), key_starts
    out = frame.output(operation).transpose(1, 2)
    direct = layout.view_as(out, (batch * queries, *out.shape[2:]))
    q, k, v = (layout.dense(x, (batch * x.shape[1], *x.shape[2:])) for x in (query, key, value))
    causal = bool(operation.options["causal"])
    result = ops.varlen_attention(q, k, v, *starts, scale=scale, causal=causal, out=direct)
    if direct is None:
        layout.copy(result.view(out.shape), out)


def _starts(batch: int, length: int) -> torch.Tensor:
    """After each sequence comes an empty one. It never has queries, and gets the padded keys."""
    ends = [length * (n + 1) for n in range(batch) for _ in range(2)]
    return torch.tensor([0, *ends], dtype=torch.int32, device="cpu")


class AttentionBuilder(RunBuilder):
    name = "attention"
    optimization = Attention

    def accepts(self, operation: Operation) -> bool:
        return not self.taken and operation.kind == "attention"
