"""Values in registers: scalars and vectors, with Python's operators.

Python numbers and scalars broadcast to vectors, and mixed dtypes promote as in PyTorch. A vector
may have any number of lanes; LLVM splits it over registers. Integers wrap, and `//` and `%` round
toward zero. Floats follow IEEE 754: nothing is reordered or fused unless the kernel says so.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NoReturn, TypeAlias

import torch
from llvmlite import ir

from braze.backends.cpu.language.tracing import builder, current

Number: TypeAlias = "Value | float"
Int: TypeAlias = "Value | int"


class _BfloatType(ir.Type):  # type: ignore[misc]
    """llvmlite lacks it. Only instructions that read or write bfloat16 take it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)

    def _to_string(self) -> str:
        return "bfloat"


class _Splat(ir.Constant):  # type: ignore[misc]
    """One number in every lane. llvmlite would print it once for each, for LLVM to parse again."""

    def __init__(self, kind: Any, scalar: Any) -> None:
        self.type, self.constant = kind, scalar

    def get_reference(self) -> str:
        return f"splat ({self.constant})"


_FLOAT_TYPES = {
    torch.bfloat16: _BfloatType(),
    torch.float16: ir.HalfType(),
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}


@cache
def llvm_type(dtype: torch.dtype, lanes: int = 0) -> Any:
    """The IR type of `lanes` values of `dtype`; 0 lanes is a scalar."""
    bits = 1 if dtype == torch.bool else 8 * dtype.itemsize
    scalar = _FLOAT_TYPES[dtype] if dtype.is_floating_point else ir.IntType(bits)
    return ir.VectorType(scalar, lanes) if lanes else scalar


def _arithmetic(on_floats: str | None, on_ints: str | None, on_unsigned: str | None = None) -> Any:
    """A Python operator and its reflection, from the names of their instructions."""

    def apply(left: Number, right: Number) -> "Value":
        a, b = unify(left, right)
        name = on_ints if a.dtype.is_signed else on_unsigned or on_ints
        name = on_floats if a.dtype.is_floating_point else name
        if name is None:
            raise TypeError(f"{on_floats or on_ints} does not apply to {a.dtype}")
        return Value(getattr(builder(), name)(a.ir, b.ir), a.dtype)

    return apply, lambda right, left: apply(left, right)


def _comparison(symbol: str) -> Any:
    def compare(left: Number, right: Number) -> "Value":
        a, b = unify(left, right)
        if a.dtype.is_floating_point:
            emit = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            emit = builder().icmp_signed if a.dtype.is_signed else builder().icmp_unsigned
        return Value(emit(symbol, a.ir, b.ir), torch.bool)

    return compare


_Operator: TypeAlias = "Callable[[Value, Number], Value]"


class Value:
    """A scalar or a vector that the kernel will compute."""

    __add__: _Operator
    __radd__: _Operator
    __sub__: _Operator
    __rsub__: _Operator
    __mul__: _Operator
    __rmul__: _Operator
    __truediv__: _Operator
    __rtruediv__: _Operator
    __floordiv__: _Operator
    __rfloordiv__: _Operator
    __mod__: _Operator
    __rmod__: _Operator
    __and__: _Operator
    __rand__: _Operator
    __or__: _Operator
    __ror__: _Operator
    __xor__: _Operator
    __rxor__: _Operator
    __lshift__: _Operator
    __rlshift__: _Operator
    __rshift__: _Operator
    __rrshift__: _Operator
    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None)
    __floordiv__, __rfloordiv__ = _arithmetic(None, "sdiv", "udiv")
    __mod__, __rmod__ = _arithmetic(None, "srem", "urem")
    __and__, __rand__ = _arithmetic(None, "and_")
    __or__, __ror__ = _arithmetic(None, "or_")
    __xor__, __rxor__ = _arithmetic(None, "xor")
    __lshift__, __rlshift__ = _arithmetic(None, "shl")
    __rshift__, __rrshift__ = _arithmetic(None, "ashr", "lshr")
    __hash__ = None  # type: ignore[assignment]
    __lt__: _Operator = _comparison("<")
    __le__: _Operator = _comparison("<=")
    __gt__: _Operator = _comparison(">")
    __ge__: _Operator = _comparison(">=")
    __eq__: _Operator = _comparison("==")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("!=")  # type: ignore[assignment]

    def __init__(self, value: Any, dtype: torch.dtype) -> None:
        self.ir = value
        self.dtype = dtype
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is unknown while it is written: use k.when or where")

    def __neg__(self) -> "Value":
        emit = builder().fneg if self.dtype.is_floating_point else builder().neg
        return Value(emit(self.ir), self.dtype)

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype == torch.bool else -1)

    def __abs__(self) -> "Value":
        return self._unary("fabs") if self.dtype.is_floating_point else maximum(self, -self)

    def is_nan(self) -> "Value":
        return Value(builder().fcmp_unordered("uno", self.ir, self.ir), torch.bool)

    def sqrt(self) -> "Value":
        return self._unary("sqrt")

    def _unary(self, name: str) -> "Value":
        return intrinsic(f"llvm.{name}.{mangled(self)}", self.dtype, self.lanes, self)

    def to(self, dtype: torch.dtype) -> "Value":
        """Convert. Floats become integers by rounding toward zero."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self != 0
        wider = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        if self.dtype.is_floating_point and dtype.is_floating_point:
            name = "fpext" if wider else "fptrunc"
        elif self.dtype.is_floating_point:
            name = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_floating_point:
            name = "sitofp" if self.dtype.is_signed else "uitofp"
        elif wider:
            name = "sext" if self.dtype.is_signed else "zext"
        else:
            name = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return Value(getattr(builder(), name)(self.ir, llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: torch.dtype) -> "Value":
        """The same bits as another dtype, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(builder().bitcast(self.ir, llvm_type(dtype, lanes)), dtype)

    def broadcast(self, lanes: int) -> "Value":
        """A scalar in each of `lanes` lanes. A vector must have that many already."""
        if self.lanes == lanes:
            return self
        if self.lanes:
            raise TypeError(f"vectors of {self.lanes} and {lanes} lanes do not combine")
        return concat([self]).shuffle([0] * lanes)

    def __getitem__(self, lanes: int | slice) -> "Value":
        """One lane as a scalar, or a slice of lanes as a vector."""
        if isinstance(lanes, slice):
            return self.shuffle(range(self.lanes)[lanes])
        index = constant(range(self.lanes)[lanes], torch.int32)
        return Value(builder().extract_element(self.ir, index.ir), self.dtype)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Pick lanes by number. Those of `other` are numbered on from this vector's."""
        picks = constant(list(lanes), torch.int32)
        second = ir.Constant(self.ir.type, ir.Undefined) if other is None else other.ir
        return Value(builder().shuffle_vector(self.ir, second, picks.ir), self.dtype)

    def halves(self, group: int) -> tuple["Value", "Value"]:
        """The first halves of each run of `group` lanes, and the second halves."""
        firsts = [lane for lane in range(self.lanes) if lane % group < group // 2]
        return self.shuffle(firsts), self.shuffle(lane + group // 2 for lane in firsts)

    def fold(self, combine: Callable[["Value", "Value"], "Value"], group: int) -> "Value":
        """Combine each run of `group` lanes, a power of two, into one lane, in a fixed order."""
        return self if group == 1 else combine(*self.halves(group)).fold(combine, group // 2)

    def sum(self) -> "Value":
        return self.fold(Value.__add__, self.lanes)[0]

    def max(self) -> "Value":
        return self.fold(maximum, self.lanes)[0]

    def min(self) -> "Value":
        return self.fold(minimum, self.lanes)[0]

    def pinned(self) -> "Value":
        """This vector, which must fill one register, computed here and not later.

        LLVM reorders chains of integer additions, and then spills a tile's accumulators.
        """
        register = current().register_class
        if register is None:
            return self
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return Value(builder().asm(signature, "", f"={register},0", [self.ir], True), self.dtype)


def constant(number: float | Sequence[float], dtype: torch.dtype, lanes: int = 0) -> Value:
    """A number, in `lanes` lanes if any are asked for; or a vector of the given numbers."""
    # Floats go by their spelling, since 0.0 == -0.0.
    spell: Any = (lambda each: float(each).hex()) if dtype.is_floating_point else int
    if isinstance(number, Sequence):
        return _constant(tuple(map(spell, number)), dtype, len(number))
    return _constant((spell(number),), dtype, lanes)


@lru_cache(maxsize=4096)
def _constant(keys: tuple[int | str, ...], dtype: torch.dtype, lanes: int) -> Value:
    """Cached, because building and printing wide constants is a large part of compile time."""
    numbers = [float.fromhex(key) if isinstance(key, str) else key for key in keys]
    kind = llvm_type(dtype, lanes)
    if len(keys) < lanes:
        return Value(_Splat(kind, llvm_type(dtype)(numbers[0])), dtype)
    return Value(kind(numbers if lanes else numbers[0]), dtype)


def as_value(number: Number) -> Value:
    """A Python number as a bool, int64 or float32 constant."""
    if isinstance(number, Value):
        return number
    if isinstance(number, int):
        return constant(number, torch.bool if isinstance(number, bool) else torch.int64)
    return constant(number, torch.float32)


def cast(number: Number, dtype: torch.dtype, lanes: int = 0) -> Value:
    """Any number or value as `lanes` lanes of `dtype`."""
    if isinstance(number, Value):
        return number.to(dtype).broadcast(lanes)
    return constant(number, dtype, lanes)


def unify(*numbers: Number) -> list[Value]:
    """The operands in one dtype and number of lanes. Python numbers adapt to the values."""
    values = [each for each in numbers if isinstance(each, Value)] or [*map(as_value, numbers)]
    dtype = reduce(torch.promote_types, (value.dtype for value in values))
    if not dtype.is_floating_point and any(isinstance(each, float) for each in numbers):
        dtype = torch.float32
    lanes = max(value.lanes for value in values)
    return [cast(number, dtype, lanes) for number in numbers]


def mangled(value: Value) -> str:
    """The suffix that names the type of `value` in an overloaded intrinsic."""
    scalar = f"{'f' if value.dtype.is_floating_point else 'i'}{8 * value.dtype.itemsize}"
    return f"v{value.lanes}{scalar}" if value.lanes else scalar


def call_intrinsic(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """Call an LLVM intrinsic on IR values, declaring it on first use."""
    module = builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(result, [each.type for each in arguments]), name)
    return builder().call(module.globals[name], arguments)


def intrinsic(name: str, dtype: torch.dtype, lanes: int, *arguments: Value) -> Value:
    """Call an LLVM intrinsic that returns `lanes` lanes of `dtype`."""
    operands = [argument.ir for argument in arguments]
    return Value(call_intrinsic(name, llvm_type(dtype, lanes), operands), dtype)


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    a, b = unify(if_true, if_false)
    lanes = condition.lanes or a.lanes
    return Value(
        builder().select(condition.ir, a.broadcast(lanes).ir, b.broadcast(lanes).ir), a.dtype
    )


def maximum(a: Number, b: Number) -> Value:
    """The larger; `a` if either is NaN, which makes it one instruction."""
    first, second = unify(a, b)
    return where(second > first, second, first)


def minimum(a: Number, b: Number) -> Value:
    """The smaller; `a` if either is NaN."""
    first, second = unify(a, b)
    return where(second < first, second, first)


def fma(a: Number, b: Number, c: Number) -> Value:
    """`a * b + c`, rounded once on processors that can."""
    values = unify(a, b, c)
    return intrinsic(
        f"llvm.fmuladd.{mangled(values[0])}", values[0].dtype, values[0].lanes, *values
    )


def concat(parts: Sequence[Value]) -> Value:
    """One vector from scalars, or from a power of two of equal vectors."""
    if not parts[0].lanes:
        vector = ir.Constant(llvm_type(parts[0].dtype, len(parts)), ir.Undefined)
        for lane, part in enumerate(parts):
            vector = builder().insert_element(vector, part.ir, constant(lane, torch.int32).ir)
        return Value(vector, parts[0].dtype)
    if len(parts) == 1:
        return parts[0]
    first, second = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors, by swapping ever smaller off-diagonal blocks."""
    size, result = len(rows), list(rows)
    block = size // 2
    while block:
        upper = [lane - block + size if lane & block else lane for lane in range(size)]
        lower = [lane + block for lane in upper]
        for row in (row for row in range(size) if not row & block):
            a, b = result[row], result[row + block]
            result[row], result[row + block] = a.shuffle(upper, b), a.shuffle(lower, b)
        block //= 2
    return result
