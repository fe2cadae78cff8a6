"""Memory: arrays, the runs of lanes that index them, and variables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from llvmlite import ir

from braze.backends.cpu.language import storage
from braze.backends.cpu.language.tracing import builder
from braze.backends.cpu.language.values import (
    Int,
    Number,
    Value,
    as_value,
    call_intrinsic,
    cast,
    constant,
    llvm_type,
    mangled,
    minimum,
    where,
)

POINTER = ir.PointerType()


@dataclass(frozen=True, eq=False)
class Lanes:
    """An index for `count` consecutive elements, which load and store as one vector.

    With a `stop`, lanes from that index on read as zero and are not written.
    """

    start: Int
    count: int
    stop: "Int | None" = None

    def __add__(self, offset: Int) -> "Lanes":
        stop = None if self.stop is None else self.stop + offset
        return Lanes(self.start + offset, self.count, stop)

    @property
    def indices(self) -> Value:
        """Each lane's index, as int32."""
        return constant(range(self.count), torch.int32) + cast(self.start, torch.int32)

    @property
    def mask(self) -> Value | None:
        """Which lanes are in use, or None if all are."""
        if self.stop is None:
            return None
        used = self.stop - self.start
        if isinstance(used, int):
            flags = [lane < used for lane in range(self.count)]
            return None if all(flags) else constant(flags, torch.bool)
        return constant(range(self.count), torch.int32) < minimum(used, self.count).to(torch.int32)

    def keep(self, value: Value, otherwise: Number) -> Value:
        """`value`, with `otherwise` in the lanes that are not in use."""
        mask = self.mask
        return value if mask is None else where(mask, value, otherwise)


Index: TypeAlias = "Int | Lanes | tuple[Int | Lanes, ...]"


@dataclass(frozen=True, eq=False)
class Array:
    """Strided memory with a dense last dimension. Indexing is not checked.

    `array[i, j]` loads a scalar, or a vector if `j` is `Lanes`, and assignment stores. Half
    precision widens to float32 on load, and any value converts to the array's dtype on store.
    """

    pointer: Any
    dtype: torch.dtype
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    @staticmethod
    def dense(address: Value, dtype: torch.dtype, *shape: Int) -> "Array":
        """The contiguous array at an address held in an int64."""
        return Array(builder().inttoptr(address.ir, POINTER), dtype, (), ()).view(dtype, *shape)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.pointer, llvm_type(torch.int64)), torch.int64)

    def size(self, dimension: int) -> Value:
        return as_value(self.shape[dimension])

    def at(self, *index: Int) -> "Array":
        """The array left when the leading dimensions are fixed."""
        rank = len(index)
        return Array(self._locate(index), self.dtype, self.shape[rank:], self.strides[rank:])

    def offset(self, *index: Int) -> "Array":
        """The array of the same rank that starts at this index."""
        return replace(self, pointer=self._locate(index))

    def view(self, dtype: torch.dtype, *shape: Int) -> "Array":
        """This memory as a contiguous array. Constant sizes make the strides constants."""
        strides: list[Int] = [1] if shape else []
        for size in reversed(shape[1:]):
            strides.insert(0, size * strides[0])
        return Array(self.pointer, dtype, shape, tuple(strides))

    def __getitem__(self, index: Index) -> Value:
        pointer, count, mask = self._resolve(index)
        bits = storage.bits_dtype(self.dtype)
        if mask is None:
            loaded = builder().load(pointer, typ=llvm_type(bits, count), align=bits.itemsize)
        else:
            zeros = constant(0, bits, count)
            name = f"llvm.masked.load.{mangled(zeros)}.p0"
            loaded = call_intrinsic(name, zeros.ir.type, [pointer, mask.ir, zeros.ir])
        return storage.widen(Value(loaded, bits), self.dtype)

    def __setitem__(self, index: Index, number: Number) -> None:
        pointer, count, mask = self._resolve(index)
        bits = storage.narrow(cast(number, storage.register_dtype(self.dtype), count), self.dtype)
        if mask is None:
            builder().store(bits.ir, pointer, align=bits.dtype.itemsize)
        else:
            name = f"llvm.masked.store.{mangled(bits)}.p0"
            call_intrinsic(name, ir.VoidType(), [bits.ir, pointer, mask.ir])

    def prefetch(self, *index: Int, level: int = 1) -> None:
        """Start fetching this element's cache line into L1 or L2. Any index is safe."""
        read, locality, data = (constant(each, torch.int32).ir for each in (0, 4 - level, 1))
        call_intrinsic(
            "llvm.prefetch.p0", ir.VoidType(), [self._locate(index), read, locality, data]
        )

    def acquire(self, *index: Int) -> Value:
        """Load an integer that another thread releases, and see all that it wrote before."""
        kind, size = llvm_type(self.dtype), self.dtype.itemsize
        return Value(
            builder().load_atomic(self._locate(index), "acquire", size, typ=kind), self.dtype
        )

    def release(self, *index: Int, value: Int) -> None:
        """Store an integer for other threads to acquire."""
        stored = cast(value, self.dtype).ir
        # llvmlite's atomic store still wants a typed pointer.
        pointer = builder().inttoptr(self.offset(*index).address.ir, stored.type.as_pointer())
        builder().store_atomic(stored, pointer, "release", self.dtype.itemsize)

    def fetch_add(self, *index: Int, value: Int = 1) -> Value:
        """Add to an integer atomically, acquiring and releasing; return what it was."""
        amount = cast(value, self.dtype).ir
        return Value(
            builder().atomic_rmw("add", self._locate(index), amount, "acq_rel"), self.dtype
        )

    def _resolve(self, index: Index) -> tuple[Any, int, Value | None]:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) != len(self.shape):
            raise TypeError(f"an array of {len(self.shape)} dimensions got {len(parts)} indices")
        pointer = self._locate([each.start if isinstance(each, Lanes) else each for each in parts])
        last = parts[-1]
        return (pointer, last.count, last.mask) if isinstance(last, Lanes) else (pointer, 0, None)

    def _locate(self, index: Sequence[Int]) -> Any:
        pointer, element = self.pointer, llvm_type(storage.bits_dtype(self.dtype))
        for position, stride in zip(index, self.strides, strict=False):
            if isinstance(position, Value):
                offset: Int = position.to(torch.int64) * stride
            elif position:
                offset = position * stride
            else:
                continue
            pointer = builder().gep(pointer, [as_value(offset).ir], source_etype=element)
        return pointer


class Var:
    """A value that changes from one pass of a loop to the next. It lives in registers."""

    def __init__(self, initial: Number) -> None:
        value = as_value(initial)
        self._dtype, self._lanes = value.dtype, value.lanes
        with builder().goto_entry_block():
            self._slot = builder().alloca(value.ir.type)
        self.value = value

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, number: Number) -> None:
        builder().store(cast(number, self._dtype, self._lanes).ir, self._slot)
