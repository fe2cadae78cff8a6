"""The all-reduce through shared memory. Python has no fences, so this relies on stores in order."""

import time
from itertools import product

import torch
from torch import Tensor

from braze.backends.base.collective_calls import BLAME, AllReduce, Failure, Word


def all_reduce(call: AllReduce) -> Tensor:
    """Post each piece, wait for the others', and add them up."""
    own, sums = call.control[call.rank], torch.zeros_like(call.x, dtype=torch.float32)
    (rows, width), (most_rows, most_columns) = call.x.shape, call.piece
    for top, left in product(range(0, rows, most_rows), range(0, width, most_columns)):
        if own[Word.FAILURE]:
            break
        place = slice(top, top + most_rows), slice(left, left + most_columns)
        piece, number = call.x[place], int(own[Word.ROUND]) + (call.phase != "collect")
        posted = torch.unflatten(call.slots[number & 1, :, : piece.numel()], 1, piece.shape)
        if call.phase != "collect":
            posted[call.rank] = piece
            own[Word.SIGNATURE + number % 2] = call.signature
            own[Word.ROUND] = number
        if call.phase == "post":
            return call.x
        for peer, part in enumerate(posted):
            own[Word.FAILURE] = int(own[Word.FAILURE]) or _await(call, peer, number)
            total = sums[place] + part
            sums[place] = total if call.wide else total.to(part.dtype)
    if call.norm_gain is not None:
        sums = torch.rms_norm(sums, (width,), call.norm_gain.float(), call.norm_eps)
    return sums * call.scale if call.residual is None else sums * call.scale + call.residual


def _await(call: AllReduce, peer: int, number: int) -> int:
    """The failure word, which is 0 if `peer` posts round `number`."""
    words, deadline = call.control[peer], time.monotonic() + call.timeout
    while True:
        failure, is_gone = int(words[Word.FAILURE]), bool(words[Word.GONE])
        if words[Word.ROUND] >= number:
            agrees = words[Word.SIGNATURE + number % 2] == call.signature
            return 0 if agrees else peer * BLAME + Failure.MISMATCH
        if failure or is_gone or time.monotonic() > deadline:
            return failure or peer * BLAME + (Failure.GONE if is_gone else Failure.SILENT)
        time.sleep(0)
