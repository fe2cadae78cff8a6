"""Which PyTorch functions fusion knows, and what it does with each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.expr import Expr
from braze.fusion.rules import convolution, elementwise, products, reductions
from braze.fusion.rules.elementwise import Rule
from braze.fusion.rules.sketch import Arg, Argument, Sketch
from braze.nn import PackedTensor
from braze.nn.conv import quantized_conv

Function = Callable[..., Any]
Gate = Callable[[Sequence[Any], int], bool]
"""Whether a call's arguments, or their stand-ins, reach a number of elements. It must be quick."""

# A product of fewer rows takes as long as this many: the time goes on reading its weights.
_FREE_ROWS = 16
# A product, or attention, takes as long as an elementwise operation with so many times fewer steps.
_PRODUCT_STEPS, _ATTENTION_STEPS = 8, 16

_ATTENTION = "scaled_dot_product_attention"
_OTHER_NAMES = {
    "add": "__add__ __radd__",
    "sub": "subtract __sub__",
    "rsub": "__rsub__",
    "mul": "multiply __mul__ __rmul__",
    "div": "divide true_divide __truediv__",
    "rdiv": "__rtruediv__",
    "pow": "__pow__",
    "neg": "negative __neg__",
    "abs": "absolute __abs__",
    "clamp": "clip",
    "bitwise_and": "__and__",
    "bitwise_or": "__or__",
    "bitwise_xor": "__xor__",
    "bitwise_not": "__invert__",
    "cat": "concat concatenate",
    "matmul": "__matmul__",
    "to": "type_as float half bfloat16 bool byte char short int long",
    **{name: f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_VIEWS = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    broadcast_to transpose t T mT permute movedim swapaxes narrow select diagonal __getitem__
    chunk split unbind
"""
_METADATA = """
    shape size dim ndim ndimension numel nelement stride storage_offset __len__ is_contiguous dtype
    element_size itemsize nbytes is_floating_point is_complex device is_cpu is_cuda is_meta layout
    is_sparse is_nested is_quantized requires_grad is_leaf grad_fn is_inference __hash__
"""
_FACTORIES = "arange empty eye full linspace ones rand randint randn tensor zeros"


def _functions(names: str) -> Iterator[Function]:
    """What a mode is handed when these are used as methods, properties or functions."""
    for name in names.split():
        for owner in (Tensor, torch, F):
            found = getattr(owner, name, None)
            if callable(found):
                yield found
            elif owner is Tensor and found is not None:
                yield found.__get__


def _has_many_elements(args: Sequence[Any], least: int) -> bool:
    for each in args:  # noqa: SIM110 - a generator would double the cost of every small call.
        if isinstance(each, Tensor) and each.numel() >= least:
            return True
    return False


def _has_large_parts(args: Sequence[Any], least: int) -> bool:
    return isinstance(args[0], list | tuple) and _has_many_elements(args[0], least)


def _has_many_products(args: Sequence[Any], least: int) -> bool:
    """For a product of the first two arguments."""
    if len(args) < 2 or not isinstance(args[0], Tensor) or not isinstance(args[1], Tensor):
        return False
    if type(args[1]) is PackedTensor:
        return True
    if args[0].is_nested or args[1].ndim != 2 or not (shape := args[0].shape) or not shape[-1]:
        return False
    return max(shape.numel() // shape[-1], _FREE_ROWS) * args[1].numel() >= least * _PRODUCT_STEPS


def _has_many_scores(args: Sequence[Any], least: int) -> bool:
    """For attention of the first over the second. With few queries, PyTorch's is as fast."""
    if len(args) < 2 or not isinstance(args[0], Tensor) or not isinstance(args[1], Tensor):
        return False
    if args[0].ndim != 4 or args[0].is_nested or (queries := args[0].size(2)) < _FREE_ROWS:
        return False
    return queries * args[1].numel() >= least * _ATTENTION_STEPS


def _has_only_pending_parts(args: Sequence[Any], pending: type) -> bool:
    """Otherwise it may append to a cache, whose new size would need a new schedule each time."""
    return bool(args) and isinstance(args[0], list | tuple) and {*map(type, args[0])} == {pending}


def _has_many_windows(args: Sequence[Any], least: int) -> bool:
    """For a convolution of the first argument by the second, as if its stride were 1."""
    if len(args) < 2 or not isinstance(args[0], Tensor) or not isinstance(args[1], Tensor):
        return False
    shape = torch.Size() if args[0].is_nested else args[0].shape
    return len(shape) > 2 and shape.numel() * args[1].numel() >= least * shape[1] * _PRODUCT_STEPS


def _has_no_cache(args: Sequence[Any], _pending: type) -> bool:
    """Whether attention's keys are as new as its queries. A cache has a new size at each step."""
    return (
        len(args) > 1 and type(args[0]) is type(args[1]) and args[0].shape[2:] == args[1].shape[2:]
    )


class Row(NamedTuple):
    """An operator. If it works in place, `functional` is the one that does not.

    A call joins the queue if it passes the `gate`, or if an operand is pending and it `may_follow`.
    """

    name: str
    rule: Rule
    gate: Gate
    functional: Function | None = None
    may_follow: Callable[[Sequence[Any], type], bool] | None = None


def _rows() -> Iterator[tuple[Function, Row]]:
    gates: dict[str, Gate] = dict.fromkeys(products.RULES, _has_many_products)
    gates["addmm"] = lambda args, least: _has_many_products(args[1:], least)
    gates |= {"cat": _has_large_parts, _ATTENTION: _has_many_scores}
    gates |= dict.fromkeys(("conv1d", "conv2d"), _has_many_windows)
    limits = {"cat": _has_only_pending_parts, _ATTENTION: _has_no_cache}
    rules = elementwise.RULES | reductions.RULES | products.RULES | convolution.RULES
    for name, rule in rules.items():
        row = Row(name, rule, gates.get(name, _has_many_elements), may_follow=limits.get(name))
        for function in _functions(f"{name} {_OTHER_NAMES.get(name, '')}"):
            # Below F, the functions of these names order their arguments differently.
            if function not in (torch.batch_norm, torch.layer_norm):
                yield function, row
        if name in elementwise.RULES and hasattr(Tensor, f"{name}_"):
            yield getattr(Tensor, f"{name}_"), row._replace(functional=getattr(Tensor, name))
    yield quantized_conv, Row("quantized_conv", rules["quantized_conv"], lambda args, least: True)
    yield Tensor.where, Row("where", _where_method, _has_many_elements)


def _where_method(s: Sketch, input: Arg, condition: Arg, other: Argument) -> Expr | None:
    return elementwise.RULES["where"](s, condition, input, other)


ROWS = dict(_rows())

VIEWS = frozenset(_functions(_VIEWS))
"""These give views of their first argument, or for `reshape` and its like perhaps a copy."""

METADATA = frozenset(_functions(_METADATA))
"""These read no element."""

EXPORTS = frozenset(_functions("__dlpack__ data_ptr storage untyped_storage"))
"""Through what these return, a tensor can be written with no call that a mode would see."""

READ_ONLY = frozenset((*VIEWS, *METADATA, *_functions(_FACTORIES), torch._C._set_grad_enabled))
"""These write to no tensor, unless they are given `out`."""
