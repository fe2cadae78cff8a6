"""A test double for a vendor's PyTorch plugin: a `torch.musa` module with three devices.

Its tensors are plain ones whose memory is the host's, relabelled through DLPack. As on a real
GPU, an operation that mixes devices fails. Every operation and every read back is logged.
Registering it changes PyTorch for good, so it needs a process of its own.
"""

import ctypes
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils import _pytree, dlpack
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
GIB = 1 << 30
FREE = (2 * GIB, 7 * GIB, 5 * GIB)
REPORTS = [
    SimpleNamespace(
        name=f"Double {index}",
        major=2 + index,
        minor=1,
        multi_processor_count=16 * (index + 1),
        warp_size=32 << index,
        max_threads_per_block=128 << index,
        total_memory=(8 + index) * GIB,
    )
    for index in range(3)
]
_DLPACK_CPU, _DLPACK_VENDOR = 1, 12
_NUMBERS = bool, int, float
_METADATA_ONLY = [aten.as_strided.default, aten.view.default, aten._reshape_alias.default]
_METADATA_ONLY += [aten.unfold.default, aten.view_as_real.default, aten.view_as_complex.default]
_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Event(NamedTuple):
    name: str
    index: int  # The device that it acted on.
    current: int


class Musa:
    """Like `torch.cuda`, except that its calls act on the current device alone."""

    def __init__(self):
        self.events, self.reads = [], []
        self.allocated = [0, 0, 0]
        self.seeds = {}
        self._current, self._in_kernel = 0, False

    def is_available(self):
        return True

    def device_count(self):
        return len(REPORTS)

    def current_device(self):
        return self._current

    @contextmanager
    def device(self, index):
        before, self._current = self._current, index
        try:
            yield
        finally:
            self._current = before

    def get_device_properties(self, index):
        return REPORTS[index]

    def mem_get_info(self):
        index = self._current
        return FREE[index] - self.allocated[index], REPORTS[index].total_memory

    def memory_allocated(self):
        return self.allocated[self._current]

    memory_reserved = memory_allocated

    def synchronize(self):
        self.log("synchronize", self._current)

    def manual_seed(self, seed):
        self.seeds[self._current] = seed

    def manual_seed_all(self, seed):
        self.seeds = dict.fromkeys(range(len(REPORTS)), seed)

    def _is_in_bad_fork(self):
        return False

    def get_amp_supported_dtype(self):
        return [torch.float16]

    def log(self, name, index):
        self.events.append(Event(name, index, self._current))

    def log_read(self, name, count):
        if not self._in_kernel:
            self.reads.append((name, count))

    @contextmanager
    def kernel(self):
        """Code that stands in for a kernel reads the device's memory at no cost."""
        before, self._in_kernel = self._in_kernel, True
        try:
            yield
        finally:
            self._in_kernel = before


module = Musa()
_libraries = []
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def register():
    _setup_privateuseone_for_python_backend("musa", module)
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    everything.fallback(_run, "PrivateUse1")
    for op in _METADATA_ONLY:
        operators.impl(op, lambda *args, op=op: op.redispatch(_CPU_KERNELS, *args), "PrivateUse1")
    # These have generic kernels that would not reach the fallback as themselves.
    for op in [*_COPIES, *_INDEXING, aten.convolution.default]:
        operators.impl(op, lambda *args, op=op, **named: _run(op, *args, **named), "PrivateUse1")
    _libraries.extend((everything, operators))
    # This relies on PyTorch's C++ to switch devices, which a module in Python cannot have.
    torch.Tensor.new_tensor = lambda self, values, **options: torch.tensor(
        values, **{"dtype": self.dtype, "device": self.device} | options
    )


def _relabelled(tensor, kind, index):
    """The same memory and layout, said to be on another device."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    capsule = dlpack.to_dlpack(tensor.as_strided((span + 1 if tensor.numel() else 0,), (1,)))
    device = _pointer_of(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(device)[:] = kind, index
    return torch._C._from_dlpack(capsule).as_strided(tensor.shape, tensor.stride())


def _onto_device(tensor, index):
    if tensor.nbytes > FREE[index] - module.allocated[index]:
        raise torch.OutOfMemoryError(f"musa:{index} is full")
    result = _relabelled(tensor, _DLPACK_VENDOR, index)
    module.allocated[index] += tensor.nbytes
    weakref.finalize(result.untyped_storage(), _release, index, tensor.nbytes)
    return result


def _release(index, nbytes):
    module.allocated[index] -= nbytes


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "musa"


def _index_of(device):
    return module.current_device() if device.index is None else device.index


def _destination(op, args, kwargs, tensors):
    """The index of the device that gets the results, or None for the host."""
    target = args[0].device if op is aten.copy_.default else kwargs.get("device")
    if op not in _COPIES:
        # PyTorch lets a number from the host pass, and so do we.
        devices = {str(each.device) for each in tensors if each.ndim or _is_on_device(each)}
        if len(devices) > 1:
            raise RuntimeError(f"{op} needs its tensors on the same device, not {sorted(devices)}")
    target = target or next(filter(_is_on_device, tensors)).device
    return _index_of(target) if target.type == "musa" else None


def _tells_the_host(op, tensors):
    if op in _INDEXING:
        return any(each.dtype == torch.bool for each in tensors[1:])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


def _run(op, *args, **kwargs):
    # A number that PyTorch wrapped as a tensor arrives here unwrapped.
    args = [
        torch.tensor(value) if str(slot.type) == "Tensor" and type(value) in _NUMBERS else value
        for value, slot in zip(args, op._schema.arguments, strict=False)
    ]
    leaves, structure = _pytree.tree_flatten((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    index = _destination(op, args, kwargs, tensors)
    is_sized = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None
    if index is None or (_tells_the_host(op, tensors) and not is_sized):
        module.log_read(str(op), tensors[0].numel())
    source = next(filter(_is_on_device, tensors), None)
    module.log(op.overloadpacket.__name__, source.device.index if index is None else index)

    originals = {}

    def on_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not _is_on_device(value):
            return value
        # An empty tensor may be an output that is about to be resized.
        alias = _relabelled(value, _DLPACK_CPU, 0) if value.numel() else _empty_like(value)
        originals[id(alias)] = value
        return alias

    def back(result):
        if not isinstance(result, torch.Tensor) or index is None:
            return result
        original = originals.get(id(result))
        if original is None:
            return _onto_device(result, index)
        if original.shape != result.shape:
            storage = _onto_device(result, index).untyped_storage()
            setter = aten.set_.source_Storage_storage_offset
            setter.redispatch(_CPU_KERNELS, original, storage, 0, result.shape, result.stride())
        return original

    args, kwargs = _pytree.tree_unflatten([on_host(each) for each in leaves], structure)
    return _pytree.tree_map(back, op(*args, **kwargs))


def _empty_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype)
