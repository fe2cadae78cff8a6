"""From a call's arguments to its description.

Promotion, result strides and errors are not modelled: PyTorch shows them, on miniature tensors.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.expr import Cast, Expr
from braze.fusion import layout
from braze.fusion.layout import Layout
from braze.fusion.operation import Form
from braze.fusion.rules import convolution
from braze.fusion.rules.products import RULES as PRODUCTS
from braze.fusion.rules.sketch import DTYPES, HALVES, Arg, Sketch, Unfusable, require
from braze.fusion.rules.table import ROWS, Function
from braze.nn.weight import WeightView

PLAIN = {int, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
SEQUENCES = {tuple, list, torch.Size}


def freeze(value: Any, tensor: Callable[[Tensor], Arg]) -> Any:
    """An argument as a key. Unlike Python's equality, it tells 1 from 1.0, and 0.0 from -0.0."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, float):
        return float, value.hex()
    if kind is bool:
        return bool, value
    if kind is slice:
        return slice, freeze((value.start, value.stop, value.step), tensor)
    require(kind in SEQUENCES, "an argument is not a tensor or a plain value")
    return tuple if kind is torch.Size else kind, tuple(freeze(each, tensor) for each in value)


def thaw(key: Any, tensor: Callable[[Arg], Any]) -> Any:
    """The argument that `freeze` was given, with `tensor(arg)` for each tensor."""
    if type(key) is not tuple:
        return tensor(key) if isinstance(key, Arg) else key
    kind, content = key
    if kind is float:
        return float.fromhex(content)
    if kind is slice:
        return slice(*thaw(content, tensor))
    return content if kind is bool else kind(thaw(each, tensor) for each in content)


class Signature(NamedTuple):
    """A call with frozen arguments."""

    function: Function
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...]

    def arguments(self, tensor: Callable[[Arg], Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [thaw(each, tensor) for each in self.args]
        return args, {name: thaw(each, tensor) for name, each in self.kwargs}


@dataclass(frozen=True, eq=False)
class Recipe:
    """One result of a call: its form, its scalars, and how PyTorch would compute it."""

    form: Form
    scalars: tuple[float, ...]
    signature: Signature
    layouts: tuple[Layout, ...]
    part: int | None

    def call(self, tensors: Sequence[Tensor]) -> Tensor:
        args, kwargs = self.signature.arguments(lambda arg: tensors[arg.number])
        function = self.signature.function
        packed = [each for each in tensors if isinstance(each, WeightView)]
        if packed:  # Overrides are off in a drain, and without its own the weight is unpacked.
            result = packed[0].__torch_function__(function, (), args, kwargs)
        else:
            result = function(*args, **kwargs)
        return result if self.part is None else result[self.part]  # type: ignore[no-any-return]


class Outcome(NamedTuple):
    """A recipe for each result, and their container. With none, the call returns its operand."""

    recipes: tuple[Recipe, ...]
    container: Callable[[Iterable[Tensor]], Any] | None = None


def describe(signature: Signature, device: torch.device, least: int) -> Outcome | str:
    """What the call gives, or why it is left to PyTorch."""
    try:
        return _describe(signature, device, least)
    except Unfusable as reason:
        return str(reason)


def _describe(signature: Signature, device: torch.device, least: int) -> Outcome:
    row = ROWS[signature.function]
    operands: list[Arg] = []
    args, kwargs = signature.arguments(lambda arg: operands.append(arg) or arg)  # type: ignore[func-returns-value]
    kwargs = {_NUMPY_NAMES.get(name, name): x for name, x in kwargs.items() if name != "inplace"}
    for each in operands:
        require(each.dtype in DTYPES, f"{each.dtype} is not supported")
        # PyTorch orders dimensions of equal stride by their sizes, which miniatures lose.
        steps = [x for n, x in zip(each.shape, each.layout.strides, strict=True) if n > 1 and x]
        require(len(set(steps)) == len(steps), "its windows overlap")
        require(not each.is_packed or row.name in ("linear", "quantized_conv"))
    if row.name in convolution.RULES:
        first, results = None, convolution.probe(row.rule, operands, device, args, kwargs)
    else:
        first, results = _probe(signature, device)
    parts = results if isinstance(results, tuple) else (results,)
    if results is first:
        return Outcome(())
    require(all(isinstance(x, Tensor) and x.device == device for x in parts))
    require(parts[0].dtype in DTYPES, f"{parts[0].dtype} is not supported")

    sketch = Sketch(operands, parts[0].dtype, device)
    try:
        expression = row.rule(sketch, *args, **kwargs)
    except TypeError:
        raise Unfusable("these arguments are not supported") from None
    require(sketch.shape is not None, "PyTorch refuses the arguments")
    assert sketch.shape is not None
    require([min(n, 2) for n in sketch.shape] == [min(n, 2) for n in parts[0].shape])
    if expression is not None and sketch.dtype in HALVES:
        expression = _rounded(expression, sketch.dtype)

    result = layout.enlarged(layout.layout_of(parts[0]), sketch.shape)
    is_large = not least or _is_large(signature, operands, result, least)
    options = tuple(sketch.options.items())
    facts = (
        row.name,
        sketch.kind,
        tuple(sketch.layouts),
        result,
        expression,
        len(sketch.scalars),
        sketch.dims,
    )
    layouts = tuple(each.layout for each in operands)
    recipe = Recipe(
        _form(*facts, options, is_large), tuple(sketch.scalars), signature, layouts, None
    )
    if not isinstance(results, tuple):
        return Outcome((recipe,))
    # The indices of max and min are seldom wanted. If they are, PyTorch finds them.
    places = result._replace(dtype=torch.int64)
    opaque = _form(f"arg{row.name}", "opaque", layouts, places, None, 0, (), (), is_large)
    return Outcome((replace(recipe, part=0), replace(recipe, form=opaque, part=1)), type(results))


def _rounded(expression: Expr, dtype: torch.dtype) -> Expr:
    is_rounded = isinstance(expression, Cast) and expression.dtype == dtype
    return expression if is_rounded else Cast(expression, dtype)


def _is_large(signature: Signature, operands: Sequence[Arg], result: Layout, least: int) -> bool:
    def stand_in(arg: Arg) -> Tensor:
        return torch.empty(arg.shape, device="meta")

    row = ROWS[signature.function]
    if any(each.is_packed for each in operands) or row.gate(
        signature.arguments(stand_in)[0], least
    ):
        return True
    return row.name not in PRODUCTS and result.numel >= least


def _probe(signature: Signature, device: torch.device) -> tuple[Any, Any]:
    """Run the call on miniatures. Return its first argument and its result."""

    def miniature(arg: Arg) -> Tensor:
        small = layout.miniature(arg.layout)
        count = small.extent // arg.dtype.itemsize
        return layout.view(torch.ones(count, dtype=arg.dtype, device=device), small)

    args, kwargs = signature.arguments(miniature)
    name = ROWS[signature.function].name
    if name == "scaled_dot_product_attention":
        require(not kwargs.get("dropout_p") and not any(args[4:5]), "it draws random numbers")
    try:
        if name in ("layer_norm", "rms_norm"):
            args[1] = [min(size, 2) for size in args[1]]
        return args[0], signature.function(*args, **kwargs)
    except Exception:
        raise Unfusable("PyTorch refuses the arguments") from None


@lru_cache(maxsize=4096)
def _form(*fields: Any) -> Form:
    *head, options, is_large = fields
    return Form(*head, dict(options), is_large)  # type: ignore[call-arg]
