"""The one place that knows instruction sets. Tile shapes and weight layouts follow from it."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch
from llvmlite import ir

from braze import settings
from braze.backends.cpu.instructions import Bfloat16Dot, ByteDot, PairDot, ShortDot
from braze.backends.cpu.language.values import Value, call_intrinsic, constant, intrinsic, where
from braze.backends.cpu.matrix_units import Amx, MatrixUnit, Smmla
from braze.errors import SettingError, warn_once
from braze.runtime.processor import processor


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
    matrix_unit: MatrixUnit | None = None
    bfloat16_dot: Bfloat16Dot | None = None
    short_dot: ShortDot = field(default_factory=ShortDot)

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

    @property
    def masks_loads(self) -> bool:
        """Whether a load of some lanes is one instruction, and not a branch for each lane."""
        return "avx2" in self.features

    @cached_property
    def machine(self) -> str:
        return self.architecture or processor().architecture

    @property
    def register_class(self) -> str | None:
        """How inline assembly asks for a vector register."""
        return {"x86_64": "v", "aarch64": "w"}.get(self.machine)

    def runs_here(self) -> bool:
        host = processor()
        if self.machine != host.architecture or not host.features.issuperset(self.features):
            return False
        return self.matrix_unit is None or self.matrix_unit.is_permitted()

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
            matrix_unit=self.matrix_unit and replace(self.matrix_unit, is_native=False),
            bfloat16_dot=self.bfloat16_dot and Bfloat16Dot(None),
            short_dot=ShortDot(),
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
            # Most cores take `yield` for a no-op, and spins are counted as if each took some time.
            call_intrinsic("llvm.aarch64.isb", ir.VoidType(), [constant(15, torch.int32).ir])


_AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    features=("avx2", "fma", "f16c"),
    lanes=8,
    registers=16,
    dot=PairDot("llvm.x86.avx2.pmadd.ub.sw", 128, widen="llvm.x86.avx2.pmadd.wd"),
    byte_lookup="llvm.x86.avx2.pshuf.b",
    short_dot=ShortDot("llvm.x86.avx2.pmadd.wd"),
)
_AVX2_VNNI = replace(
    _AVX2,
    name="avx2-vnni",
    features=(*_AVX2.features, "avxvnni"),
    dot=ByteDot("llvm.x86.avx512.vpdpbusd.256", 128),
    short_dot=ShortDot("llvm.x86.avx512.vpdpwssd.256", accumulates=True),
)
_AVX512 = Target(
    name="avx512",
    architecture="x86_64",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    lanes=16,
    registers=32,
    dot=PairDot("llvm.x86.avx512.pmaddubs.w.512", 128, widen="llvm.x86.avx512.pmaddw.d.512"),
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
    short_dot=ShortDot("llvm.x86.avx512.pmaddw.d.512"),
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512-vnni",
    features=(*_AVX512.features, "avx512vnni"),
    dot=ByteDot("llvm.x86.avx512.vpdpbusd.512", 128),
    short_dot=ShortDot("llvm.x86.avx512.vpdpwssd.512", accumulates=True),
)
_AVX512_BF16 = replace(
    _AVX512_VNNI,
    name="avx512-bf16",
    features=(*_AVX512_VNNI.features, "avx512bf16"),
    bfloat16_dot=Bfloat16Dot("llvm.x86.avx512bf16.dpbf16ps.512"),
)
_AMX = replace(
    _AVX512_VNNI,
    name="amx",
    features=(*_AVX512_VNNI.features, "amx-tile", "amx-int8"),
    matrix_unit=Amx(),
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
_NEON_I8MM = replace(
    _NEON,
    name="neon-i8mm",
    features=(*_NEON.features, "i8mm", "bf16"),
    matrix_unit=Smmla(),
    bfloat16_dot=Bfloat16Dot("llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
)
_GENERIC = Target(
    "generic", None, (), lanes=4, registers=16, dot=ByteDot(None, 0), byte_lookup=None
)

_X86 = _AMX, _AVX512_BF16, _AVX512_VNNI, _AVX512, _AVX2_VNNI, _AVX2
TARGETS = {each.name: each for each in (*_X86, _NEON_I8MM, _NEON, _GENERIC)}
"""Every target, the fastest first."""


@cache
def probed_target() -> Target:
    """The fastest target that this processor runs. AMX has never run, and could crash."""
    return next(each for each in TARGETS.values() if each is not _AMX and each.runs_here())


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
