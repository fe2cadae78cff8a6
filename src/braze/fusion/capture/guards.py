"""Detecting that a queued input was written before the queue ran.

The mode drains the queue before each write that it sees. A guard catches the others, by taking a
fingerprint when the input is queued and again when the queue has run:

- a small tensor's bytes;
- a checksum of every element, if another thread or another holder of the memory could write;
- otherwise its version counter and a sample of its bytes, which cost nothing per element.
"""

import ctypes
import threading
import weakref
from functools import lru_cache

import torch
from torch import Tensor

from braze.fusion import internals
from braze.fusion.capture.checksum import checksum
from braze.fusion.capture.sharing import has_unknown_owner, is_parameter
from braze.fusion.layout import Layout
from braze.runtime.graph import unobserved

_MAX_COMPARED_BYTES = 1 << 15
_SAMPLES = 64
_Memory = ctypes.c_ubyte * (1 << 46)
# On a storage: the guards of all threads, each of which holds one alias of it.
_GUARDS = "_braze_guards"
# The threads of these packages run in most programs, and never touch a tensor.
_HOUSEKEEPING = ("tqdm.", "ipykernel.", "IPython.")


class Guard:
    """`alias` keeps the input's memory and layout, even after a `set_` on the tensor."""

    def __init__(self, tensor: Tensor, layout: Layout) -> None:
        self._dense_bytes = _dense_bytes(layout) if tensor.is_cpu else 0
        self._is_small = self._dense_bytes == layout.nbytes <= _MAX_COMPARED_BYTES
        self._thread = threading.get_ident()
        self._checksum: Tensor | None = None
        self._was_written = False  # before a checksum that was taken late
        self.alias = Tensor.detach(tensor)  # A parameter's own would alert other threads' guards.
        self._place = self._current_place()
        self._fingerprint = self._current_fingerprint()
        if not self._is_small and self._has_other_writers(tensor):
            self._checksum = checksum(self.alias)

    def is_intact(self) -> bool:
        if self._current_place() != self._place:  # Its memory may have been freed.
            return False
        if self._checksum is not None:
            return torch.equal(checksum(self.alias), self._checksum) and not self._was_written
        return self._current_fingerprint() == self._fingerprint

    def expect_writes(self) -> None:
        """From now on, the calling thread can write without moving the version counter."""
        if self._checksum is not None or self._thread == threading.get_ident():
            return
        with unobserved(), internals.unintercepted():
            if self._current_place() != self._place:
                return
            sums = checksum(self.alias)
            if self._current_fingerprint() != self._fingerprint:
                self._was_written = True
        if self._checksum is None:  # Of two threads, the first has the values before any write.
            self._checksum = sums

    def _has_other_writers(self, tensor: Tensor) -> bool:
        storage, has_threads = tensor.untyped_storage(), _has_other_threads()
        # Weights are too large to read twice more. Their version counter shows a write, unless it
        # goes through `.data` or NumPy, which then holds the storage too.
        if has_threads or not storage.resizable():
            guards = vars(storage).setdefault(_GUARDS, weakref.WeakValueDictionary())
            guards[id(self)] = self
            if internals.storage_holders(storage) > len(guards) + 1 + (tensor._base is not None):
                return True
        if internals.is_held_by_cpp(tensor) or has_unknown_owner(storage):  # As by DLPack.
            return True
        return has_threads and (tensor.is_inference() or not is_parameter(tensor))

    def _current_place(self) -> tuple[int, int]:
        return self.alias.data_ptr(), self.alias.untyped_storage().nbytes()

    def _current_fingerprint(self) -> tuple[int, bytes]:
        memory = memoryview(_Memory.from_address(self._place[0]))
        if self._is_small:
            return 0, memory[: self._dense_bytes].tobytes()
        step = self._dense_bytes // _SAMPLES | 1  # Odd, so that it meets each byte of an element.
        version = 0 if self.alias.is_inference() else self.alias._version
        return version, memory[: self._dense_bytes : step].tobytes()


def expect_writes(parameter: Tensor) -> None:
    """Tell the guards of other threads that this one has taken an alias of `parameter`."""
    with internals.without_overrides():
        if not torch._C._has_storage(parameter):
            return
        guards = vars(parameter.untyped_storage()).get(_GUARDS)
    for reference in guards.valuerefs() if guards else ():
        if (guard := reference()) is not None:
            guard.expect_writes()


@lru_cache(maxsize=4096)
def _dense_bytes(layout: Layout) -> int:
    """How many bytes from the first element on are all the tensor's own."""
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if stride == reach:
            reach *= size
    return reach * layout.dtype.itemsize


def _has_other_threads() -> bool:
    current = threading.current_thread()
    return any(x is not current and not _is_housekeeping(x) for x in threading.enumerate())


def _is_housekeeping(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return (getattr(code, "__module__", None) or "").startswith(_HOUSEKEEPING)
