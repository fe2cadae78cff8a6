"""What a command does before it loads a model."""

import gc
import signal
from functools import partial
from typing import TypeAlias

import braze

Load: TypeAlias = "partial[braze.LLM]"

_KINDS = ("tensor", "pipeline", "data")


def works_for_rank_zero(load: Load) -> bool:
    """Under torchrun, only rank 0 talks to the user. Any other works until that one is done."""
    if all(load.keywords[f"{kind}_parallel_size"] == 1 for kind in _KINDS):
        return False
    from braze.llm.parallel.torchrun import launched_as

    launch = launched_as()
    if launch is None or launch[0] == 0:
        return False
    # Until all have joined, rank 0 may fail unnoticed, and only the launcher's signal ends us.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    llm = load()
    # From here on rank 0's end is ours, and it may have requests to finish after that signal.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    llm.close()
    return True


def import_engine() -> None:
    """Importing PyTorch makes objects that live for good; scanning them only slows the start."""
    gc.disable()
    try:
        import braze.llm  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
