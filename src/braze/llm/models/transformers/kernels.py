"""Sends a model's PyTorch calls to Braze's kernels, whichever module makes them.

Besides products with packed weights, these are the common calls whose rounding in PyTorch depends
on where in the batch a row lies, or which would interrupt a launch graph.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any

from braze import ops
from braze.expr import Apply, Reduce
from braze.llm.models.transformers import trace
from braze.llm.models.transformers.programs import compute, fits
from braze.nn import PackedTensor
from braze.nn.weight import WeightView
from braze.ops.formulas import Formula

# These give a tensor's values to Python without passing through the dispatcher.
_EXPORTS = Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr

_row_mean = Formula(lambda x, width: Reduce("sum", x) / width)


class Kernels(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (rule := _RULES.get(func)) and (result := rule(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if type(weight) is not PackedTensor:
        return None
    out = input.new_empty(*input.shape[:-1], weight.packed.out_features)
    return trace.run(ops.linear, input, weight.packed, bias, out=out)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    is_packed = isinstance(other, WeightView) and other.ndim == 2 and not options
    return _linear(input, other.t()) if is_packed else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Tensor | None:
    is_packed = isinstance(mat2, WeightView) and input.ndim == 1 and not options
    return _linear(mat1, mat2.t(), input) if is_packed else None


def _embedding(
    input: Tensor, weight: Tensor, *, max_norm: float | None = None, **_training: Any
) -> Tensor | None:
    if type(weight) is not PackedTensor or max_norm is not None:
        return None
    out = input.new_empty(*input.shape, weight.packed.in_features, dtype=torch.float32)
    return trace.run(ops.embedding, input, weight.packed, out=out)


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    is_by_row = dim == -1 and keepdim and not options and fits(input) and input.stride(-1) == 1
    if not is_by_row or input.shape[-1] == 1:
        return None
    out = input.new_empty(*input.shape[:-1], 1)
    return trace.run(compute, _row_mean, input, input.shape[-1], out=out)


@cache
def _formula(name: str) -> Formula:
    return Formula(lambda x: Apply(name, (x,)))


def _function(name: str, input: Tensor, inplace: bool = False, **options: Any) -> Tensor | None:
    if inplace or options or not fits(input):
        return None
    return trace.run(compute, _formula(name), input, out=torch.empty_like(input))


def _gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    return _function("gelu_tanh" if approximate == "tanh" else "gelu", input)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if tuple(normalized_shape) != input.shape[-1:] or not fits(input):
        return None
    return trace.run(ops.layer_norm, input, weight, bias, eps, out=input.new_empty(input.shape))


def _export(*arguments: object, **_options: object) -> None:
    if tree_any(lambda each: isinstance(each, Tensor), arguments):
        trace.give_up("its Python code reads the values of tensors")


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.silu: partial(_function, "silu"),
    F.gelu: _gelu,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    **dict.fromkeys((torch.tanh, Tensor.tanh), partial(_function, "tanh")),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), partial(_function, "sigmoid")),
    **dict.fromkeys((torch.tensor, *_EXPORTS), _export),
}
