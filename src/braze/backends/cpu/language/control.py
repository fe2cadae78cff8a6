"""Loops, branches and reductions within one thread."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from llvmlite import ir

from braze.backends.cpu.language.arrays import Lanes, Var
from braze.backends.cpu.language.tracing import builder
from braze.backends.cpu.language.values import Int, Value, cast, constant, maximum

# A reduction keeps this many vectors going, to hide the latency of each addition.
_CHAINS = 4


class Control:
    """The control flow of a kernel. `lanes` is how many float32 values fill a register."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition():`."""
        test, body, done = (builder().append_basic_block() for _ in range(3))
        builder().branch(test)
        builder().position_at_end(test)
        builder().cbranch(condition().ir, body, done)
        builder().position_at_end(body)
        yield
        builder().branch(test)
        builder().position_at_end(done)

    @contextmanager
    def loop(self, first: Int, stop: "Int | None" = None, step: Int = 1) -> Iterator[Value]:
        """`for i in range(...)`, counting up in int64."""
        start, end = (0, first) if stop is None else (first, stop)
        counter = Var(cast(start, torch.int64))
        with self.repeat(lambda: counter.value < end):
            yield counter.value
            counter.value += step

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """`if condition:`, for a scalar."""
        with builder().if_then(condition.ir):
            yield

    def vectors(self, stop: Int, lanes: int | None = None) -> Iterator[Lanes]:
        """Cover `range(stop)` with vectors, as `for i in k.vectors(width):`.

        The Python body runs up to twice: to write the loop over whole vectors, and the tail.
        """
        lanes = lanes or self.lanes
        whole = stop - stop % lanes
        if isinstance(whole, Value) or whole > lanes:
            with self.loop(0, whole, lanes) as start:
                yield Lanes(start, lanes)
        elif whole:
            yield Lanes(0, lanes)
        if isinstance(stop, Value):
            with self.when(whole < stop):
                yield Lanes(whole, lanes, stop)
        elif stop % lanes:
            yield Lanes(whole, lanes, stop)

    def reduce(
        self,
        stop: Int,
        term: Callable[[Lanes], Value],
        combine: Callable[[Value, Value], Value],
        identity: Value,
    ) -> Value:
        """Combine `term(i)` over `range(stop)` into a scalar, in an order that never varies."""
        lanes = _CHAINS * self.lanes
        partial = Var(identity.broadcast(lanes))
        for i in self.vectors(stop, lanes):
            partial.value = combine(partial.value, i.keep(term(i), identity))
        return partial.value.fold(combine, lanes)[0]

    def sum(self, stop: Int, term: Callable[[Lanes], Value]) -> Value:
        """The float32 sum of `term(i)`."""
        return self.reduce(stop, term, Value.__add__, constant(0, torch.float32))

    def max(self, stop: Int, term: Callable[[Lanes], Value]) -> Value:
        """The largest float32 `term(i)` that is not NaN."""
        return self.reduce(stop, term, maximum, constant(-math.inf, torch.float32))

    def call(self, address: Value, *arguments: Value) -> Value:
        """Call the C function at `address` with integers and addresses; return its int32."""
        signature = ir.FunctionType(ir.IntType(32), [each.ir.type for each in arguments])
        function = builder().inttoptr(address.ir, signature.as_pointer())
        return Value(builder().call(function, [each.ir for each in arguments]), torch.int32)
