"""A checksum of a tensor's elements, in one pass of a fused kernel."""

from functools import lru_cache

import torch
from torch import Tensor

from braze.backends.base.fused import Piece
from braze.expr import Assembler, Cast, Input, Program, Reduce
from braze.ops.fused import run_programs
from braze.runtime.graph import unobserved

_ROW = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _weighted_sum() -> Program:
    code = Assembler()
    tree = Reduce("sum", Cast(Input(0), torch.int64) * Cast(Input(1), torch.int64))
    result = code.inline(tree, lambda number: code.step(Input(number)))
    return Program(code.steps, (result.index,))


_PROGRAM = _weighted_sum()


def checksum(tensor: Tensor) -> Tensor:
    """For each row, the sum of its elements' bits times random weights.

    The weights are odd, so a change to one element always shows.
    """
    dims = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
    strides, shape = zip((0, 1), *(dim for dim in dims if dim[0] and dim[1] > 1), strict=True)
    bits = tensor.view(_INTEGERS[tensor.itemsize]).as_strided(shape, strides)
    parts = [bits]
    if bits.is_contiguous():
        flat, width = bits.view(-1), min(bits.numel(), _ROW)
        parts = [flat.unfold(0, width, width), flat[None, -width:]]
    width = parts[0].shape[-1]
    rows = [part.numel() // width for part in parts]
    sums = torch.empty(sum(rows), dtype=torch.int64, device=tensor.device)
    weights = _weights(width, tensor.device)
    pieces = [Piece(_PROGRAM, (part, weights.expand(part.shape)), ()) for part in parts]
    outs = [
        out.view(*part.shape[:-1], 1)
        for out, part in zip(sums.split_with_sizes(rows), parts, strict=True)
    ]
    with unobserved():
        run_programs(pieces, outs)
    return sums


@lru_cache(maxsize=16)
def _weights(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1 << 31, (count,), generator=generator, dtype=torch.int32)
    return (weights | 1).to(device)
