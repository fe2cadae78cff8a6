"""How a launch's arguments become int64 words, and how a kernel reads them back."""

import math
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from operator import mul
from typing import Any

import torch
from torch import Tensor

from braze.backends.cpu.language import Array, Int, Kernel, Value
from braze.backends.cpu.language.job import Job
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.language.values import as_value
from braze.errors import ArgumentError, ArgumentTypeError
from braze.runtime.arithmetic import round_up

_WORD, _DOUBLE = struct.Struct("q"), struct.Struct("d")


@dataclass(slots=True)
class Workspace:
    """An argument that asks for uninitialised memory which the team shares during one launch.

    With `per_thread`, the first dimension is given as 1, and the kernel indexes it by `k.thread`.
    It grows with the team that runs the launch, so it must be the launch's last workspace.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]
    per_thread: bool = False


@dataclass(slots=True)
class Subroutine:
    """An argument that the kernel can call, from `KernelFunction.bind`. It must be the last one.

    It is compiled apart, so a change to it does not compile the kernel again, nor the reverse.
    """

    function: Any
    parameters: int
    values: tuple[object, ...]
    constants: dict[str, Hashable]


class Encoder:
    """Collects words. The types that `encode` returns are what a kernel is specialised on.

    This runs at every launch, so the types are plain tuples, tagged with the argument's class.
    """

    def __init__(self) -> None:
        self.words: list[int] = []
        self.storages: list[torch.UntypedStorage] = []
        self.workspace_bytes = 0
        self.thread_bytes = 0  # What each thread after the first adds to the workspace.

    def encode(self, argument: object) -> Hashable:
        if argument is None:
            return None
        if isinstance(argument, int):
            self.words.append(argument)
            return int
        if isinstance(argument, float):
            self.words += _WORD.unpack(_DOUBLE.pack(argument))
            return float
        if isinstance(argument, tuple):
            return type(argument), *map(self.encode, argument)
        if isinstance(argument, Tensor):
            return self._tensor(argument)
        if isinstance(argument, Workspace):
            if self.thread_bytes:
                raise ArgumentError("a per-thread workspace must be a launch's last")
            self.words += (self.workspace_bytes, *argument.shape)
            nbytes = math.prod(argument.shape) * argument.dtype.itemsize
            self.workspace_bytes += round_up(nbytes, CACHE_LINE)
            self.thread_bytes = nbytes if argument.per_thread else 0
            return Workspace, argument.dtype, len(argument.shape)
        if isinstance(argument, Subroutine):
            return Subroutine  # The launch appends its address, and then its own words.
        raise ArgumentTypeError(f"a kernel cannot take a {type(argument).__name__} by position")

    def _tensor(self, tensor: Tensor) -> Hashable:
        shape, strides, dtype = tensor.shape, tensor.stride(), tensor.dtype
        if not tensor.is_cpu or not strides or (strides[-1] != 1 and shape[-1] > 1):
            raise ArgumentError("a kernel takes CPU tensors with a dense last dimension")
        # A storage can be shrunk, or freed, under the tensors that view it.
        last = tensor.storage_offset() + sum(map(mul, shape, strides)) - sum(strides)
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        if (not address or (last + 1) * dtype.itemsize > storage.nbytes()) and 0 not in shape:
            raise ArgumentError(f"a tensor of shape {list(shape)} has lost its memory")
        self.storages.append(storage)
        self.words += (address, *shape, *strides[:-1])
        return Tensor, dtype, len(strides)


def decode(k: Kernel, types: Hashable, address: Value) -> Any:
    """The arguments as a kernel sees them: `Array` for memory, and `Value` for numbers."""
    array = Array.dense(address, torch.int64, 1)
    return _decode(k, types, (array.offset(index) for index in count()))


def _decode(k: Kernel, kind: Any, places: Iterator[Array]) -> Any:
    words = (place[0] for place in places)
    if kind is None:
        return None
    if kind is Subroutine:
        code, own_words = next(words), next(places).address
        team = k.job.address, k.thread, k.threads
        return lambda *values: k.call(code, own_words, *team, *map(as_value, values))
    if kind is int:
        return next(words)
    if kind is float:
        return next(words).view(torch.float64).to(torch.float32)
    tag, *details = kind
    if issubclass(tag, tuple):
        members = [_decode(k, member, places) for member in details]
        return tuple(members) if tag is tuple else tag(*members)
    dtype, rank = details
    address, shape = next(words), tuple(next(words) for _ in range(rank))
    if tag is Workspace:
        return Array.dense(k.job[Job.WORKSPACE] + address, dtype, *shape)
    strides: tuple[Int, ...] = (*(next(words) for _ in range(rank - 1)), 1)
    return Array(Array.dense(address, dtype).pointer, dtype, shape, strides)
