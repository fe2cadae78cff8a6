"""One `expr` program for a box of positions, by following each result back to its inputs.

A window is an operand whose shape is the box's: it says which element is wanted at each position.
Views, slices and broadcasts only change the windows, so they cost nothing in the kernel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from braze.expr import Assembler, Cast, Input, Local, Program
from braze.fusion.layout import Index, Layout, indices, merged_stride, same_places, window_on
from braze.fusion.operation import Operand, Operation

# An operation is computed again for each window on it, which nested slices would multiply.
_MOST_WINDOWS = 4
# Fewer dimensions are padded to this many, so that most sizes share one kernel.
_RANK = 3


class Cut(Exception):  # noqa: N818
    """The results of these operations cannot be inlined."""

    def __init__(self, *ids: int) -> None:
        self.ids = set(ids)


class Split(Exception):  # noqa: N818
    """The box crosses from one part of a `cat` to the next, at this position on this axis."""

    def __init__(self, cat: int, axis: int, at: int) -> None:
        self.cat, self.axis, self.at = cat, axis, at


class Lowered(NamedTuple):
    """A program, windows whose last dimension is its row, and where each scalar comes from."""

    program: Program
    inputs: list[Operand]
    scalars: list[tuple[Operation, int]]
    outputs: list[Operand]


class Lowering:
    """Inlines `operations`, and reads all else from memory. Reductions must be along `axes`."""

    def __init__(self, operations: Mapping[int, Operation], axes: tuple[int, ...]) -> None:
        self._operations, self._axes = operations, axes
        self._code = Assembler()
        self._values: dict[Operand, Local] = {}
        self._inputs: list[Operand] = []
        self._scalars: list[tuple[Operation, int]] = []
        self._reductions: list[Operation] = []

    def lower(self, outputs: Sequence[Operand]) -> Lowered:
        results = tuple(self._value(output).index for output in outputs)
        # Scalars were numbered down from -1, as the number of tensors was not yet known.
        count = len(self._inputs)
        steps = tuple(
            Input(count + ~step.index) if isinstance(step, Input) and step.index < 0 else step
            for step in self._code.steps
        )
        groups = self._dimensions([each.layout for each in (*outputs, *self._inputs)])
        inputs = [_regrouped(each, groups) for each in self._inputs]
        stores = [_without_repeats(_regrouped(each, groups)) for each in outputs]
        return Lowered(Program(steps, results), inputs, self._scalars, stores)

    def _value(self, window: Operand) -> Local:
        if window not in self._values:
            operation = self._operations.get(window.source)
            if operation is None:
                self._values[window] = self._code.step(Input(len(self._inputs)))
                self._inputs.append(window)
            elif sum(each.source == operation.id for each in self._values) >= _MOST_WINDOWS:
                raise Cut(operation.id)
            elif operation.kind == "cat":
                self._values[window] = self._part(operation, window.layout)
            else:
                self._values[window] = self._inline(operation, window.layout)
        return self._values[window]

    def _inline(self, operation: Operation, window: Layout) -> Local:
        index = indices(window, operation.result)
        if operation.kind == "reduction":
            index = self._whole_rows(operation, index, window.shape)
            self._reductions.append(operation)

        def argument(number: int) -> Local:
            if number >= len(operation.operands):
                return self._scalar(operation, number - len(operation.operands))
            source, layout = operation.operands[number]
            if index is not None:
                return self._value(Operand(source, window_on(layout, index, window.shape)))
            # Indices wrap, as under a flattening view. An operand laid out alike wraps alike.
            if same_places(layout, operation.result):
                place = window._replace(dtype=layout.dtype, offset=window.offset + layout.offset)
                return self._value(Operand(source, place))
            raise Cut(operation.id)

        assert operation.expression is not None
        return self._code.inline(operation.expression, argument)

    def _scalar(self, operation: Operation, slot: int) -> Local:
        if (operation, slot) not in self._scalars:
            self._scalars.append((operation, slot))
        return self._code.step(Input(~self._scalars.index((operation, slot))))

    def _whole_rows(
        self, operation: Operation, index: list[Index] | None, box: Sequence[int]
    ) -> list[Index]:
        """The index into a reduction's operand, whose rows must be those of the box."""
        shape, dims = operation.layouts[0].shape, operation.dims
        if index is None or [shape[dim] for dim in dims] != [box[axis] for axis in self._axes]:
            raise Cut(operation.id)
        along = {
            dim: Index(0, tuple(int(each == axis and n > 1) for each, n in enumerate(box)))
            for dim, axis in zip(dims, self._axes, strict=True)
        }
        kept = (
            index if len(index) < len(shape) else [x for n, x in enumerate(index) if n not in dims]
        )
        is_aligned = operation.result.shape != shape or all(index[n] == along[n] for n in dims)
        if not is_aligned or any(each.steps[axis] for each in kept for axis in self._axes):
            raise Cut(operation.id)
        others = iter(kept)
        return [along[dim] if dim in dims else next(others) for dim in range(len(shape))]

    def _part(self, cat: Operation, window: Layout) -> Local:
        index, (dim,) = indices(window, cat.result), cat.dims
        if index is None:
            raise Cut(cat.id)
        along, parts = index[dim], iter(cat.operands)
        source, layout = next(parts)
        while along.start >= layout.shape[dim]:
            along = along._replace(start=along.start - layout.shape[dim])
            source, layout = next(parts)
        if along.last(window.shape) >= layout.shape[dim]:
            axis, *others = (axis for axis, step in enumerate(along.steps) if step)
            if others or axis in self._axes:
                raise Cut(cat.id)
            raise Split(cat.id, axis, -((along.start - layout.shape[dim]) // along.steps[axis]))
        index[dim] = along
        value = self._value(Operand(source, window_on(layout, index, window.shape)))
        dtype = cat.result.dtype
        return value if layout.dtype == dtype else self._code.step(Cast(value, dtype))

    def _dimensions(self, windows: Sequence[Layout]) -> list[list[int]]:
        """Group the axes that one stride can walk, in the order of the first output's memory."""

        def merges(axes: Sequence[int]) -> bool:
            return all(merged_stride(window, axes) is not None for window in windows)

        shape, strides = windows[0].shape, windows[0].strides
        if self._axes and not merges(self._axes):
            sources = [operand.source for each in self._reductions for operand in each.operands]
            ids = (*sources, *(each.id for each in self._reductions))
            raise Cut(*(id for id in ids if id in self._operations))
        groups: list[list[int]] = []
        for axis in sorted(range(len(shape)), key=strides.__getitem__, reverse=True):
            if shape[axis] > 1 and axis not in self._axes:
                if groups and merges([*groups[-1], axis]):
                    groups[-1].append(axis)
                else:
                    groups.append([axis])
        groups += [list(self._axes)] if self._axes else []
        return [[]] * (_RANK - len(groups)) + groups


def _regrouped(window: Operand, groups: Sequence[Sequence[int]]) -> Operand:
    layout = window.layout
    shape = tuple(math.prod(layout.shape[axis] for axis in group) for group in groups)
    strides = tuple(merged_stride(layout, group) or 0 for group in groups)
    return Operand(window.source, layout._replace(shape=shape, strides=strides))


def _without_repeats(output: Operand) -> Operand:
    layout = output.layout
    width = layout.shape[-1] if layout.strides[-1] else 1
    return Operand(output.source, layout._replace(shape=(*layout.shape[:-1], width)))
