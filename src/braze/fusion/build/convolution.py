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
from braze.fusion.layout import Layout, merged_stride
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Optimization
from braze.nn import PackedTensor
from braze.ops import conv


class Convolution(Optimization):
    """The convolution or pooling kernel, with the other operations as its epilogue."""

    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        launch = partial(_slide, operations[0], operations[-1], *assemble(operations))
        return Repeated(launch, operations[-1:])


def _slide(
    first: Operation, last: Operation, epilogue: Let, extras: Sequence[Extra], frame: Frame
) -> None:
    options: Any = first.options
    batch, channels, *pixels = first.result.shape
    height, width = (1, *pixels)[-2:]
    axes = Axis(height, *options["rows"]), Axis(width, *options["columns"])

    def operand(extra: Extra) -> Tensor | float:
        if not isinstance(extra, Operand):
            return frame.scalars(extra[0])[extra[1]]
        flat = _flattened(extra.layout, first.result)
        assert flat is not None
        return frame.read(Operand(extra.source, flat))

    x = frame.read(first.operands[options["input"]])
    x = x if len(pixels) == 2 else x.unsqueeze(2)
    rest = epilogue, [*map(operand, extras)], frame.output(last).view(batch, channels, -1)
    if "weight" in options:
        weight = frame.read(first.operands[options["weight"]])
        matrix: Any = weight.packed if type(weight) is PackedTensor else weight.view(channels, -1)
        conv.convolution(x, matrix, *axes, options["groups"], *rest)
    else:
        conv.max_pool(x, *axes, *rest)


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


class ConvolutionBuilder(EpilogueBuilder):
    name = "convolution"
    optimization = Convolution

    def starts_with(self, operation: Operation) -> bool:
        """Even a small one, since PyTorch takes longer to set one up than the kernel does."""
        if operation.kind != "convolution":
            return False
        own = operation.options["input"], operation.options.get("weight")
        bias = (each for number, each in enumerate(operation.layouts) if number not in own)
        return all(self.reads(each, operation.result) for each in bias)

    def reads(self, operand: Layout, result: Layout) -> bool:
        return _flattened(operand, result) is not None
