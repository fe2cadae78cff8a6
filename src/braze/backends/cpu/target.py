"""The one place that knows instruction sets. Tile shapes and weight layouts follow from it."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from llvmlite import ir

from braze import settings
from braze.backends.cpu.language.values import (
    Value,
    call_intrinsic,
    constant,
    intrinsic,
    maximum,
    minimum,
    where,
)
from braze.errors import SettingError, warn_once
from braze.runtime.processor import processor


@dataclass(frozen=True)
class ByteDot:
    """A dot product of bytes, four to each 32-bit lane, with inputs signed.

    Weights are stored plus `weight_offset`, since x86 wants one side unsigned. With no `intrinsic`
    the same arithmetic is written out, for any processor.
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
class Target:
    """An instruction set to compile for. `lanes` float32 values fill each of its `registers`."""

    name: str
    architecture: str | None  # None is whatever the host has.
    features: tuple[str, ...]
    lanes: int
    registers: int
    dot: ByteDot
    byte_lookup: str | None

    def __hash__(self) -> int:
        return hash(self.name)  # Hashed at every launch.

    @property
    def tile_vectors(self) -> int:
        """A matmul tile's width. Its sums, one row of weights and an input fill the registers."""
        return self.registers // 8

    @property
    def tile_rows(self) -> int:
        return (self.registers - self.tile_vectors - 2) // self.tile_vectors

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.machine == "aarch64"

    @cached_property
    def machine(self) -> str:
        return self.architecture or processor().architecture

    @property
    def register_class(self) -> str | None:
        """How inline assembly asks for a vector register."""
        return {"x86_64": "v", "aarch64": "w"}.get(self.machine)

    def runs_here(self) -> bool:
        host = processor()
        return self.machine == host.architecture and host.features.issuperset(self.features)

    def emulated(self) -> "Target":
        """The same layouts, tiles and arithmetic in generic instructions, to test them anywhere."""
        host = probed_target()
        return replace(
            self,
            name=f"{self.name} (emulated)",
            architecture=host.architecture,
            features=host.features,
            dot=type(self.dot)(None, self.dot.weight_offset),
            byte_lookup=None,
        )

    def lookup(self, table: tuple[int, ...], codes: Value) -> Value:
        """Replace each byte of a register, from 0 to 15, by that entry of `table`."""
        if self.byte_lookup is not None:
            entries = constant(table * (codes.lanes // 16), codes.dtype)
            return intrinsic(self.byte_lookup, codes.dtype, codes.lanes, entries, codes)
        choices = [constant(entry, codes.dtype, codes.lanes) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = codes & bit != 0
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [where(is_set, odd, even) for even, odd in pairs]
        return choices[0]

    def pause(self) -> None:
        """Tell the processor that this thread is only waiting."""
        if self.machine == "x86_64":
            call_intrinsic("llvm.x86.sse2.pause", ir.VoidType(), [])
        elif self.machine == "aarch64":
            call_intrinsic("llvm.aarch64.hint", ir.VoidType(), [constant(1, torch.int32).ir])


_AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    features=("avx2", "fma", "f16c"),
    lanes=8,
    registers=16,
    dot=PairDot("llvm.x86.avx2.pmadd.ub.sw", 128, widen="llvm.x86.avx2.pmadd.wd"),
    byte_lookup="llvm.x86.avx2.pshuf.b",
)
_AVX2_VNNI = replace(
    _AVX2,
    name="avx2-vnni",
    features=(*_AVX2.features, "avxvnni"),
    dot=ByteDot("llvm.x86.avx512.vpdpbusd.256", 128),
)
_AVX512 = Target(
    name="avx512",
    architecture="x86_64",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    lanes=16,
    registers=32,
    dot=PairDot("llvm.x86.avx512.pmaddubs.w.512", 128, widen="llvm.x86.avx512.pmaddw.d.512"),
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512-vnni",
    features=(*_AVX512.features, "avx512vnni"),
    dot=ByteDot("llvm.x86.avx512.vpdpbusd.512", 128),
)
_NEON = Target(
    name="neon",
    architecture="aarch64",
    features=("neon", "dotprod"),
    lanes=4,
    registers=32,
    dot=ByteDot("llvm.aarch64.neon.sdot.v4i32.v16i8", 0),
    byte_lookup="llvm.aarch64.neon.tbl1.v16i8",
)
_GENERIC = Target(
    "generic", None, (), lanes=4, registers=16, dot=ByteDot(None, 0), byte_lookup=None
)

TARGETS = {each.name: each for each in (_AVX512_VNNI, _AVX512, _AVX2_VNNI, _AVX2, _NEON, _GENERIC)}
"""Every target, the fastest first."""


@cache
def probed_target() -> Target:
    """The fastest target that this processor runs."""
    return next(target for target in TARGETS.values() if target.runs_here())


def current_target() -> Target:
    """The target that the settings ask for."""
    return _named(settings.current().cpu_target)


@cache
def _named(name: str) -> Target:
    if name == "auto":
        if probed_target() is _GENERIC:
            warn_once("this processor has neither AVX2 nor NEON's dot product, so kernels are slow")
        return probed_target()
    if not TARGETS[name].runs_here():
        present = ", ".join(each.name for each in TARGETS.values() if each.runs_here())
        raise SettingError(
            f"BRAZE_CPU_TARGET is {name!r}, which this processor lacks; it runs {present}"
        )
    return TARGETS[name]
