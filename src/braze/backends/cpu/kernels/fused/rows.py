"""The code for one row of a program."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from llvmlite import ir

from braze import expr
from braze.backends.cpu.kernels.fused.passes import Access, Pass, RowPlan
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, constant, minimum, storage
from braze.backends.cpu.language.arrays import POINTER
from braze.backends.cpu.language.tracing import builder
from braze.backends.cpu.language.values import as_value, call_intrinsic, cast, mangled
from braze.backends.cpu.lowering import OPERATORS, lower

# Each lane of a float32 sum adds this many elements, as PyTorch's does, and then moves to float64.
_SUM_DEPTH = 16
# Registers of elements in flight, to hide the latency of a long chain of steps.
_UNROLL = 4
_COMBINERS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


class Row(NamedTuple):
    """One row of a tensor, as an array of [width, 1]."""

    array: Array
    access: Access

    def load(self, i: Lanes) -> Value:
        dtype = self.array.dtype
        if self.access == Access.DENSE:
            return self.array.view(dtype, 1)[i]
        zeros = constant(0, storage.bits_dtype(dtype), i.count)
        name = f"llvm.masked.gather.{mangled(zeros)}.v{i.count}p0"
        bits = call_intrinsic(name, zeros.ir.type, [*self._places(i), zeros.ir])
        return storage.widen(Value(bits, zeros.dtype), dtype)

    def store(self, i: Lanes, value: Value) -> None:
        dtype = self.array.dtype
        if self.access == Access.DENSE:
            self.array.view(dtype, 1)[i] = value
            return
        bits = storage.narrow(cast(value, storage.register_dtype(dtype), i.count), dtype)
        name = f"llvm.masked.scatter.{mangled(bits)}.v{i.count}p0"
        call_intrinsic(name, ir.VoidType(), [bits.ir, *self._places(i)])

    def _places(self, i: Lanes) -> tuple[object, object]:
        """The address of each lane, and whether it is in use."""
        step = as_value(self.array.strides[0]) * self.array.dtype.itemsize
        addresses = self.array.at(i.start).address + constant(range(i.count), torch.int64) * step
        mask = constant(True, torch.bool, i.count) if i.stop is None else i.mask
        assert mask is not None
        return builder().inttoptr(addresses.ir, ir.VectorType(POINTER, i.count)), mask.ir


class _Total:
    """The running value of one reduction."""

    def __init__(self, k: Kernel, operator: str, dtype: torch.dtype) -> None:
        self._combine, self._dtype, self._lanes = OPERATORS[_COMBINERS[operator]], dtype, k.lanes
        if dtype.is_floating_point:
            low, high = -math.inf, math.inf
        else:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        self._identity = {"sum": 0, "amax": low, "amin": high}[operator]
        is_float_sum = operator == "sum" and dtype.is_floating_point
        self._total = Var(constant(self._identity, torch.float64 if is_float_sum else dtype))

    def open_block(self) -> None:
        self._wide = Var(constant(self._identity, self._dtype, _UNROLL * self._lanes))
        self._narrow = Var(constant(self._identity, self._dtype, self._lanes))

    def add(self, i: Lanes, value: Value) -> None:
        partial = self._narrow if i.count == self._lanes else self._wide
        partial.value = self._combine(partial.value, i.keep(value, self._identity))

    def close_block(self) -> None:
        wide, lanes = self._wide.value, self._lanes
        parts = (wide[first : first + lanes] for first in range(0, wide.lanes, lanes))
        block = reduce(self._combine, parts, self._narrow.value).fold(self._combine, lanes)[0]
        self._total.value = self._combine(self._total.value, block)

    @property
    def value(self) -> Value:
        return self._total.value.to(self._dtype)


class RowWriter:
    """Writes the passes over one row. `saved` has a row of int64 for each step that is kept."""

    def __init__(
        self,
        k: Kernel,
        plan: RowPlan,
        inputs: Sequence[Row],
        scalars: Sequence[Value],
        outputs: Sequence[Row],
        saved: Array,
    ) -> None:
        self._k, self._plan, self._steps = k, plan, plan.program.steps
        self._inputs, self._scalars, self._outputs, self._saved = inputs, scalars, outputs, saved
        self._uniform: dict[int, Value] = {}
        self._stored: dict[int, torch.dtype] = {}

    def write(self, first: Value, stop: Value) -> None:
        """Compute the columns from `first` up to `stop`: all of them, if anything is reduced."""
        for each in self._plan.passes:
            for n in each.uniform:
                self._uniform[n] = self._uniform_value(self._steps[n])
            if each.reductions:
                self._reduce(each, stop)
            elif each.stores:
                self._sweep(each, first, stop, {})
        for n, row in zip(self._plan.program.outputs, self._outputs, strict=True):
            if row.access == Access.SINGLE:
                row.array[0, 0] = self._uniform[n]

    def _uniform_value(self, step: expr.Expr) -> Value:
        if not isinstance(step, expr.Input):
            return lower(step, (), self._uniform)
        if step.index < len(self._inputs):
            return self._inputs[step.index].array[0, 0]
        return self._scalars[step.index - len(self._inputs)]

    def _reduce(self, current: Pass, width: Value) -> None:
        # The first column gives the dtypes. LLVM drops its code, which nothing uses.
        sample = self._values(current, Lanes(0, 1))
        totals = {}
        for n in current.reductions:
            step = self._steps[n]
            assert isinstance(step, expr.Reduce)
            totals[n] = _Total(self._k, step.operator, sample[expr.operands_of(step)[0]].dtype)
        block = _SUM_DEPTH * _UNROLL * self._k.lanes
        with self._k.loop(0, width, block) as first:
            for total in totals.values():
                total.open_block()
            self._sweep(current, first, minimum(first + block, width), totals)
            for total in totals.values():
                total.close_block()
        self._uniform.update({n: total.value for n, total in totals.items()})

    def _sweep(self, current: Pass, first: Value, stop: Value, totals: dict[int, _Total]) -> None:
        k, wide = self._k, _UNROLL * self._k.lanes
        whole = stop - (stop - first) % wide
        saving = [n for n in current.varying if n in self._plan.kept and n not in self._stored]
        dtypes = {}
        for start, end, lanes, limit in ((first, whole, wide, None), (whole, stop, k.lanes, stop)):
            with k.loop(start, end, lanes) as column:
                i = Lanes(column, lanes, limit)
                values = self._values(current, i)
                for n in saving:
                    dtypes[n] = values[n].dtype
                    self._saved_row(n, values[n].dtype)[Lanes(column, lanes)] = values[n]
                for number in current.stores:
                    self._outputs[number].store(i, values[self._plan.program.outputs[number]])
                for n, total in totals.items():
                    total.add(i, values[expr.operands_of(self._steps[n])[0]])
        self._stored.update(dtypes)

    def _saved_row(self, n: int, dtype: torch.dtype) -> Array:
        return self._saved.at(self._plan.kept.index(n)).view(dtype, 1)

    def _values(self, current: Pass, i: Lanes) -> dict[int, Value]:
        values = dict(self._uniform)
        for n in current.varying:
            step = self._steps[n]
            if n in self._stored:
                values[n] = self._saved_row(n, self._stored[n])[Lanes(i.start, i.count)]
            elif isinstance(step, expr.Input):
                values[n] = self._inputs[step.index].load(i)
            else:
                values[n] = lower(step, (), values)
        return values
