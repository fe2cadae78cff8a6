"""Keeps transformers from fetching a kernel from the hub and running it.

With the package `kernels` installed, some models do that unasked, such as RWKV on CUDA. They
ignore both `trust_remote_code` and `USE_HUB_KERNELS`, but all go through one function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from transformers.integrations import hub_kernels

from braze.errors import MissingFileError

_is_refused = ContextVar("is_refused", default=False)
_get_kernel: Any = getattr(hub_kernels, "get_kernel_hub", None)  # None without `kernels`


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """For this thread only: the caller's own use of transformers stays as it was."""
    token = _is_refused.set(True)
    try:
        yield
    finally:
        _is_refused.reset(token)


def _guarded(name: str, *args: Any, **kwargs: Any) -> Any:
    if _is_refused.get():  # At a `FileNotFoundError`, transformers takes its PyTorch code.
        raise MissingFileError(f"the model asks for {name}, but Braze runs no kernel from the hub")
    return _get_kernel(name, *args, **kwargs)


vars(hub_kernels)["get_kernel_hub"] = _guarded
