"""Registering an operator with `torch.library`, as `torch.ops.braze.<name>`.

An eager call goes straight to the Python function. A traced one becomes a node that calls the same
function when the graph runs, so its checks, backends and gradients are those of the eager call.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from braze.backends.base import PackedWeight
from braze.errors import ArgumentError
from braze.ops import checks
from braze.ops.experts import ClampedSwiglu, Experts
from braze.ops.flatten import flatten_matrix, unflatten_matrix
from braze.ops.launch_cache import LaunchCache
from braze.ops.matmul import RmsNorm
from braze.ops.sparse import PackedConvWeight
from braze.runtime.tracing import is_tracing, is_transforming

Function = TypeVar("Function", bound=Callable[..., Any])
Results = list[tuple[Sequence[int], torch.dtype]]
"""The shape and dtype of each result."""

_LIBRARY: Any = torch.library.Library("braze", "DEF")  # type: ignore[no-untyped-call]
_C: Any = torch._C


class _Kind(NamedTuple):
    """How one Python argument is spread over arguments of the types that a schema allows."""

    schema: str
    flatten: Callable[[Any], tuple[Any, ...]] = lambda value: (value,)
    unflatten: Callable[..., Any] = lambda value: value


def _flatten_experts(experts: Experts) -> tuple[Any, ...]:
    matrices = *flatten_matrix(experts.gate_up), *flatten_matrix(experts.down)
    return *matrices, experts.routed, experts.shared


def _unflatten_experts(*values: Any) -> Experts:
    return Experts(unflatten_matrix(*values[:2]), unflatten_matrix(*values[2:4]), *values[4:])


def _flatten_conv(weight: Tensor | PackedConvWeight) -> tuple[Any, ...]:
    if isinstance(weight, Tensor):
        return *flatten_matrix(weight), 0, 0
    return *flatten_matrix(weight.matrix), weight.out_channels, weight.taps


def _unflatten_conv(*values: Any) -> Tensor | PackedConvWeight:
    matrix = unflatten_matrix(*values[:2])
    return matrix if isinstance(matrix, Tensor) else PackedConvWeight(matrix, *values[2:])


_MATRIX = "Tensor[] {0}, str {0}_layout"
_KINDS: dict[Any, _Kind] = {
    Tensor: _Kind("Tensor {}"),
    Tensor | None: _Kind("Tensor? {}"),
    bool: _Kind("bool {}", lambda value: (bool(value),)),
    int: _Kind("SymInt {}"),
    int | None: _Kind("SymInt? {}"),
    float: _Kind("float {}"),
    float | None: _Kind("float? {}"),
    str: _Kind("str {}"),
    str | None: _Kind("str? {}"),
    Tensor | PackedWeight: _Kind(_MATRIX, flatten_matrix, unflatten_matrix),
    Tensor | PackedConvWeight: _Kind(
        f"{_MATRIX}, int out_channels, int taps", _flatten_conv, _unflatten_conv
    ),
    RmsNorm | None: _Kind(
        "Tensor? {0}_weight, float {0}_eps",
        lambda norm: (None, 0.0) if norm is None else (norm.weight, norm.eps),
        lambda weight, eps: None if weight is None else RmsNorm(weight, eps),
    ),
    str | ClampedSwiglu: _Kind(
        "str? {0}, float? {0}_alpha, float? {0}_limit",
        lambda each: (None, *each) if isinstance(each, ClampedSwiglu) else (each, None, None),
        lambda name, alpha, limit: name if alpha is None else ClampedSwiglu(alpha, limit),
    ),
    Experts: _Kind(
        f"{_MATRIX.format('gate_up')}, {_MATRIX.format('down')}, int routed, int shared",
        _flatten_experts,
        _unflatten_experts,
    ),
}
# The graph makes a result in the buffer's dtype, and then copies it there.
_BUFFER = _Kind("ScalarType? {}_dtype", lambda out: (None if out is None else out.dtype,))


def register(
    function: Function,
    results: Callable[..., Results],
    writes: Sequence[str] = (),
    *,
    caches_launches: bool = False,
) -> Function:
    """Register `function`, and return a version of it that can be traced.

    `results` takes its arguments by name. `writes` names those that it changes in place; such a
    function has one result at most, and its node has no gradient. See `LaunchCache` for which
    functions may ask for one.
    """
    operator = _Operator(function, results, writes)
    cache = LaunchCache(function) if caches_launches else None

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return operator.trace(args, kwargs)
        return function(*args, **kwargs) if cache is None else cache.call(args, kwargs)

    return cast(Function, call)


class _Operator:
    """One function's schema, and its real, fake and autograd kernels."""

    def __init__(
        self, function: Callable[..., Any], results: Callable[..., Results], writes: Sequence[str]
    ) -> None:
        self.function, self.results = function, results
        parameters = inspect.signature(function).parameters.values()
        self.positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self.defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        self.buffers = [x.name for x in parameters if x.name.rpartition("_")[2] == "out"]
        self.kinds = {x.name: self._kind_of(x, writes) for x in parameters}

        name = self.name = function.__name__
        schema = ", ".join(kind.schema.format(each) for each, kind in self.kinds.items())
        self.writes = bool(writes)
        if writes and self.buffers:  # PyTorch can trace writes beside a tensor, but not a list.
            real, fake = (lambda *x: self._run(*x)[0]), (lambda *x: self._fake(*x)[0])
            self.op = _define(name, f"({schema}) -> Tensor", real, fake)
            return
        if writes:
            self.op = _define(name, f"({schema}) -> ()", self._write, lambda *values: None)
            return
        self.op = _define(name, f"({schema}) -> Tensor[]", self._run, self._fake)
        self.backward_op = _define(
            f"{name}_backward",
            f"(Tensor?[] grads, int[] wanted, {schema}) -> Tensor[]",
            self._backward,
            lambda grads, wanted, *values: _like(pytree.tree_leaves(values), wanted),
        )
        _LIBRARY.impl(name, self._autograd, "Autograd")

    def _kind_of(self, parameter: inspect.Parameter, writes: Sequence[str]) -> _Kind:
        if parameter.name in self.buffers:
            return _BUFFER
        if parameter.name in writes:
            return _Kind(
                "Tensor({0}!) {0}" if parameter.annotation is Tensor else "Tensor({0}!)? {0}"
            )
        hint = parameter.annotation
        return _KINDS[type(get_args(hint)[0]) if get_origin(hint) is Literal else hint]

    def trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the registered operator with the Python function's arguments."""
        given = {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        repeated = [name for name in self.positional[: len(args)] if name in kwargs]
        if len(args) > len(self.positional) or repeated or set(given) != set(self.kinds):
            return self.function(*args, **kwargs)  # Python names the mistake.
        values = [value for name, kind in self.kinds.items() for value in kind.flatten(given[name])]
        if self.writes and self.buffers and _needs_gradient(values):
            return self.function(*args, **kwargs)  # It leaves a gap in the graph, or raises.
        if (results := self.op(*values)) is None:
            return None
        results = [results] if self.writes else list(results)
        for index, name in enumerate(self.buffers):
            if (buffer := given[name]) is not None:
                checks.tensor(name, buffer, (buffer.dtype,), results[index].shape)
                results[index] = buffer.copy_(results[index])
        return results[0] if len(results) == 1 else tuple(results)

    def _arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(values)
        return {
            name: kind.unflatten(*islice(remaining, kind.schema.count(",") + 1))
            for name, kind in self.kinds.items()
        }

    def _empty_results(self, arguments: dict[str, Any]) -> list[Tensor]:
        first, results = arguments[self.positional[0]], self.results(**arguments)
        if any(arguments[name] is not None for name in self.buffers[len(results) :]):
            raise ArgumentError(f"{self.buffers[-1]} was given, but there is no such result")
        return [
            first.new_empty(shape, dtype=arguments[name] or dtype)
            for name, (shape, dtype) in zip(self.buffers, results, strict=False)
        ]

    def _fake(self, *values: Any) -> list[Tensor]:
        return self._empty_results(self._arguments(values))

    def _write(self, *values: Any) -> None:
        with torch.no_grad():
            self.function(**self._arguments(values))

    def _run(self, *values: Any) -> list[Tensor]:
        with torch.no_grad():
            return self._call(values)

    def _call(self, values: Sequence[Any]) -> list[Tensor]:
        arguments = self._arguments(values)
        if any(arguments[name] is not None for name in self.buffers):
            arguments |= zip(self.buffers, self._empty_results(arguments), strict=False)
        results = self.function(**arguments)
        return [results] if isinstance(results, Tensor) else list(results)

    def _autograd(self, *values: Any) -> list[Tensor]:
        if is_transforming():
            return self._call(values)  # The reference carries tangents, or raises if it is traced.
        leaves, structure = pytree.tree_flatten(values)
        if _needs_gradient(leaves):
            return list(_Differentiated.apply(self, structure, *leaves))  # type: ignore[no-untyped-call]
        return self.below_autograd(values)

    def below_autograd(self, values: Sequence[Any]) -> list[Tensor]:
        with _C._AutoDispatchBelowAutograd():
            return self.op(*values)  # type: ignore[no-any-return]

    def _backward(self, grads: list[Tensor | None], wanted: list[int], *values: Any) -> Any:
        """Run the reference again, and differentiate it. It may read values, so it is opaque."""
        keys = _C.DispatchKey
        with (
            _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
            _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
            torch.enable_grad(),
        ):
            detached = pytree.tree_map_only(Tensor, Tensor.detach, values)
            leaves = pytree.tree_leaves(detached)
            inputs = [leaves[index].requires_grad_() for index in wanted]
            pairs = zip(self._call(detached), grads, strict=True)
            used = [(result, grad) for result, grad in pairs if result.requires_grad]
            outputs, seeds = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
        return [x.copy_(grad) for x, grad in zip(_like(leaves, wanted), found, strict=True)]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: _Operator, structure: Any, *leaves: Any) -> tuple[Tensor, ...]:
        ctx.operator, ctx.structure = operator, structure
        ctx.others = [None if isinstance(x, Tensor) else x for x in leaves]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))
        return tuple(operator.below_autograd(pytree.tree_unflatten(leaves, structure)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        leaves = [other if tensor is None else tensor for tensor, other in pairs]
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        values = pytree.tree_unflatten(leaves, ctx.structure)
        found = dict(zip(wanted, ctx.operator.backward_op(grads, wanted, *values), strict=True))
        return None, None, *map(found.get, range(len(leaves)))


def _needs_gradient(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)


def _like(leaves: Sequence[Any], wanted: Sequence[int]) -> list[Tensor]:
    return [leaves[index].new_empty(leaves[index].shape) for index in wanted]


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    # Not `register_fake`, which reads the caller's source file for each operator.
    _LIBRARY.impl(name, fake, "Meta")
    return getattr(torch.ops.braze, name).default
