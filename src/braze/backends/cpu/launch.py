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
    hashable and identified by their `repr`. The constant `target` overrides the setting.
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
        types = encoder.encode(values)
        key = (target, types, *constants.items())
        loaded = self._loaded.get(key)
        if loaded is None:
            if not target.runs_here():  # A packed weight names its own, and may have been pickled.
                raise DeviceError(
                    f"this processor lacks {target.name}, which a weight was packed for; "
                    "pack the original weight again"
                )
            program = self._program(target, types, constants)
            loaded = self._loaded[key] = compiler.load(program, self.function, repr(key[1:]))
        sizes = encoder.workspace_bytes, encoder.thread_bytes
        submit(Segment([Launch(self.name, loaded, encoder.words, *sizes, encoder.storages)]))

    def assembly(self, *values: object, target: Target | None = None, **constants: Hashable) -> str:
        """What a launch with these arguments compiles to."""
        types = arguments.Encoder().encode(values)
        return compiler.assembly(self._program(target or current_target(), types, constants))

    def _program(
        self, target: Target, types: Hashable, constants: dict[str, Hashable]
    ) -> compiler.Program:
        def write(parameters: Sequence[Value]) -> int:
            words, job, thread, threads = parameters
            k = Kernel(target, Array.dense(job, torch.int64, Job.CLAIMS), thread, threads)
            self.function(k, *arguments.decode(k, types, words), **constants)
            return k.scratch_bytes

        return compiler.Program(self.name, target, 4, write)


kernel = KernelFunction
