"""Reads a layer's experts, in any of the ways in which checkpoints store them, into two stacks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from braze import ops
from braze.llm.layers import matrices
from braze.llm.layers.projection import Split
from braze.llm.sources.checkpoint import Checkpoint, Matrix

ReadMatrix = Callable[..., Matrix]
"""From a name and its dimensions to our part of a matrix, or of a stack of them as one matrix."""


@dataclass(frozen=True)
class StoredExperts:
    """Where a layer's experts are, and the part of them to load.

    Attributes:
        names: The stacks of gate_up and down, or of gate, up and down; or else each expert's gate,
            up and down, with `{}` for its number.
        interleaved: As in gpt-oss, gates and ups take turns along gate_up's outputs, and stacks of
            floats are [experts, inputs, outputs].
    """

    names: tuple[str, ...]
    count: Split
    hidden: int
    inner: Split
    interleaved: bool

    def pack(
        self,
        checkpoint: Checkpoint,
        read: ReadMatrix,
        format: ops.WeightFormat,
        warn: Callable[[str], None],
    ) -> list[ops.PackedWeight]:
        """The `gate_up` and `down` of `ops.Experts`."""
        if self.interleaved:
            read = _outputs_first(checkpoint, read)
        gate_up = _stack(self._gates_and_ups(read), format, warn)
        experts = _pack(gate_up, _stack(self._downs(read), format, warn), self.count.size, format)
        return [experts.gate_up, experts.down]

    def biases(self, read: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Tensor ranks sum their results, so only one adds the second."""
        *names, last = (f"{name}_bias" for name in self.names)
        if self.interleaved:
            both = read(names[0], self.count, self.inner.times(2))
            halves = [both[:, ::2], both[:, 1::2]]
        else:
            halves = [read(name, self.count, self.inner) for name in names]
        down = read(last, self.count, self.hidden).float()
        return torch.cat(halves, 1).float(), down if self.inner.own.start == 0 else None

    def _gates_and_ups(self, read: ReadMatrix) -> list[Matrix]:
        """Each expert's gate and then its up, in any number of pieces."""
        names, count, hidden, inner = self.names, self.count, self.hidden, self.inner
        if "{}" in names[0]:
            halves = (name.format(expert) for expert in count.own for name in names[:2])
            return [read(name, inner, hidden) for name in halves]
        own, whole = inner
        if self.interleaved:
            both = read(names[0], count, inner.times(2), hidden)
            gates, ups = both[::2], both[1::2]
        elif len(names) == 3:
            gates, ups = (read(name, count, inner, hidden) for name in names[:2])
        elif inner.size == whole:
            return [read(names[0], count, 2 * whole, hidden)]
        else:
            runs = own, range(whole + own.start, whole + own.stop)
            gates, ups = (read(names[0], count, Split(run, 2 * whole), hidden) for run in runs)
        starts = range(0, count.size * inner.size, inner.size)
        return [stack[start : start + inner.size] for start in starts for stack in (gates, ups)]

    def _downs(self, read: ReadMatrix) -> list[Matrix]:
        name = self.names[-1]
        if "{}" in name:
            return [read(name.format(each), self.hidden, self.inner) for each in self.count.own]
        return [read(name, self.count, self.hidden, self.inner)]


def _outputs_first(checkpoint: Checkpoint, read: ReadMatrix) -> ReadMatrix:
    """`read`, for stacks that are stored transposed unless they are quantised."""

    def read_stack(name: str, count: Split, rows: Split | int, columns: Split | int) -> Matrix:
        elements, nbytes = checkpoint.sizes().get(name, (0, 0))
        if nbytes < 2 * elements:
            return read(name, count, rows, columns)
        experts = (Split(range(each, each + 1), count.whole) for each in count.own)
        pieces = (matrices.floats(read(name, each, columns, rows)) for each in experts)
        return torch.cat([each.T.contiguous() for each in pieces])

    return read_stack


def _stack(
    parts: Sequence[Matrix], format: ops.WeightFormat, warn: Callable[[str], None]
) -> Matrix:
    """The kernel takes one format for a whole stack, so parts that differ are widened."""
    if all(matrices.can_join(parts[0], each) for each in parts[1:]):
        return matrices.join(parts)
    warn(
        "the experts of a layer differ in type or activation order, so they cannot run with "
        f"their own codes; widening them to {format}"
    )
    return torch.cat([matrices.floats(each).bfloat16() for each in parts])


def _pack(gate_up: Matrix, down: Matrix, count: int, format: ops.WeightFormat) -> ops.Experts:
    """Each matrix is the rows of `count` experts, one expert after another."""
    if isinstance(gate_up, torch.Tensor) and isinstance(down, torch.Tensor):
        return ops.pack_experts(
            torch.unflatten(gate_up, 0, (count, -1)), torch.unflatten(down, 0, (count, -1)), format
        )
    gate_up, down = (
        ops.pack_weight(each, format).quantized() if isinstance(each, torch.Tensor) else each
        for each in (gate_up, down)
    )
    return ops.pack_experts(gate_up, down)
