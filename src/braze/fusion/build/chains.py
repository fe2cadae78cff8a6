"""The builders for chains of elementwise operations, without and with reductions of rows."""

from collections.abc import Callable, Sequence
from functools import partial

from braze.backends.base.fused import Piece
from braze.fusion.build.base import RunBuilder
from braze.fusion.build.repeat import Repeated
from braze.fusion.build.stages import Stage, stages_of
from braze.fusion.frame import Frame, run_all_eagerly
from braze.fusion.operation import Operation
from braze.fusion.plan.protocol import Optimization
from braze.ops.fused import run_programs


class Chain(Optimization):
    """One launch for each shape of result, and another where a value must pass through memory."""

    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        stages = stages_of(operations)
        if stages is None:
            return partial(run_all_eagerly, operations)
        roots = [root for stage in stages for root in stage.roots]

        def launch(frame: Frame) -> None:
            for stage in stages:
                _launch(stage, frame)
            frame.launches = len(stages)

        return Repeated(launch, roots)


def _launch(stage: Stage, frame: Frame) -> None:
    pieces = [
        Piece(
            each.program,
            tuple(map(frame.read, each.inputs)),
            tuple([frame.scalars(operation)[slot] for operation, slot in each.scalars]),
        )
        for each in stage.pieces
    ]
    run_programs(pieces, [frame.read(out) for each in stage.pieces for out in each.outputs])


class ElementwiseBuilder(RunBuilder):
    name = "elementwise"
    optimization = Chain

    def accepts(self, operation: Operation) -> bool:
        return operation.kind in ("elementwise", "cat")

    def is_minor(self, operations: Sequence[Operation]) -> bool:
        """PyTorch runs an operation alone just as fast."""
        ids = {each.id for each in operations}
        is_chain = any(x.source in ids for each in operations for x in each.operands)
        is_composite = any("is_composite" in each.options for each in operations)
        return not (is_chain or is_composite) or super().is_minor(operations)


class ReductionBuilder(ElementwiseBuilder):
    name = "reduction"

    def accepts(self, operation: Operation) -> bool:
        return operation.kind == "reduction" or super().accepts(operation)

    @property
    def is_ready(self) -> bool:
        return super().is_ready and any(each.kind == "reduction" for each in self.taken.values())
