"""Launches that can be recorded once, and replayed on other tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from braze.fusion.frame import Frame
from braze.fusion.operation import Operation


@dataclass(frozen=True)
class Repeated:
    """`launch` must touch tensors through operators alone, and read no value.

    It fills the results of `written`. Any other tensor that it makes must be a constant, or in
    `frame.scratches`. If it `may_fault`, a kernel checks what it assumes of values, and raises an
    `ArgumentError` that `launch` handles. Once that has happened, it is no longer replayed.
    """

    launch: Callable[[Frame], None]
    written: Sequence[Operation]
    may_fault: bool = False

    def __call__(self, frame: Frame) -> None:
        for operation in self.written:
            frame.output(operation)
        self.launch(frame)
