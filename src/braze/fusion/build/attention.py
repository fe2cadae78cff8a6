"""The builder that hands `scaled_dot_product_attention` to the packed attention kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from braze import ops
from braze.fusion.build.base import RunBuilder
from braze.fusion.frame import Frame
from braze.fusion.operation import Operation
from braze.fusion.plan.protocol import Optimization
from braze.ops import layout

# Safely inside float32's range, and that of the attention kernel's scores.
_MAX_SUM = 1e36


class Attention(Optimization):
    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        (operation,) = operations

        def run(frame: Frame) -> None:
            if _stays_finite(operation, frame):
                _attend(operation, frame)
            else:
                frame.run_eagerly(operation)

        return run


def _stays_finite(operation: Operation, frame: Frame) -> bool:
    """Whether every score and weighted sum is sure to be finite, the masked ones included.

    PyTorch computes masked scores and weighs masked values by 0, so NaN and infinity among them
    spread. Our kernel never reads them.
    """
    query, key, value = map(frame.read, operation.operands[:3])
    (scale,) = frame.scalars(operation)
    # In the order of memory, since `aminmax` copies what is not contiguous.
    ordered = (x.permute(sorted(range(4), key=x.stride, reverse=True)) for x in (query, key, value))
    ranges = [(low.item(), high.item()) for low, high in map(torch.aminmax, ordered)]
    q, k, v = (1 + abs(low) + abs(high) for low, high in ranges)
    return q * k * (1 + scale) * key.shape[3] < _MAX_SUM and v * key.shape[2] < _MAX_SUM


def _attend(operation: Operation, frame: Frame) -> None:
    query, key, value, *masks = map(frame.read, operation.operands)
    batch, queries, keys = len(query), query.shape[2], key.shape[2]
    lengths = _unpadded_lengths(masks[0]) if masks else [keys] * batch
    (scale,) = frame.scalars(operation)
    if lengths is None:
        frame.run_eagerly(operation)
        return
    # After each sequence comes one with no queries, whose keys are the padding.
    query_starts = [0, *(queries * (n + 1) for n in range(batch) for _ in range(2))]
    key_starts = [0, *(n * keys + end for n in range(batch) for end in (lengths[n], keys))]
    starts = torch.tensor([query_starts, key_starts], dtype=torch.int32, device=query.device)
    out = frame.output(operation).transpose(1, 2)
    direct = layout.view_as(out, (batch * queries, *out.shape[2:]))
    by_token = (each.transpose(1, 2) for each in (query, key, value))
    packed = [layout.dense(x, (len(x) * x.shape[1], *x.shape[2:])) for x in by_token]
    causal = bool(operation.options["causal"])
    result = ops.varlen_attention(*packed, *starts, scale=scale, causal=causal, out=direct)
    if direct is None:
        layout.copy(result.view(out.shape), out)


def _unpadded_lengths(mask: Tensor) -> list[int] | None:
    """If all of a sequence's queries see the same first few keys, how many."""
    first = mask[:, :, :1]
    lengths = first.sum(-1, keepdim=True)
    prefixes = torch.arange(mask.shape[-1], device=mask.device) < lengths
    return lengths.flatten().tolist() if torch.equal(mask, prefixes.expand_as(mask)) else None


class AttentionBuilder(RunBuilder):
    name = "attention"
    optimization = Attention

    def accepts(self, operation: Operation) -> bool:
        return not self.taken and operation.kind == "attention"
