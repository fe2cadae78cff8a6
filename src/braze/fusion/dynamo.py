"""The `torch.compile` backend."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from braze.errors import ArgumentError
from braze.fusion.capture.blocks import COMPILE_SECONDS, block, call_faster_way
from braze.fusion.capture.contest import Contests
from braze.fusion.capture.script import ScriptedGraph

# Replays always reduce overhead. The modes that ask for a long first call compile all at once.
_COMPILE_SECONDS = {
    **dict.fromkeys(("default", "lite", "reduce-overhead"), COMPILE_SECONDS),
    **dict.fromkeys(("max-autotune", "max-autotune-no-cudagraphs"), 3600.0),
}


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str = "default",
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Run a traced graph through the stream, so that it takes the same plans and replays."""
    if mode not in _COMPILE_SECONDS:
        raise ArgumentError(f"mode is {mode!r}; it must be one of {', '.join(_COMPILE_SECONDS)}")
    if options:
        raise ArgumentError(f"the braze backend takes no options, but got {', '.join(options)}")
    contests, scripted = Contests(), ScriptedGraph(graph)
    fusing = partial(block, is_traced=True, compile_seconds=_COMPILE_SECONDS[mode])

    def run(*inputs: Any) -> Any:
        return call_faster_way(scripted, inputs, {}, "a compiled graph", contests, fusing)

    return run
