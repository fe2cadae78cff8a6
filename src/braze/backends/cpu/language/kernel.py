"""The `k` that a kernel is written against: control flow, plus its team of threads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from braze.backends.cpu.language.arrays import Array, Var
from braze.backends.cpu.language.control import Control
from braze.backends.cpu.language.job import Job
from braze.backends.cpu.language.values import Int, Value, as_value, maximum, minimum

if TYPE_CHECKING:
    from braze.backends.cpu.target import Target

CACHE_LINE = 64
# About 50 microseconds. After that the thread we wait for has probably lost its core to us.
_SPINS_BEFORE_YIELD = 2000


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
        self.scratch_bytes += nbytes + -nbytes % CACHE_LINE
        return array

    def share(self, count: Int) -> tuple[Value, Value]:
        """This thread's slice of `range(count)`: its first index, and the one after its last."""
        return count * self.thread // self.threads, count * (self.thread + 1) // self.threads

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

    def checked(self, index: Value, low: Int, high: Int) -> Value:
        """An index read from memory, forced between `low` and `high`, both included.

        Operators check indices on the host, but a replayed graph reads new ones. If this had to
        change one, the launch raises when it ends.
        """
        safe = minimum(maximum(index.to(torch.int64), as_value(low)), high)
        with self.when(safe != index):
            self.job.release(Job.FAULT, value=1)
        return safe
