"""The builder for a matrix product and the elementwise operations that follow it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from braze.backends.base import PackedWeight, calls
from braze.backends.reference import ReferenceBackend
from braze.expr import Let
from braze.fusion.build.epilogue import EpilogueBuilder, Extra, assemble
from braze.fusion.build.repeat import Repeated
from braze.fusion.frame import Frame
from braze.fusion.layout import Layout, merged_stride
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Optimization
from braze.nn import PackedTensor
from braze.ops import dispatch, layout


class Matmul(Optimization):
    """The linear kernel, with the other operations as its epilogue."""

    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        launch = partial(_multiply, operations[0], operations[-1], *assemble(operations))
        return Repeated(launch, operations[-1:])


def _multiply(
    product: Operation,
    last: Operation,
    epilogue: Let,
    extras: Sequence[Extra],
    frame: Frame,
) -> None:
    x, weight = (frame.read(product.operands[product.options[n]]) for n in ("input", "weight"))  # type: ignore[call-overload]
    shape, flat = product.result.shape, layout.matrix_shape(product.result.shape)

    def like_output(extra: Extra) -> Tensor:
        if isinstance(extra, Operand):
            return layout.dense(frame.read(extra).expand(shape), flat)
        scalar = frame.scalars(extra[0])[extra[1]]
        dtype = torch.float32 if isinstance(scalar, float) else torch.int64
        return torch.tensor(scalar, dtype=dtype, device=x.device).repeat(flat[1]).expand(flat)

    rows = layout.dense(x, layout.matrix_shape(x.shape))
    matrix = _matrix(weight, bool(product.options["transposed"]))
    call = calls.Linear(rows, matrix, False, None, 0.0, epilogue, tuple(map(like_output, extras)))
    backend = dispatch.backend_for(x.device)
    if backend.declines(call):
        backend = ReferenceBackend()
    backend.run(call, [frame.output(last).view(flat)])


def _matrix(weight: Tensor, transposed: bool) -> Tensor | PackedWeight:
    if isinstance(weight, PackedTensor):
        return weight.packed
    matrix = weight.T if transposed else weight
    return matrix if layout.has_dense_rows(matrix.T) else layout.dense(matrix)


class MatmulBuilder(EpilogueBuilder):
    name = "matmul"
    optimization = Matmul

    def starts_with(self, operation: Operation) -> bool:
        return operation.kind == "matmul" and _is_row_major(operation)

    def reads(self, operand: Layout, result: Layout) -> bool:
        return operand.shape[-1:] == result.shape[-1:] and operand.strides[-1] == 1


def _is_row_major(operation: Operation) -> bool:
    result = operation.result
    return result.numel == 1 or merged_stride(result, range(len(result.shape))) == 1
