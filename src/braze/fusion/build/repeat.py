"""Repeating an optimization's launches on new tensors, for a tenth of the Python."""

from collections.abc import Callable, Sequence

from torch import Tensor

from braze.fusion.frame import Frame
from braze.fusion.operation import Operation
from braze.nn import PackedTensor
from braze.runtime.graph import record
from braze.runtime.relocation import Relocatable


class Repeated:
    """Wraps `launch`, which must touch tensors through operators alone and read no value.

    Launches are recorded when the same scalars and settings come twice running.
    """

    def __init__(
        self,
        launch: Callable[[Frame], None],
        operations: Sequence[Operation],
        written: Sequence[Operation],
    ) -> None:
        self._launch, self._written = launch, written
        self._ids = [operation.id for operation in operations]
        sources = {operand.source for each in operations for operand in each.operands}
        self._sources = sorted(sources.difference(self._ids))
        # One tuple, so that another thread never sees half an update.
        self._last: tuple[object, Relocatable | None] = None, None

    def __call__(self, frame: Frame) -> None:
        key: list[object] = [frame.circumstances, *[frame.recipes[id] for id in self._ids]]
        tensors = [frame.reserve(each) for each in self._written]
        for source in self._sources:
            tensor = frame.sources[source]
            if type(tensor) is PackedTensor:
                for part in vars(tensor.packed).values():
                    (tensors if isinstance(part, Tensor) else key).append(part)
            else:
                tensors.append(tensor)

        last_key, recording = self._last
        if key != last_key:
            self._last = key, None
            self._launch(frame)
        elif recording is None:
            with record() as graph:
                self._launch(frame)
            self._last = key, Relocatable(graph, tensors)
        elif steps := recording.steps_on(tensors):
            frame.deferred += steps
        else:
            self._launch(frame)
