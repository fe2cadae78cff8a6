"""What each kind of multiplying instruction computes. `target.py` says which a processor has.

Each is a description: its types, its tile, and LLVM's name for it. With no `intrinsic` the same
arithmetic is written out in generic instructions, so that any processor can test it.
"""

from dataclasses import dataclass

import torch

from braze.backends.cpu.language import storage
from braze.backends.cpu.language.values import (
    Value,
    concat,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
)


@dataclass(frozen=True)
class ByteDot:
    """A dot product of bytes, four to each 32-bit lane, with inputs signed.

    Weights are stored plus `weight_offset`, since x86 wants one side unsigned.
    """

    intrinsic: str | None
    weight_offset: int

    @property
    def narrow(self) -> bool:
        """Whether sums are held as two int16 a lane, which the quantiser must keep in range."""
        return False

    @property
    def widening(self) -> "ByteDot":
        """The same dot product, with sums that are held as int32."""
        return self

    def step(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add four products to each lane. All three are int32 vectors, read as bytes or halves."""
        if self.intrinsic is None:
            return sums + self._products(weights, inputs, 4)
        operands = weights.view(torch.int8), inputs.view(torch.int8)
        return intrinsic(self.intrinsic, torch.int32, sums.lanes, sums, *operands).pinned()

    def total(self, sums: Value) -> Value:
        """Each lane's sum as one int32."""
        return sums

    def _products(self, weights: Value, inputs: Value, group: int) -> Value:
        weight_bytes = weights.view(torch.uint8 if self.weight_offset else torch.int8)
        products = weight_bytes.to(torch.int32) * inputs.view(torch.int8).to(torch.int32)
        while group > 1:
            products, group = products[::2] + products[1::2], group // 2
        return products


@dataclass(frozen=True)
class PairDot(ByteDot):
    """x86 before VNNI: `pmaddubsw` adds pairs of products into int16, saturating.

    Widening after every step would halve the speed, so the int16 sums run on, and wrap freely.
    """

    widen: str | None = None

    @property
    def narrow(self) -> bool:
        return True

    @property
    def widening(self) -> ByteDot:
        return _WideningDot(self.intrinsic, self.weight_offset, self)

    def step(self, sums: Value, weights: Value, inputs: Value) -> Value:
        if self.intrinsic is None:
            exact = self._products(weights, inputs, 2)
            pairs = minimum(maximum(exact, -(2**15)), 2**15 - 1).to(torch.int16)
            return (sums.view(torch.int16) + pairs).view(torch.int32)
        operands = weights.view(torch.int8), inputs.view(torch.int8)
        pairs = intrinsic(self.intrinsic, torch.int16, 2 * sums.lanes, *operands)
        return (sums.view(torch.int16) + pairs).view(torch.int32).pinned()

    def total(self, sums: Value) -> Value:
        if self.widen is None:
            return (sums >> 16) + (sums << 16 >> 16)
        ones = constant(1, torch.int16, 2 * sums.lanes)
        return intrinsic(self.widen, torch.int32, sums.lanes, sums.view(torch.int16), ones)


@dataclass(frozen=True)
class _WideningDot(ByteDot):
    """A `PairDot` that widens after every step. Pairs of products must still fit int16."""

    pairs: PairDot

    def step(self, sums: Value, weights: Value, inputs: Value) -> Value:
        pairs = self.pairs.step(constant(0, torch.int32, sums.lanes), weights, inputs)
        return (sums + self.pairs.total(pairs)).pinned()


@dataclass(frozen=True)
class ShortDot:
    """A dot product of int16 pairs, one pair to each 32-bit lane, summed in int32.

    Unless it `accumulates`, the instruction gives only the sum of the two products.
    """

    intrinsic: str | None = None
    accumulates: bool = False

    def step(self, sums: Value, a: Value, b: Value) -> Value:
        """Add two products to each lane of one register. All three are int32 vectors."""
        a, b = a.view(torch.int16), b.view(torch.int16)
        if self.intrinsic is None:
            products = a.to(torch.int32) * b.to(torch.int32)
            return sums + products[::2] + products[1::2]
        if self.accumulates:
            return intrinsic(self.intrinsic, torch.int32, sums.lanes, sums, a, b).pinned()
        return (sums + intrinsic(self.intrinsic, torch.int32, sums.lanes, a, b)).pinned()


@dataclass(frozen=True)
class Bfloat16Dot:
    """A dot product of bfloat16 pairs, one pair to each 32-bit lane, summed in float32.

    Pairs travel as int32, with the first value in the low half. Subnormal numbers may read as 0.
    """

    intrinsic: str | None

    def step(self, sums: Value, a: Value, b: Value) -> Value:
        """Add two products to each lane of one register. A scalar pair is broadcast."""
        a, b = a.broadcast(sums.lanes), b.broadcast(sums.lanes)
        if self.intrinsic is None:
            seconds = ((each & -(2**16)).view(torch.float32) for each in (a, b))
            firsts = ((each << 16).view(torch.float32) for each in (a, b))
            return fma(next(firsts), next(firsts), fma(next(seconds), next(seconds), sums))
        operands = a.view(torch.bfloat16), b.view(torch.bfloat16)
        return intrinsic(self.intrinsic, torch.float32, sums.lanes, sums, *operands)

    def pack(self, values: Value) -> Value:
        """Round float32 `values` to the nearest bfloat16, and pair lane `2j` with lane `2j + 1`."""
        if self.intrinsic is None:
            return storage.narrow(values, torch.bfloat16).view(torch.int32)
        return values.to(torch.bfloat16).view(torch.int32)

    def pair(self, firsts: Value, seconds: Value) -> Value:
        """Round two vectors as `pack` does, and pair each lane of one with that of the other."""
        lanes = firsts.lanes
        halves = self.pack(concat([firsts, seconds])).view(torch.int16)
        return halves.shuffle(n // 2 + n % 2 * lanes for n in range(2 * lanes)).view(torch.int32)
