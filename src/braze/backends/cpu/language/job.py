"""The words that a team of threads shares while it runs a list of launches."""

from enum import IntEnum


class Job(IntEnum):
    """Offsets, in int64 words. Words that threads write have a pair of cache lines each."""

    LAUNCHES = 0  # Address of the table of (kernel, arguments) addresses.
    FIRST = 1
    END = 2  # Lowered to stop early; afterwards, the launch to resume from.
    STATUS = 3  # Address of the int32 that aborts the job.
    TIMES = 4  # Address of the nanoseconds per launch, or 0.
    WORKSPACE = 5
    SCRATCH = 6
    SCRATCH_STRIDE = 7
    FAULT = 8  # Set by a kernel that met an index out of range.
    THREAD_NUMBER = 9  # This and the next four are addresses of C functions.
    THREAD_COUNT = 10
    CLOCK = 11
    YIELD = 12
    CPU_CLOCK = 13  # 0 if stalls are not measured.
    STALLED = 14  # Nanoseconds that the threads spent off their cores, in all.
    BEGAN = 15  # When thread 0 started.
    ARRIVED = 16
    GENERATION = 32
    TICKET = 48
    CLAIMS = 64  # From here on, `CLAIM_STRIDE` words for each thread.


CLAIM_STRIDE = 16
