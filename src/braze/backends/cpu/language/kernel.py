"""The `k` that a kernel is written against: control flow, plus its team of threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from braze.backends.cpu.language.arrays import Array, Var
from braze.backends.cpu.language.control import Control
from braze.backends.cpu.language.job import CLAIM_STRIDE, Job
from braze.backends.cpu.language.values import (
    Int,
    Value,
    as_value,
    constant,
    maximum,
    minimum,
    where,
)
from braze.runtime.arithmetic import round_up

if TYPE_CHECKING:
    from braze.backends.cpu.target import Target

CACHE_LINE = 64
# About 50 microseconds. After that the thread we wait for has probably lost its core to us.
_SPINS_BEFORE_YIELD = 2000
# Each visit to another thread's slice costs a cache miss.
_MOST_SLICES_VISITED = 4


class Kernel(Control):
    """Every thread of the team runs the whole kernel; `parallel` divides the work."""

    def __init__(self, target: "Target", job: Array, thread: Value, threads: Value) -> None:
        super().__init__(target.lanes)
        self.target = target
        self.job = job
        self.thread = thread
        self.threads = threads
        self.scratch_bytes = 0

    def scratch(self, dtype: torch.dtype, *shape: int) -> Array:
        """Uninitialised, aligned memory that only this thread uses, until the kernel returns."""
        own = self.job[Job.SCRATCH] + self.thread * self.job[Job.SCRATCH_STRIDE]
        array = Array.dense(own + self.scratch_bytes, dtype, *shape)
        nbytes = math.prod(shape) * dtype.itemsize
        self.scratch_bytes += round_up(nbytes, CACHE_LINE)
        return array

    def share(self, count: Int, thread: Value | None = None) -> tuple[Value, Value]:
        """A thread's slice of `range(count)`: its first index, and the one after its last."""
        thread = self.thread if thread is None else thread
        return count * thread // self.threads, count * (thread + 1) // self.threads

    def ticket(self) -> Value:
        """The next number, counting from 0 at each barrier, that no thread has drawn yet."""
        return self.job.fetch_add(Job.TICKET)

    @contextmanager
    def parallel(self, count: Int, *, dynamic: bool = False) -> Iterator[Value]:
        """Loop over this thread's share of `range(count)`.

        A `dynamic` loop hands indices out by ticket, so two such loops need a barrier between.
        """
        if dynamic:
            index = Var(self.ticket())
            with self.repeat(lambda: index.value < count):
                yield index.value
                index.value = self.ticket()
        else:
            with self.loop(*self.share(count)) as own:
                yield own

    @contextmanager
    def stealing(self, count: Int, sliced: Value) -> Iterator[Value]:
        """Loop over this thread's slice of `range(count)`, then over what its neighbours have left.

        Slices keep each thread on its own memory, and stealing, from their far ends, evens out
        cores of unequal speed. If not `sliced`, all threads draw from the front of one slice.
        Two such loops need a barrier between.
        """
        generation = self.job[Job.GENERATION]
        visits = where(sliced, minimum(self.threads, _MOST_SLICES_VISITED), 1)
        visited = Var(0)
        with self.repeat(lambda: visited.value < visits):
            owner = where(sliced, (self.thread + visited.value) % self.threads, 0)
            first, stop = self.share(count, owner)
            stop = where(sliced, stop, count)
            from_front = visited.value == 0
            # One word counts both the indices taken from the front and those from the back.
            taken = self.job.fetch_add(
                self._claims(owner, generation), value=where(from_front, 1, 1 << 32)
            )
            front, back = taken & 0xFFFFFFFF, taken >> 32
            with self.when(front + back < stop - first):
                yield where(from_front, first + front, stop - 1 - back)
            visited.value += front + back + 1 >= stop - first

    def _claims(self, thread: Value, generation: Value) -> Value:
        """Two words take turns, so that one can be cleared while the other is in use."""
        return thread * CLAIM_STRIDE + (generation & 1) + Job.CLAIMS

    def barrier(self) -> None:
        """Wait until every thread is here, and see all that they wrote."""
        job = self.job
        generation = job.acquire(Job.GENERATION)
        with self.when(job.fetch_add(Job.ARRIVED) == self.threads - 1):
            job[Job.ARRIVED] = 0
            job[Job.TICKET] = 0
            job.release(Job.GENERATION, value=generation + 1)
        spins = Var(0)
        with self.repeat(lambda: job.acquire(Job.GENERATION) == generation):
            self.target.pause()
            spins.value += 1
            with self.when(spins.value > _SPINS_BEFORE_YIELD):
                self.call(job[Job.YIELD])
        job[self._claims(self.thread, generation)] = 0

    def clock(self) -> Value:
        """The time in nanoseconds. The system may set it forward or back."""
        timespec = self.scratch(torch.int64, 2)
        self.call(self.job[Job.CLOCK], timespec.address, constant(1, torch.int32))
        return timespec[0] * 1_000_000_000 + timespec[1].to(torch.int32)

    def checked(self, index: Value, low: Int, high: Int) -> Value:
        """An index read from memory, forced between `low` and `high`, both included.

        Operators check indices on the host, but a replayed graph reads new ones. If this had to
        change one, the launch raises when it ends.
        """
        safe = minimum(maximum(index.to(torch.int64), as_value(low)), high)
        with self.when(safe != index):
            self.job.release(Job.FAULT, value=1)
        return safe
