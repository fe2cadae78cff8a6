"""Running a list of launches inside one parallel region, with a barrier after each."""

import ctypes
import struct
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import NamedTuple, Self

import torch

from braze import settings
from braze.backends.cpu import compiler, openmp
from braze.backends.cpu.contention import SHORTEST_STALL_NANOSECONDS, Backoff
from braze.backends.cpu.language import Array, Kernel, Value, Var, constant
from braze.backends.cpu.language.job import CLAIM_STRIDE, Job
from braze.backends.cpu.target import probed_target
from braze.errors import ArgumentError, StateError
from braze.runtime.arithmetic import round_up
from braze.runtime.graph import Step, active_profile, is_recording
from braze.runtime.memory import allocate
from braze.runtime.processor import threads_for
from braze.system.native import THREAD_CLOCK_ID, scheduler_calls

# Python sees Ctrl-C only between native calls, so a long segment returns this often.
_SLICE_NANOSECONDS = 100_000_000
_PAGE = 4096
_MOST_THREADS = 1020
_JOB_BYTES = 8 * (Job.CLAIMS + CLAIM_STRIDE * _MOST_THREADS)
_KEPT_MEMORY = 64 << 20
_NEVER_ABORTED = ctypes.c_int32(0)
_JOB_HEADER = struct.Struct(f"{Job.STALLED + 1}q")
_outcome = itemgetter(int(Job.END), int(Job.STALLED), int(Job.FAULT))


class Launch(NamedTuple):
    """A kernel with its encoded arguments. `storages` keeps their memory alive."""

    name: str
    code: compiler.Loaded
    words: list[int]
    workspace_bytes: int
    thread_bytes: int
    storages: list[torch.UntypedStorage]


class Segment(Step):
    """Launches that run in one native call."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self._words = [array("q", launch.words) for launch in launches]
        self._table = array("q")
        scratch = self._workspace_bytes = self._thread_bytes = 0
        for launch, words in zip(launches, self._words, strict=True):
            self._table.extend((launch.code.address, words.buffer_info()[0]))
            scratch = max(scratch, launch.code.scratch_bytes)
            self._workspace_bytes = max(self._workspace_bytes, launch.workspace_bytes)
            self._thread_bytes = max(self._thread_bytes, launch.thread_bytes)
        self._scratch_stride = round_up(scratch + 1, _PAGE)  # The runner needs a little too.
        self._watched = _Watched.of(launches) if is_recording() else None
        # A replay keeps the setting that it was recorded under, but follows the cores there are.
        self._compute_units = settings.current().compute_units

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Sequence[Step]:
        joined = cls([launch for step in steps for launch in step.launches])
        joined._compute_units = min(filter(None, (s._compute_units for s in steps)), default=None)
        joined._watched = _Watched.join([step._watched for step in steps if step._watched])
        return [joined]

    def run(self, status: ctypes.c_int32 | None = None) -> None:
        if self._watched is not None:
            self._watched.check()
        status = _NEVER_ABORTED if status is None else status
        pool, profile, count = openmp.pool(), active_profile(), len(self.launches)
        times = None if profile is None else array("q", [0] * count)
        done, memory = 0, None
        while done < count and not status.value:
            threads = team_size(self._compute_units)
            workspace = round_up(self._workspace_bytes + (threads - 1) * self._thread_bytes, _PAGE)
            nbytes = _JOB_BYTES + workspace + threads * self._scratch_stride
            if memory is None or memory.nbytes < nbytes:
                memory = _caller.reserve(nbytes)
            _JOB_HEADER.pack_into(
                memory.job,
                0,
                self._table.buffer_info()[0],
                done,
                count,
                ctypes.addressof(status),
                0 if times is None else times.buffer_info()[0],
                memory.address + _JOB_BYTES,
                memory.address + _JOB_BYTES + workspace,
                self._scratch_stride,
                0,
                *pool.queries,
                *scheduler_calls(),
                0,
            )
            pool.run(_runner(pool.body_parameters).address, memory.address, threads)
            done, stalled, fault = _outcome(_JOB_HEADER.unpack_from(memory.job))
            if stalled:
                _caller.backoff.report(stalled * 1e-9, threads)
            if fault:
                raise ArgumentError(
                    "a kernel met an index or length out of range, so its results are wrong: "
                    "a buffer changed after its operator had checked it"
                )
        if profile is not None and times is not None:
            for launch, nanoseconds in zip(self.launches, times, strict=True):
                profile[launch.name] += nanoseconds * 1e-9


def team_size(compute_units: int | None) -> int:
    """The threads that this caller's next parallel region gets, under a value of the setting."""
    return _caller.backoff.limit(min(threads_for(compute_units), _MOST_THREADS))


class _Watched(NamedTuple):
    """Where a graph's memory was. `resize_` and `share_memory_` move it from under a replay."""

    storages: list[torch.UntypedStorage]
    addresses: list[int]
    sizes: list[int]

    @classmethod
    def of(cls, launches: Sequence[Launch]) -> Self:
        storages = [storage for launch in launches for storage in launch.storages]
        return cls(storages, *cls._locate(storages))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        rows = dict.fromkeys(row for part in parts for row in zip(*part, strict=True))
        return cls([row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows])

    @staticmethod
    def _locate(storages: list[torch.UntypedStorage]) -> tuple[list[int], list[int]]:
        kind = torch.UntypedStorage
        return list(map(kind.data_ptr, storages)), list(map(kind.nbytes, storages))

    def check(self) -> None:
        if self._locate(self.storages) != (self.addresses, self.sizes):
            raise StateError("a tensor of this graph was resized or moved after it was recorded")


class _JobMemory:
    """The job's words, then the workspace and each thread's scratch."""

    def __init__(self, nbytes: int) -> None:
        self.buffer = allocate((nbytes,), torch.uint8)
        self.nbytes, self.address = nbytes, self.buffer.data_ptr()
        ctypes.memset(self.address, 0, _JOB_BYTES)
        self.job = (ctypes.c_int64 * Job.CLAIMS).from_address(self.address)


class _Caller(threading.local):
    """Each calling thread has its own team and memory, so calls from several never meet."""

    def __init__(self) -> None:
        self.kept: _JobMemory | None = None
        self.backoff = Backoff()

    def reserve(self, nbytes: int) -> _JobMemory:
        if nbytes > _KEPT_MEMORY:
            return _JobMemory(nbytes)
        if self.kept is None or self.kept.nbytes < nbytes:
            self.kept = _JobMemory(max(1 << nbytes.bit_length(), 4 << 20))
        return self.kept


_caller = _Caller()


@cache
def _runner(parameters: int) -> compiler.Loaded:
    program = compiler.Program("team", probed_target(), parameters, _write_runner)
    return compiler.load(program, _write_runner, str(parameters))


def _write_runner(parameters: Sequence[Value]) -> int:
    job = Array.dense(parameters[-1], torch.int64, Job.CLAIMS)
    thread, threads = Var(0), Var(1)
    alone = Kernel(probed_target(), job, thread.value, threads.value)
    with alone.when(job[Job.THREAD_NUMBER] != 0):
        thread.value = alone.call(job[Job.THREAD_NUMBER])
        threads.value = alone.call(job[Job.THREAD_COUNT])
    k = Kernel(probed_target(), job, thread.value, threads.value)
    with _stall_timer(k):
        _run_launches(k)
    return k.scratch_bytes


@contextmanager
def _stall_timer(k: Kernel) -> Iterator[None]:
    """Add to the job the time for which this thread was wanted but did not run."""
    job, timespec = k.job, k.scratch(torch.int64, 2)
    is_timed = (k.threads > 1) & (job[Job.CPU_CLOCK] != 0)

    def cpu_time() -> Value:
        clock = constant(THREAD_CLOCK_ID, torch.int32)
        k.call(job[Job.CPU_CLOCK], clock, timespec.address)
        return timespec[0] * 1_000_000_000 + timespec[1]

    before = Var(0)
    with k.when(is_timed):
        before.value = cpu_time()
    yield
    with k.when(is_timed):
        stalled = k.clock() - job[Job.BEGAN] - (cpu_time() - before.value)
        # A coarse CPU clock errs both ways, and the errors must cancel.
        with k.when(abs(stalled) > SHORTEST_STALL_NANOSECONDS):
            job.fetch_add(Job.STALLED, value=stalled)


def _run_launches(k: Kernel) -> None:
    """What each thread of the team does. Thread 0 also keeps time, and decides when to stop."""
    job, leads = k.job, k.thread == 0
    launches = Array.dense(job[Job.LAUNCHES], torch.int64, job[Job.END], 2)
    times = Array.dense(job[Job.TIMES], torch.int64, job[Job.END])
    status = Array.dense(job[Job.STATUS], torch.int32, 1)

    began = k.clock()
    with k.when(leads):
        job[Job.BEGAN] = began
    index, clock = Var(job[Job.FIRST]), Var(began)
    with k.repeat(lambda: index.value < job.acquire(Job.END)):
        k.call(launches[index.value, 0], launches[index.value, 1], job.address, k.thread, k.threads)
        overdue = abs(clock.value - began) > _SLICE_NANOSECONDS
        with k.when(leads & (overdue | (status.acquire(0) != 0))):
            job.release(Job.END, value=index.value + 1)
        k.barrier()
        with k.when(leads):
            previous, clock.value = clock.value, k.clock()
            with k.when(times.address != 0):
                times[index.value] += clock.value - previous
        index.value += 1
