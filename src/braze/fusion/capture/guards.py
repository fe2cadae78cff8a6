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
# The whole address space, since a slice of it is the quickest way to a tensor's bytes.
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(0)).cast("B")
# On a storage: the guards of all threads, each of which holds one alias of it.
_GUARDS = "_braze_guards"
# The threads of these packages run in most programs, and never touch a tensor.
_HOUSEKEEPING = ("tqdm.", "ipykernel.", "IPython.")


class Guard:
    """`alias` keeps the input's memory and layout, even after a `set_` on the tensor."""

    _checksum: Tensor | None = None
    _was_written = False  # before a checksum that was taken late

    def __init__(self, tensor: Tensor, layout: Layout, has_threads: bool) -> None:
        self.alias = alias = Tensor.detach(tensor)  # A parameter's own would alert other guards.
        self._storage = storage = alias.untyped_storage()
        self._place = address, _ = alias.data_ptr(), storage.nbytes()
        nbytes, step = _samples(layout) if alias.is_cpu else (0, _SAMPLES)
        self._window = slice(address, address + nbytes, step)
        self._has_version = step > 1 and not alias.is_inference()
        self._fingerprint = self._current_fingerprint()
        if step > 1 and self._has_other_writers(tensor, has_threads):
            self._checksum = checksum(alias)

    def is_in_place(self) -> bool:
        """If not, its memory may have been freed."""
        return (self.alias.data_ptr(), self._storage.nbytes()) == self._place

    def is_intact(self) -> bool:
        """Only for an input that is in place."""
        if self._checksum is not None:
            return torch.equal(checksum(self.alias), self._checksum) and not self._was_written
        return self._current_fingerprint() == self._fingerprint

    def expect_writes(self) -> None:
        """From now on, the calling thread can write without moving the version counter."""
        if self._checksum is not None or self._thread == threading.get_ident():
            return
        with unobserved(), internals.unintercepted():
            if not self.is_in_place():
                return
            sums = checksum(self.alias)
            if self._current_fingerprint() != self._fingerprint:
                self._was_written = True
        if self._checksum is None:  # Of two threads, the first has the values before any write.
            self._checksum = sums

    def _has_other_writers(self, tensor: Tensor, has_threads: bool) -> bool:
        storage, self._thread = self._storage, threading.get_ident()
        # Weights are too large to read twice more. Their version counter shows a write, unless it
        # goes through `.data` or NumPy, which then holds the storage too.
        if has_threads or not storage.resizable():
            guards = vars(storage).setdefault(_GUARDS, set())
            guards.add(weakref.ref(self, guards.discard))
            if internals.storage_holders(storage) > len(guards) + 1 + (tensor._base is not None):
                return True
        if internals.is_held_by_cpp(tensor) or has_unknown_owner(storage):  # As by DLPack.
            return True
        return has_threads and (tensor.is_inference() or not is_parameter(tensor))

    def _current_fingerprint(self) -> tuple[int, bytes]:
        return self.alias._version if self._has_version else 0, _MEMORY[self._window].tobytes()


def expect_writes(parameter: Tensor) -> None:
    """Tell the guards of other threads that this one has taken an alias of `parameter`."""
    with internals.without_overrides():
        if not torch._C._has_storage(parameter):
            return
        guards = vars(parameter.untyped_storage()).get(_GUARDS)
    for reference in tuple(guards or ()):
        if (guard := reference()) is not None:
            guard.expect_writes()


@lru_cache(maxsize=4096)
def _samples(layout: Layout) -> tuple[int, int]:
    """How many bytes from the first element on are all the tensor's own; and a step through them.

    The step is 1 only if that compares the whole tensor.
    """
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if stride == reach:
            reach *= size
    nbytes = reach * layout.dtype.itemsize
    if nbytes == layout.nbytes <= _MAX_COMPARED_BYTES:
        return nbytes, 1
    return nbytes, max(nbytes // _SAMPLES | 1, 3)  # Odd, so that it meets each byte of an element.


def has_other_threads() -> bool:
    current = threading.current_thread()
    return any(x is not current and not _is_housekeeping(x) for x in threading.enumerate())


def _is_housekeeping(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return (getattr(code, "__module__", None) or "").startswith(_HOUSEKEEPING)
