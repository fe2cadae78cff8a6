"""The all-reduce through shared memory. `collective_calls` describes the protocol."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base.collective_calls import BLAME, AllReduce, Failure, Phase, Word
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.norm import inverse_rms
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, maximum, minimum, where
from braze.backends.cpu.language.job import Job
from braze.backends.cpu.language.storage import rounded
from braze.backends.cpu.launch import kernel

_RUN = 1024  # Threads share a row in runs of this many values.
# A longer gap between two looks at the clock means that it was set, or that we were suspended.
_LONGEST_GAP = 1_000_000_000


class Peers(NamedTuple):
    control: Array
    rank: Value
    signature: Value
    spins: Value
    nanoseconds: Value


def launch(call: AllReduce, outs: Sequence[Tensor]) -> None:
    nanoseconds = int(min(call.timeout * 1e9, 2**62))
    peers = call.control, call.rank, call.signature, call.spins, nanoseconds
    sums = Workspace(torch.float32, tuple(call.x.shape))
    norm = None if call.norm_gain is None else (sums, call.norm_gain, call.norm_eps)
    arguments = call.x, call.slots, peers, call.piece, norm, call.scale, call.residual, outs[0]
    all_reduce(*arguments, ranks=len(call.control), wide=call.wide, phase=call.phase)


@kernel
def all_reduce(
    k: Kernel,
    x: Array,
    slots: Array,
    peer_fields: tuple[Array, Value, Value, Value, Value],
    piece: tuple[Value, Value],
    norm: tuple[Array, Array, Value] | None,
    scale: Value,
    residual: Array | None,
    out: Array,
    *,
    ranks: int,
    wide: bool,
    phase: Phase,
) -> None:
    """`out = residual + scale * norm(sum of x over the ranks)`."""
    peers = Peers(*peer_fields)

    def add_up(posted: Array, i: Lanes) -> Value:
        total = posted[0, i]
        for rank in range(1, ranks):
            total += posted[rank, i]
            total = total if wide else rounded(total, x.dtype)
        return total

    def finish(row: Value, i: Lanes, total: Value) -> None:
        scaled = total * scale
        out[row, i] = scaled if residual is None else scaled + residual[row, i]

    latest = Var(peers.control[peers.rank, Word.ROUND])
    with k.loop(0, x.size(0), piece[0]) as top, k.loop(0, x.size(1), piece[1]) as left:
        rows, columns = minimum(x.size(0) - top, piece[0]), minimum(x.size(1) - left, piece[1])
        latest.value += int(phase != "collect")
        number = latest.value
        if phase != "collect":
            _post(k, peers, number, x.offset(top, left), slots.at(number & 1), rows, columns)
        if phase != "post":
            with k.loop(ranks) as peer:
                _await(k, peers, peer, number)
            with _runs(k, rows, columns) as (row, start, count):
                for i in k.vectors(count):
                    total = add_up(slots.at(number & 1), i + (row * columns + start))
                    if norm is None:
                        finish(top + row, i + (left + start), total)
                    else:
                        norm[0][top + row, i + (left + start)] = total
    if norm is not None and phase != "post":
        sums, gain, eps = norm
        k.barrier()
        with k.parallel(x.size(0)) as row:
            factor = inverse_rms(k, x.size(1), sums.at(row).__getitem__, eps)
            for i in k.vectors(x.size(1)):
                finish(row, i, sums[row, i] * factor * gain[i])


@contextmanager
def _runs(k: Kernel, rows: Value, columns: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over this thread's share of a piece: a row, a first column, and a length."""
    per_row = (columns + (_RUN - 1)) // _RUN
    with k.parallel(rows * per_row) as index:
        start = index % per_row * _RUN
        yield index // per_row, start, minimum(columns - start, _RUN)


def _is_sound(peers: Peers) -> Value:
    return peers.control.acquire(peers.rank, Word.FAILURE) == 0


def _post(
    k: Kernel, peers: Peers, number: Value, x: Array, slots: Array, rows: Value, columns: Value
) -> None:
    # After a failure, a late rank may still be reading this slot.
    with k.when(_is_sound(peers)), _runs(k, rows, columns) as (row, start, count):
        for i in k.vectors(count):
            slots[peers.rank, i + (row * columns + start)] = x[row, i + start]
    k.barrier()
    with k.when((k.thread == 0) & _is_sound(peers)):
        peers.control[peers.rank, (number & 1) + Word.SIGNATURE] = peers.signature
        peers.control.release(peers.rank, Word.ROUND, value=number)


def _await(k: Kernel, peers: Peers, peer: Value, number: Value) -> None:
    """Wait until `peer` has posted round `number`, or until this rank has failed."""
    control = peers.control
    status = Array.dense(k.job[Job.STATUS], torch.int32, 1)

    def is_behind() -> Value:
        return control.acquire(peer, Word.ROUND) < number

    def fail(failure: Value) -> None:
        with k.when(_is_sound(peers)):
            control.release(peers.rank, Word.FAILURE, value=failure)

    looks, waited, previous = Var(0), Var(0), Var(0)
    with k.repeat(lambda: is_behind() & _is_sound(peers)):
        k.target.pause()
        looks.value += 1
        with k.when(looks.value > peers.spins):
            k.call(k.job[Job.YIELD])
            now = k.clock()
            gap = minimum(maximum(now - previous.value, 0), _LONGEST_GAP)
            waited.value += where(previous.value == 0, 0, gap)
            previous.value = now
            failure = control.acquire(peer, Word.FAILURE)
            for happened, kind, rank in (
                (control.acquire(peer, Word.GONE) != 0, Failure.GONE, peer),
                (waited.value > peers.nanoseconds, Failure.SILENT, peer),
                (status.acquire(0) != 0, Failure.ABORTED, peers.rank),
            ):
                failure = where(happened & (failure == 0), rank * BLAME + int(kind), failure)
            # Look again: it may have posted just before it went.
            with k.when((failure != 0) & is_behind()):
                fail(failure)
    with k.when(control[peer, (number & 1) + Word.SIGNATURE] != peers.signature):
        fail(peer * BLAME + int(Failure.MISMATCH))
