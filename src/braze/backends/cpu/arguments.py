"""How a launch's arguments become int64 words, and how a kernel reads them back."""

import math
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.backends.cpu.language import Array, Int, Kernel, Value
from braze.backends.cpu.language.job import Job
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Workspace:
    """An argument that asks for uninitialised memory which the team shares during one launch."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class _ArrayType(NamedTuple):
    dtype: torch.dtype
    rank: int
    is_workspace: bool


class _TupleType(NamedTuple):
    kind: Any
    members: tuple[Hashable, ...]


class Encoder:
    """Collects words. The types that `encode` returns are what a kernel is specialised on."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.workspace_bytes = 0

    def encode(self, argument: object) -> Hashable:
        if isinstance(argument, Tensor):
            return self._tensor(argument)
        if argument is None:
            return None
        if isinstance(argument, int):
            self.words.append(argument)
            return int
        if isinstance(argument, float):
            self.words += struct.unpack("q", struct.pack("d", argument))
            return float
        if isinstance(argument, tuple):
            return _TupleType(type(argument), tuple(map(self.encode, argument)))
        if isinstance(argument, Workspace):
            self.words += (self.workspace_bytes, *argument.shape)
            nbytes = math.prod(argument.shape) * argument.dtype.itemsize
            self.workspace_bytes += nbytes + -nbytes % CACHE_LINE
            return _ArrayType(argument.dtype, len(argument.shape), is_workspace=True)
        raise ArgumentTypeError(f"a kernel cannot take a {type(argument).__name__} by position")

    def _tensor(self, tensor: Tensor) -> Hashable:
        shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
        if not tensor.is_cpu or not shape or (strides[-1] != 1 and shape[-1] > 1):
            raise ArgumentError("a kernel takes CPU tensors with a dense last dimension")
        if tensor.numel():
            # A storage can be shrunk, or freed, under the tensors that view it.
            reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
            if not address or needed > tensor.untyped_storage().nbytes():
                raise ArgumentError(f"a tensor of shape {list(shape)} has lost its memory")
        self.words += (address, *shape, *strides[:-1])
        return _ArrayType(tensor.dtype, len(shape), is_workspace=False)


def decode(k: Kernel, types: Hashable, address: Value) -> Any:
    """The arguments as a kernel sees them: `Array` for memory, and `Value` for numbers."""
    array = Array.dense(address, torch.int64, 1)
    return _decode(k, types, (array[index] for index in count()))


def _decode(k: Kernel, kind: Hashable, words: Iterator[Value]) -> Any:
    if kind is None:
        return None
    if kind is int:
        return next(words)
    if kind is float:
        return next(words).view(torch.float64).to(torch.float32)
    if isinstance(kind, _TupleType):
        members = [_decode(k, member, words) for member in kind.members]
        return tuple(members) if kind.kind is tuple else kind.kind(*members)
    assert isinstance(kind, _ArrayType)
    address, shape = next(words), tuple(next(words) for _ in range(kind.rank))
    if kind.is_workspace:
        return Array.dense(k.job[Job.WORKSPACE] + address, kind.dtype, *shape)
    strides: tuple[Int, ...] = (*(next(words) for _ in range(kind.rank - 1)), 1)
    return Array(Array.dense(address, kind.dtype).pointer, kind.dtype, shape, strides)
