"""Memory that the ranks of one host share.

It never has a name: the first rank makes an unlinked file, and the others open that rank's
descriptor. So however they end, nothing is left behind.
"""

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from braze.distributed.groups import gather
from braze.ops.collective import Word
from braze.system.memory import SHARED_FOLDER, unnamed_file

_CACHE_LINE = 64
_WATCH_SECONDS = 0.2


def share(group: dist.ProcessGroup, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """An `Exchange`'s control words and about `nbytes` of slots. All ranks raise, or none."""
    ranks = group.size()
    slot = max(min(gather(nbytes, group)) // (2 * ranks) // _CACHE_LINE, 1) * _CACHE_LINE
    header = ranks * Word.COUNT * 8
    size = header + 2 * ranks * slot
    path: str | OSError | None = None
    with contextlib.ExitStack() as stack:
        if group.rank() == 0:
            try:
                path = stack.enter_context(unnamed_file(size))
            except OSError as error:
                path = error
        path, failure = gather(path, group)[0], None
        if not isinstance(path, str):
            raise OSError(f"{SHARED_FOLDER} cannot hold {size:,} bytes: {path}")
        try:
            with Path(path).open("r+b") as opened:
                memory = torch.frombuffer(mmap.mmap(opened.fileno(), size), dtype=torch.uint8)
        except OSError as error:
            failure = error
        pids, failures = zip(*gather((os.getpid(), failure), group), strict=True)
    if any(failures):
        raise OSError(f"a rank cannot open it: {next(filter(None, failures))}")
    control = memory[:header].view(torch.int64).view(ranks, Word.COUNT)
    watch = weakref.ref(control), pids
    threading.Thread(target=_watch, args=watch, name="braze-peers", daemon=True).start()
    return control, memory[header:].view(2, ranks, slot)


def _watch(control: "weakref.ref[torch.Tensor]", pids: Sequence[int]) -> None:
    """Tell waiting kernels of ranks that have ended, so that they need not sit out the timeout."""
    alive = dict(enumerate(pids))
    while control() is not None:
        for rank in [rank for rank, pid in alive.items() if _has_ended(pid)]:
            del alive[rank]
            if (words := control()) is not None:
                words.numpy()[rank, Word.GONE] = 1
            del words
        time.sleep(_WATCH_SECONDS)


def _has_ended(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
