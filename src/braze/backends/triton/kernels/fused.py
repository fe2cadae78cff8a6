"""Kernels written from `expr` programs: elementwise steps, and reductions along rows."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from braze import expr
from braze.backends.base import expert_calls, sparse_calls
from braze.backends.base.fused import Fused, Piece
from braze.backends.triton.kernels.lowering import Source
from braze.backends.triton.launch import Kernel
from braze.backends.triton.target import Target, tiles

_ELEMENTWISE_COLUMNS = 1 << 11
_REDUCTION_COLUMNS = 1 << 12


class _Form(NamedTuple):
    """All that a kernel's text depends on. Tensors are the inputs and then the outputs."""

    program: expr.Program
    leading_dims: int
    one_a_row: tuple[bool, ...]
    scalars: tuple[str, ...]
    is_looped: bool  # Rows are reduced and exceed a tile, so each reduction takes a pass.


def launch(call: Fused, outs: Sequence[Tensor], target: Target) -> None:
    remaining = iter(outs)
    for piece in call.pieces:
        _run(piece, list(islice(remaining, len(piece.program.outputs))), target)


def launch_activate(call: sparse_calls.Activate, outs: Sequence[Tensor], target: Target) -> None:
    program = _program(expr.Apply(call.activation, (expr.Input(0),)))
    _run(Piece(program, (call.x,), ()), outs, target)


def launch_scaled_sum(call: expert_calls.ScaledSum, outs: Sequence[Tensor], target: Target) -> None:
    tensors = tuple(call.tensors())
    tree = expr.Input(0) * expr.Input(len(tensors))
    program = _program(tree if call.residual is None else tree + expr.Input(1))
    _run(Piece(program, tensors, (call.scale,)), outs, target)


@cache
def _program(tree: expr.Expr) -> expr.Program:
    code = expr.Assembler()
    result = code.inline(tree, lambda number: code.step(expr.Input(number)))
    return expr.Program(code.steps, (result.index,))


def _run(piece: Piece, outs: Sequence[Tensor], target: Target) -> None:
    *leading, width = piece.tensors[0].shape
    tensors = [*piece.tensors, *outs]
    dims = [dim for dim, size in enumerate(leading) if size > 1] or [0]
    reduces = any(isinstance(step, expr.Reduce) for step in piece.program.steps)
    tile = target.row_tile(width, _REDUCTION_COLUMNS if reduces else _ELEMENTWISE_COLUMNS)
    form = _Form(
        piece.program,
        len(dims),
        tuple(x.shape[-1] == 1 or x.stride(-1) == 0 for x in tensors),
        tuple("float32" if isinstance(each, float) else "int64" for each in piece.scalars),
        reduces and width > tile.columns,
    )
    rows = math.prod(leading)
    _kernel(form)(
        (tiles(rows, tile.rows) * (1 if reduces else tiles(width, tile.columns)),),
        tuple((x, *(x.stride(dim) for dim in (*dims, -1))) for x in tensors),
        rows,
        width,
        *(leading[dim] for dim in dims[1:]),
        *(each if isinstance(each, float) else int(each) for each in piece.scalars),
        **tile.constants,
        enable_fp_fusion=False,  # Eager PyTorch rounds each product.
    )


@cache
def _kernel(form: _Form) -> Kernel:
    writer = _Writer(form)
    writer.write()
    sizes = [f"n_size{dim}" for dim in range(1, form.leading_dims)]
    scalars = [f"n_scalar{number}" for number in range(len(form.scalars))]
    constants = ["ROWS: tl.constexpr", "COLUMNS: tl.constexpr"]
    parameters = ["tensors", "n_rows", "width", *sizes, *scalars, *constants]
    return Kernel(writer.source.function("fused", parameters))


class _Writer:
    """Values are tiles of [ROWS, COLUMNS], or of 1 along a dimension where they do not vary."""

    def __init__(self, form: _Form) -> None:
        self.form, self.steps, self.source = form, form.program.steps, Source()
        self.inputs = len(form.one_a_row) - len(form.program.outputs)
        self.values: dict[int, str] = {}

    def write(self) -> None:
        line, form = self.source.line, self.form
        line("across = 1" if form.is_looped else "across = tl.cdiv(width, COLUMNS)")
        line("rows = common.tile_indices(tl.program_id(0) // across, ROWS)[:, None]")
        line("is_row = rows < n_rows")
        for dim in range(form.leading_dims - 1, 0, -1):
            line(f"index{dim} = rows % n_size{dim}")
            line(f"rows = rows // n_size{dim}")
        line("index0 = rows")
        if form.is_looped:
            for number, step in enumerate(self.steps):
                if isinstance(step, expr.Reduce):
                    self._reduce_in_a_pass(number, step)
            self._open_loop(0)
        else:
            self._columns("tl.program_id(0) % across")
        results = [self._value(step) for step in form.program.outputs]
        for number, result in enumerate(results, self.inputs):
            if form.one_a_row[number]:
                # Any column of the result will do, so the first one's lane stores it.
                pointers, mask = f"{self._pointers(number)} + 0 * columns", "mask & (columns == 0)"
            else:
                pointers, mask = self._pointers(number), "mask"
            line(f"common.put({pointers}, {result}, {mask})")

    def _columns(self, tile: str) -> None:
        self.source.line(f"columns = common.tile_indices({tile}, COLUMNS)[None, :]")
        self.source.line("mask = is_row & (columns < width)")

    def _open_loop(self, first: int) -> None:
        self.source.line(f"for tile in range({first}, tl.cdiv(width, COLUMNS)):")
        self.source.depth += 1
        self._columns("tile")

    def _reduce_in_a_pass(self, number: int, step: expr.Reduce) -> None:
        """The first tile is peeled off, which gives the running value its dtype."""
        known = self.values.copy()
        self._columns("0")
        first = self._reduced(step)
        total = self.source.let(f"maths.accumulator({first})" if step.operator == "sum" else first)
        self.values = known.copy()
        self._open_loop(1)
        operator = {"sum": "add", "amax": "maximum", "amin": "minimum"}[step.operator]
        both = expr.Apply(operator, (expr.Input(0), expr.Input(1)))
        self.source.line(f"{total} = {self.source.lower(both, [total, self._reduced(step)])}")
        self.source.depth -= 1
        self.values = known | {number: self.source.let(f"{total}.to({first}.dtype)")}

    def _reduced(self, step: expr.Reduce) -> str:
        value = self._value(expr.operands_of(step)[0])
        reduce = {"sum": "row_sum", "amax": "row_amax", "amin": "row_amin"}[step.operator]
        return self.source.let(f"maths.{reduce}({value}, mask)")

    def _value(self, number: int) -> str:
        if number not in self.values:
            step = self.steps[number]
            if isinstance(step, expr.Reduce):
                self.values[number] = self._reduced(step)
            elif isinstance(step, expr.Input):
                self.values[number] = self.source.let(self._input(step.index))
            else:
                operands = {operand: self._value(operand) for operand in expr.operands_of(step)}
                self.values[number] = self.source.lower(step, (), operands)
        return self.values[number]

    def _input(self, number: int) -> str:
        if number >= self.inputs:
            scalar = number - self.inputs
            return f"tl.full((1, 1), n_scalar{scalar:d}, tl.{self.form.scalars[scalar]})"
        mask = "is_row" if self.form.one_a_row[number] else "mask"
        return f"common.widen(tl.load({self._pointers(number)}, {mask}, other=0))"

    def _pointers(self, number: int) -> str:
        indices = [f"index{dim}" for dim in range(self.form.leading_dims)]
        indices += [] if self.form.one_a_row[number] else ["columns"]
        terms = [f"{index} * tensors[{number:d}][{at}]" for at, index in enumerate(indices, 1)]
        return " + ".join([f"tensors[{number:d}][0]", *terms])
