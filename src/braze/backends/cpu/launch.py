"""The `@kernel` decorator: calling a kernel specialises it, loads it and submits it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Concatenate

import torch

from braze.backends.cpu import arguments, compiler
from braze.backends.cpu.language import Array, Kernel, Value
from braze.backends.cpu.language.job import Job
from braze.backends.cpu.target import Target, current_target
from braze.backends.cpu.team import Launch, Segment
from braze.errors import DeviceError
from braze.runtime.graph import submit


class KernelFunction:
    """A function `(k, *arguments, **constants)`, launched as `function(*arguments, **constants)`.

    Arguments are read at run time: tensors, workspaces, numbers, None and tuples of those. Code is
    compiled for each combination of their dtypes and ranks, and of the constants, which must be
    hashable and identified by their `repr`. The constant `target` overrides the setting. With the
    constant `quick=True`, compiling takes half the time, but no load leaves a loop by itself.
    """

    def __init__(self, function: Callable[Concatenate[Kernel, ...], None]) -> None:
        self.function = function
        self.name = function.__name__
        self._loaded: dict[Hashable, compiler.Loaded] = {}

    def __call__(
        self, *values: object, target: Target | None = None, **constants: Hashable
    ) -> None:
        target = target or current_target()
        encoder = arguments.Encoder()
        loaded = self._load(target, encoder.encode(values), constants)
        if values and isinstance(callee := values[-1], arguments.Subroutine):
            place = len(encoder.words)
            encoder.words.append(0)
            types = encoder.encode(callee.values)
            code = callee.function._load(target, types, callee.constants, callee.parameters)
            encoder.words[place] = code.address
        sizes = encoder.workspace_bytes, encoder.thread_bytes
        submit(Segment([Launch(self.name, loaded, encoder.words, *sizes, encoder.storages)]))

    def bind(self, parameters: int, *values: object, **constants: Hashable) -> arguments.Subroutine:
        """The function as another kernel's last argument, for that kernel to call.

        It receives the call's `parameters` int64 values before `values`, and has no scratch.
        """
        return arguments.Subroutine(self, parameters, values, constants)

    def assembly(self, *values: object, target: Target | None = None, **constants: Hashable) -> str:
        """What a launch with these arguments compiles to."""
        target, encode = target or current_target(), arguments.Encoder().encode
        programs = [self._program(target, encode(values), constants, 0)]
        if values and isinstance(callee := values[-1], arguments.Subroutine):
            details = encode(callee.values), callee.constants, callee.parameters
            programs.append(callee.function._program(target, *details))
        return "".join(map(compiler.assembly, programs))

    def _load(
        self, target: Target, types: Hashable, constants: dict[str, Hashable], passed: int = 0
    ) -> compiler.Loaded:
        key = (target, types, passed, *constants.items())
        loaded = self._loaded.get(key)
        if loaded is None:
            if not target.runs_here():  # A packed weight names its own, and may have been pickled.
                raise DeviceError(
                    f"this processor lacks {target.name}, which a weight was packed for; "
                    "pack the original weight again"
                )
            program = self._program(target, types, constants, passed)
            # If two threads race, both keep the first, since a caller holds only its address.
            loaded = compiler.load(program, self.function, repr(key[1:]))
            loaded = self._loaded.setdefault(key, loaded)
        return loaded

    def _program(
        self, target: Target, types: Hashable, constants: dict[str, Hashable], passed: int
    ) -> compiler.Program:
        constants = dict(constants)
        is_quick = bool(constants.pop("quick", False))

        def write(parameters: Sequence[Value]) -> int:
            words, job, thread, threads, *given = parameters
            k = Kernel(target, Array.dense(job, torch.int64, Job.CLAIMS), thread, threads)
            self.function(k, *given, *arguments.decode(k, types, words), **constants)
            assert not (passed and k.scratch_bytes), "the scratch is the caller's"
            return k.scratch_bytes

        return compiler.Program(self.name, target, 4 + passed, write, is_quick)


kernel = KernelFunction
