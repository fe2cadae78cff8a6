"""The `torch.compile` backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.fusion.api import block


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Run a traced graph through the stream, so that it takes the same builders and plans."""

    def run(*inputs: Any) -> Any:
        with block((), is_traced=True):
            return graph(*inputs)

    return run
