"""From a Python function to machine code in this process, by way of the kernel cache."""

import hashlib
import inspect
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite import ir

from braze.backends.cpu.language.tracing import Trace, tracing
from braze.backends.cpu.language.values import Value, constant, llvm_type
from braze.backends.cpu.target import Target
from braze.runtime.cache import kernel_cache, source_digest
from braze.runtime.compiles import check_budget, note_compile
from braze.runtime.processor import processor
from braze.system.native import HAS_JIT_LINK
from braze.system.processes import at_fork

_ENTRY = "braze_kernel"
_HEADER = struct.Struct("<q")
# Everything that can change what a kernel compiles to, beyond its own file.
_SOURCE_PACKAGES = ("backends/cpu", "backends/base", "expr")


class Program(NamedTuple):
    """A function of int64 parameters. `write` emits its body and returns the scratch it needs."""

    name: str
    target: Target
    parameters: int
    write: Callable[[Sequence[Value]], int]
    is_quick: bool = False  # Take the few passes that tidy the code, and skip those on loops.


class Loaded(NamedTuple):
    """Machine code, which stays loaded for as long as `library` is held."""

    address: int
    scratch_bytes: int
    library: Any


def load(program: Program, origin: Callable[..., object], variant: str) -> Loaded:
    """Load `program`, compiling it only if the cache has no code for this `variant` of `origin`."""
    key = "\n".join((toolchain(), _source(origin), repr(program.target), program.name, variant))
    with _jit.lock:
        payload = kernel_cache().get(key)
        if payload is None:
            check_budget()
            start = time.perf_counter()
            payload = compiled(program)
            note_compile(program.name, time.perf_counter() - start)
            kernel_cache().put(key, payload, "kernel", program.name)
        library = _jit.link(payload[_HEADER.size :])
    return Loaded(library[_ENTRY], _HEADER.unpack_from(payload)[0], library)


def compiled(program: Program) -> bytes:
    """The size of the program's scratch, and then its object file, for any target."""
    with _jit.lock:
        module, scratch_bytes = _optimized(program)
        return _HEADER.pack(scratch_bytes) + bytes(_machine(program.target).emit_object(module))


def assembly(program: Program) -> str:
    """The program's assembly, for any target, whether or not it runs here."""
    with _jit.lock:
        return str(_machine(program.target).emit_assembly(_optimized(program)[0]))


def _optimized(program: Program) -> tuple[Any, int]:
    target, machine = program.target, _machine(program.target)
    module = ir.Module(program.name)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    word = llvm_type(torch.int64)
    signature = ir.FunctionType(llvm_type(torch.int32), [word] * program.parameters)
    function = ir.Function(module, signature, _ENTRY)
    function.attributes.add("nounwind")
    # The entry block holds the variables' slots and nothing else.
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    with tracing(Trace(builder, target.converts_float16, target.register_class)):
        scratch_bytes = program.write([Value(each, torch.int64) for each in function.args])
    builder.ret(constant(0, torch.int32).ir)

    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    # Kernels are vectorised and unrolled by hand, so LLVM has only to tidy them.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    (_quick_passes() if program.is_quick else passes.getModulePassManager()).run(parsed, passes)
    return parsed, scratch_bytes


def _quick_passes() -> Any:
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    manager.add_loop_rotate_pass()
    manager.add_simplify_cfg_pass()
    return manager


@cache
def _machine(target: Target) -> Any:
    _initialize()
    triple = llvm.get_process_triple()
    if target.machine != processor().architecture:
        triple = f"{target.machine}-unknown-linux-gnu"
    return llvm.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        # The small model needs code and constants within 2 GiB. JITLink maps an object in one
        # piece, while the older linker maps each section wherever there is room.
        codemodel="small" if HAS_JIT_LINK else "large",
    )


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def toolchain() -> str:
    """Identifies LLVM and Braze's kernel source, for cache keys."""
    versions = llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple()
    return f"{versions} {source_digest(*_SOURCE_PACKAGES)}"


@cache
def _source(function: Callable[..., object]) -> str:
    """Identifies a kernel's text. One with no file, as at a prompt, is never taken from disk."""
    with suppress(OSError, TypeError):
        text = Path(inspect.getfile(function)).read_bytes()
        line = function.__code__.co_firstlineno
        return f"{function.__qualname__} {line} {hashlib.sha256(text).hexdigest()}"
    return os.urandom(16).hex()


class _Jit:
    """The process's linker, and the lock that LLVM's shared context needs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._linker: Any = None
        self._libraries = 0

    def link(self, object_code: bytes) -> Any:
        if self._linker is None:
            _initialize()
            self._linker = llvm.create_lljit_compiler(
                use_jit_link=HAS_JIT_LINK, suppress_errors=True
            )
        self._libraries += 1
        library = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        return library.export_symbol(_ENTRY).link(self._linker, f"kernel{self._libraries}")


_jit = _Jit()
# A child must not inherit LLVM in the middle of a compile.
at_fork(
    before=_jit.lock.acquire, after_in_parent=_jit.lock.release, after_in_child=_jit.lock.release
)
