"""Reads a part of one tensor. The file is not mapped, so its pages do not count as ours."""

import math
from collections.abc import Sequence

import torch

from braze.errors import ModelError
from braze.llm.sources.gguf.header import StoredTensor

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WIDENED_AT_ONCE = 1 << 20  # weights
_READ_AT_ONCE = 1 << 23


def read_rows(tensor: StoredTensor, runs: Sequence[range]) -> torch.Tensor:
    """Whole rows, as uint8 [rows, bytes]. `runs` has one for each dimension before the last."""
    *stacks, rows = runs or [range(1)]
    height, row_bytes = math.prod(tensor.shape[-2:-1]), tensor.type.nbytes(tensor.shape[-1])
    matrices = stacks[0] if stacks else range(1)
    data = torch.empty(len(matrices), len(rows) * row_bytes, dtype=torch.uint8)
    try:
        with tensor.path.open("rb") as file:
            for matrix, target in zip(matrices, data.numpy(), strict=True):
                file.seek(tensor.offset + (matrix * height + rows.start) * row_bytes)
                if file.readinto(target) != len(target):
                    raise ModelError(f"{tensor.path} was cut short while it was being read")
    except OSError as error:
        raise ModelError(f"{tensor.path} cannot be read: {error}") from None
    return data.view(-1, row_bytes)


def read_columns(
    tensor: StoredTensor, runs: Sequence[range], columns: Sequence[range]
) -> torch.Tensor:
    """Like `read_rows`, but only `columns`, which are whole blocks. The rest is never all held."""
    if list(columns) == [range(tensor.shape[-1])]:
        return read_rows(tensor, runs)
    cuts = [slice(tensor.type.nbytes(run.start), tensor.type.nbytes(run.stop)) for run in columns]
    first, *rest = runs
    step = max(_READ_AT_ONCE // math.prod(tensor.shape[1:]), 1)
    pieces = (
        read_rows(tensor, [first[at : at + step], *rest]) for at in range(0, len(first), step)
    )
    return torch.cat([torch.cat([piece[:, cut] for cut in cuts], 1) for piece in pieces])


def as_floats(tensor: StoredTensor, rows: torch.Tensor) -> torch.Tensor:
    """The values in what `read_rows` gave."""
    if not tensor.type.is_quantized:
        return rows.view(_FLOATS[tensor.type.name])
    import gguf

    kind = gguf.GGMLQuantizationType[tensor.type.name]
    width = rows.shape[1] // tensor.type.block_bytes * tensor.type.block_weights
    values = torch.empty(len(rows), width, dtype=torch.float32)
    step = max(_WIDENED_AT_ONCE // width, 1)
    for blocks, target in zip(torch.split(rows, step), torch.split(values, step), strict=True):
        target.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)))
    return values
