"""Keeping `torch.compile` out of a block: its code would touch memory behind the queue's back."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch


class _Stance:
    """All threads share one stance, so the first block sets it and the last restores it."""

    def __init__(self) -> None:
        self.lock, self.blocks, self.undo = threading.Lock(), 0, ExitStack()


_stance = _Stance()


@contextmanager
def without_compiling() -> Iterator[None]:
    """Make compiled functions run as plain Python."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and importing it takes a second.
        yield
        return
    with _stance.lock:
        if not _stance.blocks:
            with suppress(RuntimeError):  # Refused inside a compiled function.
                _stance.undo.enter_context(torch.compiler.set_stance("force_eager"))
        _stance.blocks += 1
    try:
        yield
    finally:
        with _stance.lock:
            _stance.blocks -= 1
            if not _stance.blocks:
                _stance.undo.close()
