"""The builder for a convolution or a pooling, and the elementwise operations that follow it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from braze.backends.base.conv_calls import Axis
from braze.expr import Let
from braze.fusion.build.epilogue import EpilogueBuilder, Extra, assemble
from braze.fusion.build.repeat import Repeated
from braze.fusion.frame import Frame
from braze.fusion.layout import Layout, merged_stride, same_places
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Optimization
from braze.nn import PackedTensor
from braze.ops import conv


class Convolution(Optimization):
    """The convolution or pooling kernel, with the other operations as its epilogue."""

    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        pad = operations[0] if operations[0].name == "pad" else None
        rest = operations[pad is not None :]
        launch = partial(_slide, pad, rest[0], rest[-1], *assemble(rest))
        return Repeated(launch, operations[-1:])


def _slide(
    pad: Operation | None,
    first: Operation,
    last: Operation,
    epilogue: Let,
    extras: Sequence[Extra],
    frame: Frame,
) -> None:
    options: Any = first.options
    batch, channels, *pixels = first.result.shape
    height, width = (1, *pixels)[-2:]
    axes = [Axis(height, *options["rows"]), Axis(width, *options["columns"])]
    if pad is not None:
        corner: Any = pad.options["corner"]
        axes = [x._replace(padding=x.padding + n) for x, n in zip(axes, corner, strict=True)]
    rows, columns = axes

    def operand(extra: Extra) -> Tensor | float:
        if not isinstance(extra, Operand):
            return frame.scalars(extra[0])[extra[1]]
        flat = _flattened(extra.layout, first.result)
        assert flat is not None
        return frame.read(Operand(extra.source, flat))

    x = frame.read(first.operands[options["input"]] if pad is None else pad.operands[0])
    x = x if len(pixels) == 2 else x.unsqueeze(2)
    rest = epilogue, [*map(operand, extras)], frame.output(last).view(batch, channels, -1)
    if "weight" in options:
        weight = frame.read(first.operands[options["weight"]])
        matrix: Any = weight.packed if type(weight) is PackedTensor else weight.view(channels, -1)
        conv.convolution(x, matrix, rows, columns, options["groups"], *rest)
    else:
        conv.max_pool(x, rows, columns, *rest)


def _flattened(operand: Layout, result: Layout) -> Layout | None:
    """An operand as [batch, channels, pixels] or [batch, channels], if its rows are then dense."""
    missing = len(result.shape) - len(operand.shape)
    steps = (step * (size > 1) for size, step in zip(operand.shape, operand.strides, strict=True))
    whole = operand._replace(shape=result.shape, strides=(0,) * missing + tuple(steps))
    (batch, channels, *_), strides = whole.shape, whole.strides[:2]
    along_pixels = merged_stride(whole, range(2, len(whole.shape)))
    if along_pixels == 1:
        shape = batch, channels, whole.numel // (batch * channels)
        return whole._replace(shape=shape, strides=(*strides, 1))
    if along_pixels == 0 and (strides[1] == 1 or channels == 1):
        return whole._replace(shape=(batch, channels), strides=strides)
    return None


def _takes_over(operation: Operation, pad: Operation) -> bool:
    """Whether it is a convolution of all that was padded, which nothing else reads."""
    options: Any = operation.options
    readings = [each for each in operation.operands if each.source == pad.id]
    return (
        "weight" in options
        and readings == [operation.operands[options["input"]]]
        and same_places(readings[0].layout, pad.result)
        and not pad.outlives(operation)
    )


class ConvolutionBuilder(EpilogueBuilder):
    name = "convolution"
    optimization = Convolution

    def reset(self) -> None:
        super().reset()
        self._pad: Operation | None = None

    def add(self, operation: Operation) -> None:
        if operation.name == "pad" and not self.taken and self._pad is None:
            self._pad = operation
        else:
            super().add(operation)

    def __len__(self) -> int:
        count = super().__len__()
        return count and count + (self._pad is not None)

    def starts_with(self, operation: Operation) -> bool:
        """Even a small one, since PyTorch takes longer to set one up than the kernel does."""
        if operation.kind != "convolution" or (self._pad and not _takes_over(operation, self._pad)):
            return False
        own = operation.options["input"], operation.options.get("weight")
        bias = (each for number, each in enumerate(operation.layouts) if number not in own)
        return all(self.reads(each, operation.result) for each in bias)

    def reads(self, operand: Layout, result: Layout) -> bool:
        return _flattened(operand, result) is not None
