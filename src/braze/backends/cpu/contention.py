"""Shrinking the team while other work holds its cores.

A team moves at the pace of its slowest thread. One that is descheduled holds all the others at
the next barrier for a scheduler's time slice, and a decode step has hundreds of barriers. So each
thread reports the time that it spent off its core, and the team gives up the cores that it did
not get. It tries them again at growing intervals. Results do not depend on the team's size.
"""

import math
import sys
import time

from braze.runtime.processor import forget_cpu_limits

SHORTEST_STALL_NANOSECONDS = 500_000
"""Less than this is the cost of waking a thread, not another task's time slice."""

_WINDOW_SECONDS = 0.1
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 3.2


class Backoff:
    """A cap on one calling thread's team, set from the stalls that its launches report."""

    def __init__(self) -> None:
        self._cap = sys.maxsize
        self._retry_at = -math.inf
        self._retry_after = _FIRST_RETRY_SECONDS
        self._window_start = -math.inf
        self._stalled = 0.0

    def limit(self, threads: int) -> int:
        """How many of `threads` to use now."""
        if threads > self._cap and time.monotonic() >= self._retry_at:
            self._cap = sys.maxsize
            self._window_start, self._stalled = time.monotonic(), 0.0
        return min(threads, self._cap)

    def report(self, stalled: float, threads: int) -> None:
        """Note that a team of `threads` has just spent `stalled` seconds, in all, off its cores."""
        now = time.monotonic()
        self._stalled += stalled
        if now - self._window_start < _WINDOW_SECONDS:
            return
        lost_cores = self._stalled / (now - self._window_start)
        self._window_start, self._stalled = now, 0.0
        # Giving up a thread costs 1 / threads of the speed, so a smaller loss is put up with.
        if lost_cores < max(0.8 / threads, 0.2):
            return
        if self._cap == sys.maxsize:
            has_recurred = now - self._retry_at < _LAST_RETRY_SECONDS / 4
            doubled = min(2 * self._retry_after, _LAST_RETRY_SECONDS)
            self._retry_after = doubled if has_recurred else _FIRST_RETRY_SECONDS
        self._cap = max(threads - math.ceil(lost_cores), 1)
        self._retry_at = now + self._retry_after
        forget_cpu_limits()  # The cause may be a new affinity or quota.
