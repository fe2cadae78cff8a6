"""Matrix products and attention. The options say which operand plays which part."""

import math

import torch

from braze.expr import Cast, Expr, Input
from braze.fusion.layout import merged_stride
from braze.fusion.rules.elementwise import Rule
from braze.fusion.rules.sketch import FLOATS, Arg, Sketch, require
from braze.runtime.processor import processor

# Where a processor has these, PyTorch multiplies in the dtype itself, which float32 cannot match.
_NATIVE = {
    torch.bfloat16: {"avx512bf16", "amx-bf16", "bf16"},
    torch.float16: {"avx512fp16", "amx-fp16", "fullfp16"},
}


def _require_gain(s: Sketch) -> None:
    require(s.dtype in FLOATS)
    require(s.device.type == "cpu", "PyTorch has tuned kernels for this on a GPU")
    is_native = processor().features & _NATIVE.get(s.dtype, set())
    require(not is_native, "PyTorch has faster kernels for this dtype on this processor")


def _is_contiguous(x: Arg) -> bool:
    return x.layout.numel == 1 or merged_stride(x.layout, range(len(x.shape))) == 1


def _product(s: Sketch, x: Arg, weight: Arg, bias: Arg | None, transposed: bool) -> Expr:
    """In the expression, the input that is `x` stands for the product."""
    require(x.shape and len(weight.shape) == 2 and x.dtype in FLOATS)
    if not weight.is_packed:
        _require_gain(s)
    columns, depth = weight.shape[::-1] if transposed else weight.shape
    require(x.shape[-1] == depth and not x.is_packed and not (transposed and weight.is_packed))
    s.kind, s.shape = "matmul", (*x.shape[:-1], columns)
    s.options |= {"input": x.number, "weight": weight.number, "transposed": transposed}
    if bias is None:
        return Input(x.number)
    require(bias.shape in ((columns,), (1, columns), s.shape) and len(bias.shape) <= len(s.shape))
    # PyTorch adds the bias in a step of its own if it cannot view the rows as a matrix.
    is_one_step = len(x.shape) == 2 or weight.is_packed or _is_contiguous(x)
    return (Input(x.number) if is_one_step else Cast(Input(x.number), s.dtype)) + s.value(bias)


def _linear(s: Sketch, input: Arg, weight: Arg, bias: Arg | None = None) -> Expr:
    return _product(s, input, weight, bias, transposed=False)


def _addmm(s: Sketch, input: Arg, mat1: Arg, mat2: Arg, beta: float = 1, alpha: float = 1) -> Expr:
    require(beta == alpha == 1)
    return _product(s, mat1, mat2, input, transposed=True)


def _attention(
    s: Sketch,
    query: Arg,
    key: Arg,
    value: Arg,
    attn_mask: Arg | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> None:
    _require_gain(s)
    require([query.number, key.number, value.number] == [0, 1, 2])
    require(len(query.shape) == len(key.shape) == 4 and key.shape == value.shape)
    (batch, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    require(key.shape == (batch, key_heads, keys, size))
    require(heads == key_heads or (enable_gqa and heads % key_heads == 0))
    require(not is_causal or (queries == keys and attn_mask is None))
    if attn_mask is not None:
        shapes = [(batch, 1, rows, keys) for rows in (1, queries)]
        is_padding = attn_mask.dtype == torch.bool and attn_mask.shape in shapes
        require(is_padding, "its mask is not one of padding")
    require(scale is None or 0 < scale < math.inf)  # PyTorch scales its mask of -inf too.
    s.kind, s.shape, s.options["causal"] = "attention", query.shape, bool(is_causal)
    s.unrounded(size**-0.5 if scale is None else scale)


RULES: dict[str, Rule] = {
    "linear": _linear,
    "mm": lambda s, input, mat2: _product(s, input, mat2, None, transposed=True),
    "matmul": lambda s, input, other: _product(s, input, other, None, transposed=True),
    "addmm": _addmm,
    "scaled_dot_product_attention": _attention,
}
