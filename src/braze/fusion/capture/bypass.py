"""Skipping the capture mode in models whose tensors stay small, as each call costs microseconds."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from braze.fusion import internals

# A product fuses with inputs this many times smaller than an elementwise operation's.
_MARGIN = 32


class ModuleBypass:
    """Takes `mode` off the stack during each module's call, until one gets a large input.

    The mode is only ever off while the queue is empty.
    """

    def __init__(self, mode: TorchFunctionMode, queue: Sequence[object], min_elements: int) -> None:
        self._mode, self._queue, self._min_elements = mode, queue, min_elements // _MARGIN
        self._thread = threading.get_ident()
        self._bypassed: nn.Module | None = None
        self._is_enabled = True
        self._hooks = (
            register_module_forward_pre_hook(self._before),
            register_module_forward_hook(self._after, always_call=True),
        )

    def _before(self, module: nn.Module, args: Sequence[Any]) -> None:
        if threading.get_ident() != self._thread or not self._is_enabled:
            return
        if args and type(args[0]) is Tensor and args[0].numel() >= self._min_elements:
            # A mode that a module entered since, such as `torch.device`'s, checks its place.
            if self._bypassed is None or not internals.modes():
                self.remove()
        elif self._bypassed is None and not self._queue and internals.modes() == [self._mode]:
            internals.pop_mode()
            self._bypassed = module

    def _after(self, module: nn.Module, args: object, result: object) -> None:
        if module is self._bypassed and threading.get_ident() == self._thread:
            self._restore()

    def _restore(self) -> None:
        if self._bypassed is not None:
            internals.insert_mode(self._mode)
            self._bypassed = None

    def remove(self) -> None:
        """Restore the mode, and remove the hooks."""
        self._is_enabled = False
        self._restore()
        for hook in self._hooks:
            hook.remove()
