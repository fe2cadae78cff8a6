"""Fast PyTorch inference, with kernels written in Python and compiled in-process.

Importing this package does nothing: each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "AsyncLLM",
    "BrazeError",
    "LoRARequest",
    "PoolingParams",
    "SamplingParams",
    "StructuredOutputsParams",
    "__version__",
    "cache",
    "distributed",
    "fuse",
    "fusion",
    "ops",
    "quantize",
    "runtime",
    "settings",
    "sparse",
    "trellis",
]

__version__ = "0.1.0"

_SUBMODULES = {"cache", "distributed", "fusion", "ops", "runtime", "settings", "sparse", "trellis"}
_HOMES = {
    "LLM": "llm",
    "AsyncLLM": "llm",
    "LoRARequest": "llm",
    "PoolingParams": "llm",
    "SamplingParams": "llm",
    "StructuredOutputsParams": "llm",
    "BrazeError": "errors",
    "fuse": "fusion",
    "quantize": "nn",
}

if TYPE_CHECKING:
    from braze import cache, distributed, fusion, ops, runtime, settings, sparse, trellis
    from braze.errors import BrazeError
    from braze.fusion import fuse
    from braze.llm import (
        LLM,
        AsyncLLM,
        LoRARequest,
        PoolingParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from braze.nn import quantize
else:  # Hidden from type checkers, which would otherwise accept any name.

    def _load(name: str) -> object:
        """Import with the collector off: beside torch, one full collection takes 0.1 s."""
        import gc

        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return importlib.import_module(f"braze.{name}")
        finally:
            if was_enabled:
                gc.enable()

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"braze.{name}")
        if name in _HOMES:
            globals()[name] = getattr(_load(_HOMES[name]), name)
            return globals()[name]
        raise AttributeError(f"module 'braze' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__all__)
