"""Checking, between launches, that our attention kernel would give what PyTorch's does."""

import torch

from braze.backends.cpu.language import Array, Kernel, Value, Var, constant, where
from braze.backends.cpu.launch import kernel


@kernel
def screen_attention(
    k: Kernel, tensors: tuple[Array, ...], bound: Value, mask: Array | None, key_starts: Array
) -> None:
    """Faults unless all values lie within `bound`, and `mask` hides only each sequence's last keys.

    `tensors` are [batch, tokens, heads, size], with the keys last. `mask` is [batch, rows, keys].
    `key_starts` gets where each sequence's keys start, and where its padding does.
    """
    misfits, keys = Var(constant(0, torch.int32, k.lanes)), tensors[-1].size(1)
    for x in tensors:
        with k.parallel(x.size(0) * x.size(1)) as row:
            token = x.at(row // x.size(1), row % x.size(1))
            with k.loop(x.size(2)) as head:
                for i in k.vectors(x.size(3)):
                    misfits.value = where(abs(token[head, i]) <= bound, misfits.value, 1)

    with k.parallel(tensors[-1].size(0)) as sequence:
        length = Var(keys)
        if mask is not None:
            seen = Var(constant(0, torch.int32, k.lanes))
            for i in k.vectors(keys):
                seen.value += mask[sequence, 0, i].to(torch.int32)
            length.value = seen.value.sum()
            with k.loop(mask.size(1)) as row:
                for i in k.vectors(keys):
                    is_kept = i.indices < length.value.to(torch.int32)
                    misfits.value |= mask[sequence, row, i].to(torch.int32) ^ is_kept.to(
                        torch.int32
                    )
        key_starts[2 * sequence + 1] = sequence * keys + length.value
        key_starts[2 * sequence + 2] = (sequence + 1) * keys
    with k.when(k.thread == 0):
        key_starts[0] = 0
    k.checked(misfits.value.max(), 0, 0)
