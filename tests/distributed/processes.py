"""Finding the ranks that a process started, and seeing that they go."""

import time
from contextlib import contextmanager
from pathlib import Path

import psutil


def ranks_of(parent):
    children = psutil.Process(parent).children()
    return [each for each in children if each.cmdline()[-1:] == ["braze.llm.parallel"]]


def is_over(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop(process):
    """Returns once every thread has stopped. One that is in a system call finishes that first."""
    process.suspend()
    deadline = time.monotonic() + 10
    tasks = Path(f"/proc/{process.pid}/task")
    while any("State:\tT" not in each.read_text() for each in tasks.glob("*/status")):
        assert time.monotonic() < deadline, "the rank does not stop"
        time.sleep(0.001)


@contextmanager
def leaving_nothing(parent):
    """Yields the parent's two ranks."""
    ranks = ranks_of(parent)
    assert len(ranks) == 2
    maps = Path(f"/proc/{ranks[0].pid}/maps").read_text().splitlines()
    segments = [line for line in maps if "/dev/shm/" in line]
    assert all(line.endswith("(deleted)") for line in segments)  # So they go with the ranks.
    try:
        yield ranks
        deadline = time.monotonic() + 10
        while not all(map(is_over, ranks)):
            assert time.monotonic() < deadline, f"a rank is left: {ranks}"
            time.sleep(0.05)
    finally:
        for rank in ranks:
            if not is_over(rank):
                rank.kill()
