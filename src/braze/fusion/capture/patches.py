"""Process-wide patches, in force while any thread is in a block, for what a function mode misses.

In a thread that is not in a block, a patched method gives what the original gives.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from braze.fusion import internals
from braze.fusion.capture.guards import expect_writes
from braze.fusion.capture.mode import active, suspended
from braze.system.processes import at_fork

Method = Callable[..., Any]

# A module calls this in place of itself, unless it is None. `nn.Module.compile` sets it.
_MODULE_ROUTE = "_compiled_call_impl"
_HAS_CUDA = torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]


def _draining_first(method: Method, reason: str) -> Method:
    """For code that can write to a pending operation's inputs with no call that the mode sees."""

    @functools.wraps(method)
    def patched(*args: Any, **kwargs: Any) -> Any:
        # Overrides are off while the stream itself is at work, which must not drain it again.
        if active.capture is not None and has_torch_function((None,)):
            active.capture.stream.drain(reason)
        return method(*args, **kwargs)

    return patched


def _keeping_fast_path(forward: Method, reason: str) -> Method:
    """Under any function mode, these modules leave their native path, which masks differently.

    It gives zeros for padded rows, for one. So a call with a mask runs without the mode.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = sum(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
        if tensors < 2 or internals.modes() != [active.capture]:
            return forward(*args, **kwargs)
        with suspended(reason, "it has a native path of its own"):
            return forward(*args, **kwargs)

    def patched(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)

    # TorchScript compiles the original's source, but looks its names up in the wrapper's globals.
    scriptable = FunctionType(patched.__code__, forward.__globals__, closure=patched.__closure__)
    return functools.update_wrapper(scriptable, forward)


def _telling_guards(method: Method, _reason: str) -> Method:
    """For ways to an alias of a parameter through which a write moves no version counter."""

    @functools.wraps(method)
    def patched(parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
        alias = method(parameter, *args, **kwargs)  # First, so that a later guard counts it.
        expect_writes(parameter)
        return alias

    return patched


def _getter_telling_guards(attribute: Any, reason: str) -> property:
    return property(_telling_guards(attribute.__get__, reason), attribute.__set__)


_PATCHES: list[tuple[Any, str, Callable[[Any, str], object]]] = [
    (nn.Parameter, "data", _getter_telling_guards),
    (nn.Parameter, "detach", _telling_guards),
    (nn.Parameter, "numpy", _telling_guards),
    (nn.Parameter, "__dlpack__", _telling_guards),
    (torch.jit.ScriptFunction, "__call__", _draining_first),
    (torch.ScriptMethod, "__call__", _draining_first),
    (torch.jit, "trace", _draining_first),  # It holds its inputs in a way that forbids a swap.
    (threading.Thread, "start", _draining_first),
    (nn.TransformerEncoder, "forward", _keeping_fast_path),
    (nn.TransformerEncoderLayer, "forward", _keeping_fast_path),
    (nn.MultiheadAttention, "forward", _keeping_fast_path),
]
# These order a GPU's work, so what was queued before them must be launched before them.
_CUDA_PATCHES: list[tuple[Any, str, Callable[[Any, str], object]]] = [
    (owner, name, _draining_first)
    for owner, names in (
        (torch.cuda, "set_stream synchronize"),
        (torch.cuda.Event, "record"),
        (torch.cuda.Stream, "query synchronize"),
        (torch.cuda.CUDAGraph, "capture_begin capture_end replay"),
        (torch.accelerator, "set_stream synchronize"),
    )
    for name in names.split()
]


def _unpatch(owner: object, name: str, ours: object, original: object) -> None:
    if vars(owner).get(name) is not ours:  # Someone has patched it since, and theirs stays.
        return
    if original is None:  # It was inherited.
        delattr(owner, name)
    else:
        setattr(owner, name, original)


class _Patches:
    """The first block to begin applies them, and the last to end undoes them."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._undo = threading.Lock(), 0, ExitStack()
        self._has_stance = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        try:
            with self._lock:
                self._blocks += 1
                if self._blocks == 1:
                    self._patch_methods()
                self._force_eager()
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._has_stance = False
                    self._undo.close()

    def _patch_methods(self) -> None:
        for owner, name, wrap in _PATCHES + _CUDA_PATCHES if _HAS_CUDA else _PATCHES:
            ours = wrap(getattr(owner, name), owner.__name__)
            self._undo.callback(_unpatch, owner, name, ours, vars(owner).get(name))
            setattr(owner, name, ours)

    def route_calls(self, kind: type[nn.Module], route: object) -> None:
        """Until the last block ends, the descriptor `route` says what such modules call.

        It is on the class, where copies and pickles do not see it, and it keeps no module alive.
        """
        with self._lock:
            if self._blocks and _MODULE_ROUTE not in vars(kind):
                self._undo.callback(_unpatch, kind, _MODULE_ROUTE, route, None)
                setattr(kind, _MODULE_ROUTE, route)

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _force_eager(self) -> None:
        """Run compiled functions as plain Python: their kernels would bypass the queue."""
        # Without Dynamo nothing is compiled, and importing it takes a second.
        if not self._has_stance and "torch._dynamo" in sys.modules:
            self._has_stance = True
            with suppress(RuntimeError):  # Refused inside a compiled function.
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))


patches = _Patches()
at_fork(after_in_child=patches.renew_lock)  # Another thread may hold it at the fork.
