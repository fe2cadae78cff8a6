"""Dividing a chain into launches, and a launch into pieces that each have one program."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from braze.fusion.build.lowering import Cut, Lowered, Lowering, Split
from braze.fusion.layout import Index, Layout, window_on
from braze.fusion.operation import Operand, Operation

_MOST_PIECES = 16


class Domain(NamedTuple):
    """The positions that a launch visits, and the axes among them that it reduces."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]


class Stage(NamedTuple):
    """One launch, which writes the results of `roots`."""

    roots: list[Operation]
    pieces: list[Lowered]


def stages_of(operations: Sequence[Operation]) -> list[Stage] | None:
    """Inline all that can be. The rest is cut: written by one launch for the next to read."""
    cuts: set[int] = set()
    while True:
        try:
            return list(_stages(operations, cuts))
        except Cut as cut:
            if cuts >= cut.ids:
                return None
            cuts |= cut.ids


def _stages(operations: Sequence[Operation], cuts: set[int]) -> Iterator[Stage]:
    inlined = {operation.id: operation for operation in operations}
    roots: list[Operation] = []
    domain = Domain((), ())

    def finish() -> Stage:
        whole = [Index(0, _unit(axis, len(domain.shape))) for axis in range(len(domain.shape))]
        outputs = [Operand(root.id, _window(root, domain, whole)) for root in roots]
        stage = Stage(roots.copy(), _pieces(inlined, domain, outputs))
        while roots:
            del inlined[roots.pop().id]
        return stage

    for root in operations:
        if root.id in cuts or root.outlives(operations[-1]):
            own = _domain(root, inlined)
            agrees = not own.axes or not domain.axes or own.axes == domain.axes
            if roots and (own.shape != domain.shape or not agrees):
                yield finish()
                own = _domain(root, inlined)
            domain = domain if roots and domain.axes else own
            roots.append(root)
            if root.id in cuts:
                yield finish()
    if roots:
        yield finish()


def _unit(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(int(each == axis) for each in range(rank))


def _domain(root: Operation, inlined: Mapping[int, Operation]) -> Domain:
    """That of the nearest reduction, if the root has a value for each of its elements or rows."""
    ancestors = {root.id}
    for operation in reversed(list(inlined.values())):
        if operation.id in ancestors:
            if operation.kind == "reduction":
                shape, axes = operation.layouts[0].shape, operation.dims
                kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
                dropped = tuple(n for axis, n in enumerate(shape) if axis not in axes)
                if root.result.shape in (shape, kept, dropped):
                    return Domain(shape, axes)
            ancestors.update(operand.source for operand in operation.operands)
    return Domain(root.result.shape, ())


def _window(root: Operation, domain: Domain, whole: Sequence[Index]) -> Layout:
    if len(root.result.shape) < len(whole):
        whole = [index for axis, index in enumerate(whole) if axis not in domain.axes]
    return window_on(root.result, whole, domain.shape)


def _pieces(
    inlined: Mapping[int, Operation], domain: Domain, outputs: Sequence[Operand]
) -> list[Lowered]:
    """Split the domain until each box lies within one part of every `cat`."""
    pieces, boxes = [], [outputs]
    while boxes:
        box = boxes.pop()
        try:
            pieces.append(Lowering(inlined, domain.axes).lower(box))
        except Split as split:
            if len(pieces) + len(boxes) + 2 > _MOST_PIECES:
                raise Cut(split.cat) from None
            size = box[0].layout.shape[split.axis]
            spans = (split.at, size), (0, split.at)
            boxes += [[_narrowed(each, split.axis, *span) for each in box] for span in spans]
    return pieces


def _narrowed(operand: Operand, axis: int, start: int, stop: int) -> Operand:
    shape, strides, dtype, offset = operand.layout
    shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
    return Operand(operand.source, Layout(shape, strides, dtype, offset + start * strides[axis]))
