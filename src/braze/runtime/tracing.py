"""Whether PyTorch is tracing or transforming the running code. Neither can see into a kernel."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from braze.errors import StateError

_C: Any = torch._C
_MODE_KEYS = _C._TorchDispatchModeKey
_TRACING_MODES = _MODE_KEYS.PROXY, _MODE_KEYS.FAKE, _MODE_KEYS.FUNCTIONAL
# Every operator call asks these, so they are looked up once.
_is_jit_tracing, _count_modes = _C._is_tracing, _C._len_torch_dispatch_stack
_is_key_included = _C._dispatch_tls_is_dispatch_key_included
_is_key_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_PYTHON, _PRE_DISPATCH = _C.DispatchKey.Python, _C.DispatchKey.PreDispatch


def is_tracing() -> bool:
    """True under `torch.compile`, `torch.export`, `make_fx`, `jit.trace` and fake tensors."""
    if is_dynamo_compiling() or _is_jit_tracing():
        return True
    if _count_modes() and not _is_key_excluded(_PYTHON):
        return any(_C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    return _is_key_included(_PRE_DISPATCH) and not _is_key_excluded(_PRE_DISPATCH)


def refuse_tracing() -> None:
    """For work that a tracer would miss, leaving uninitialised memory in its graph."""
    if is_tracing():
        raise StateError(
            "this call cannot be traced: only the operators in torch.ops.braze can. "
            "Pack and unpack weights before tracing"
        )


def is_transforming() -> bool:
    """True under forward-mode AD, and under `torch.func`'s transforms such as `vmap`."""
    return forward_ad._current_level >= 0 or _C._are_functorch_transforms_active()
