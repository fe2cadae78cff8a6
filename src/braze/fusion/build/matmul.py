"""The builder for a matrix product and the elementwise operations that follow it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from braze.backends.base import PackedWeight, calls
from braze.backends.reference import ReferenceBackend
from braze.expr import Assembler, Input, Let, Local
from braze.fusion.build.base import RunBuilder
from braze.fusion.build.repeat import Repeated
from braze.fusion.frame import Frame
from braze.fusion.layout import merged_stride, same_places
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Optimization
from braze.nn import PackedTensor
from braze.ops import dispatch, layout


class Matmul(Optimization):
    """The linear kernel, with the other operations as its epilogue."""

    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        code, product = Assembler(), operations[0]
        values: dict[int, Local] = {}
        extras: dict[Operand | tuple[Operation, int], int] = {}

        def argument(operation: Operation, number: int) -> Local:
            count = len(operation.operands)
            if operation is product and number == product.options["input"]:
                return code.step(Input(0))
            if number < count and operation.operands[number].source in values:
                return values[operation.operands[number].source]
            extra = operation.operands[number] if number < count else (operation, number - count)
            return code.step(Input(extras.setdefault(extra, len(extras) + 1)))

        for operation in operations:
            assert operation.expression is not None
            values[operation.id] = code.inline(operation.expression, partial(argument, operation))
        epilogue = Let(code.steps, values[operations[-1].id])
        launch = partial(_multiply, product, operations[-1], epilogue, list(extras))
        return Repeated(launch, operations[-1:])


def _multiply(
    product: Operation,
    last: Operation,
    epilogue: Let,
    extras: Sequence[Operand | tuple[Operation, int]],
    frame: Frame,
) -> None:
    x, weight = (frame.read(product.operands[product.options[n]]) for n in ("input", "weight"))  # type: ignore[call-overload]
    shape, flat = product.result.shape, layout.matrix_shape(product.result.shape)

    def like_output(extra: Operand | tuple[Operation, int]) -> Tensor:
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


class MatmulBuilder(RunBuilder):
    """The kernel has one output, so the offer ends where a single result is still needed."""

    name = "matmul"
    optimization = Matmul

    def reset(self) -> None:
        super().reset()
        self._length = 0

    def accepts(self, operation: Operation) -> bool:
        if not self.taken:
            return operation.kind == "matmul" and _is_row_major(operation)
        product = next(iter(self.taken.values())).result
        inner = [each.layout for each in operation.operands if each.source in self.taken]
        outer = [each.layout for each in operation.operands if each.source not in self.taken]
        return (
            operation.kind == "elementwise"
            and bool(inner)
            and all(same_places(each, product) for each in (operation.result, *inner))
            and all(x.shape[-1:] == product.shape[-1:] and x.strides[-1] == 1 for x in outer)
        )

    def add(self, operation: Operation) -> None:
        super().add(operation)
        earlier = (each for each in self.taken.values() if each is not operation)
        if self.is_open and not any(each.outlives(operation) for each in earlier):
            self._length = len(self.taken)

    def __len__(self) -> int:
        return self._length


def _is_row_major(operation: Operation) -> bool:
    result = operation.result
    return result.numel == 1 or merged_stride(result, range(len(result.shape))) == 1
