"""A packed weight as a tensor subclass, for code that reads or writes `layer.weight` itself.

A weight and its views (`.data`, `.T`, `weight[0]`) are geometries over one `_Storage`. A read
unpacks a copy. A write unpacks the storage for good, since quantising the result would round a
small update away and move every other value.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from braze import ops
from braze.errors import ArgumentError, StateError, warn_once
from braze.nn.functional import packed_linear
from braze.ops.flatten import flatten_matrix, unflatten_matrix
from braze.runtime.tracing import is_tracing, is_transforming

_aten = torch.ops.aten
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# These reach for a tensor's memory without passing through the dispatcher.
_EXPORTS = Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.tolist, Tensor.__format__
_CALLBACKS = Tensor.apply_, Tensor.map_, Tensor.map2_
_PART = "packed_part"
_FLOAT_OF_SIZE = {1: torch.float8_e4m3fn, 2: torch.float16, 4: torch.float32, 8: torch.float64}


class _Geometry(NamedTuple):
    """Where a view's elements lie in the unpacked matrix."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Geometry":
        offset: Any = tensor.storage_offset()
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    def over(self, matrix: Tensor) -> Tensor:
        typed = matrix if matrix.dtype == self.dtype else matrix.view(self.dtype)
        return typed.as_strided(self.shape, self.strides, self.offset)


class _Storage:
    """The matrix that a weight and its views share: packed, or plain once it has been written."""

    def __init__(self, matrix: ops.PackedWeight | Tensor, dtype: torch.dtype) -> None:
        self.matrix, self.dtype = matrix, dtype
        self.flat: tuple[list[Tensor], str] | None = None
        self._views: WeakValueDictionary[int, WeightView] = WeakValueDictionary()

    def whole(self) -> _Geometry:
        if isinstance(self.matrix, Tensor):
            return _Geometry.of(self.matrix)
        rows, columns = self.matrix.shape
        return _Geometry((rows, columns), (max(columns, 1), 1), 0, self.dtype)

    def view(self, geometry: _Geometry, is_inference: bool = False) -> "WeightView":
        shape, strides, offset, dtype = geometry
        with torch._C._InferenceMode(is_inference):
            view: WeightView = Tensor._make_wrapper_subclass(
                WeightView, shape, strides, offset, dtype=dtype, device=self.matrix.device
            )
        self.attach(view, geometry)
        return view

    def attach(self, view: "WeightView", geometry: _Geometry) -> None:
        view._shared, view._geometry, view._transposed = self, geometry, None
        self._views[id(view)] = view
        is_packed = not isinstance(self.matrix, Tensor) and geometry == self.whole()
        view.__class__ = PackedTensor if is_packed else WeightView

    def replace(self, matrix: ops.PackedWeight | Tensor) -> None:
        self.matrix, self.flat = matrix, None
        for view in list(self._views.values()):
            if view._shared is self:
                self.attach(view, view._geometry)

    def flatten(self) -> tuple[list[Tensor], str]:
        """The inner tensors, and their layout."""
        if self.flat is None:
            parts, layout = flatten_matrix(self.matrix)
            # `export` gives them the weight's `requires_grad`, so codes must pose as floats.
            with _disable_current_modes(), torch._C._InferenceMode(False):
                floats = [
                    x if x.is_floating_point() else x.view(_FLOAT_OF_SIZE[x.itemsize])
                    for x in parts
                ]
            self.flat = floats, layout
        return self.flat

    def read(self) -> Tensor:
        if isinstance(self.matrix, Tensor):
            return self.matrix
        if not is_tracing():
            return self.matrix.unpack().to(self.dtype)
        rows = torch.arange(self.matrix.out_features, device=self.matrix.device)
        matrix: Tensor = torch.ops.braze.embedding(rows, *self.flatten(), torch.float32)[0]
        return matrix.to(self.dtype)


class WeightView(Tensor):
    """Any view of a quantised layer's weight. It behaves as that view of the unpacked matrix."""

    _shared: _Storage
    _geometry: _Geometry
    _transposed: "WeightView | None"

    @property
    def matrix(self) -> ops.PackedWeight | Tensor:
        """All of what this views. It is a plain tensor once it has been written."""
        return self._shared.matrix

    def unpack(self) -> Tensor:
        """The values: a copy if they are packed."""
        return self._geometry.over(self._shared.read())

    def transposed(self) -> Tensor:
        """`self.t()`. Making a view is slow, so one is kept for where autograd needs no link."""
        if is_tracing() or is_transforming() or (torch.is_grad_enabled() and self.requires_grad):
            return self.t()
        if self._transposed is None:
            shape, strides, offset, dtype = self._geometry
            geometry = _Geometry(shape[::-1], strides[::-1], offset, dtype)
            self._transposed = self._shared.view(geometry)
        return self._transposed

    def over(self, matrix: ops.PackedWeight, dtype: torch.dtype) -> "WeightView":
        """The same view of another packed matrix of the same shape."""
        return _Storage(matrix, dtype).view(self._geometry._replace(dtype=dtype))

    def __repr__(self) -> str:  # type: ignore[override]
        if isinstance(self.matrix, Tensor) or self.numel() != self.matrix.shape.numel():
            return repr(self.unpack())
        facts = f"{self.matrix.format}, shape={list(self.shape)}, dtype={self.dtype}"
        return f"{type(self).__name__}({facts})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeightView":
        # A packed matrix is never written, so copies share it.
        matrix = self.matrix.clone() if isinstance(self.matrix, Tensor) else self.matrix
        return _rebuild(matrix, *self._facts())

    def __reduce_ex__(self, protocol: Any) -> Any:
        matrix = self.matrix if isinstance(self.matrix, Tensor) else tuple(self.matrix.stored())
        return _rebuild, (matrix, *self._facts())

    def _facts(self) -> tuple[Any, ...]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return self._shared.dtype, tuple(self._geometry), self.requires_grad, is_parameter

    # Tracers fake a subclass's inner tensors, which they look up as attributes.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        parts, layout = self._shared.flatten()
        names = [f"{_PART}{index}" for index in range(len(parts))]
        return names, (layout, self._shared.dtype, tuple(self._geometry))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_PART):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._shared.flatten()[0][int(name.removeprefix(_PART))]

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.device, self.requires_grad))

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, outer_size: Any, outer_stride: Any
    ) -> "WeightView":
        layout, dtype, geometry = context
        flat = list(parts.values()), layout
        storage = _Storage(unflatten_matrix(*flat), dtype)
        storage.flat = flat
        return storage.view(_Geometry(tuple(outer_size), tuple(outer_stride), *geometry[2:]))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.linear or func is _aten.linear.default:
                return _linear(*args, **kwargs)
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs)
            if func == _SET_DATA and isinstance(args[0], WeightView):
                return _set_data(*args)
            if func in _EXPORTS:
                return _export(func, *args, **kwargs)
            if func is Tensor.share_memory_:
                _memory_of(args[0]).share_memory_()  # type: ignore[no-untyped-call]
                return args[0]
            if func in _CALLBACKS:
                return _call_back(func, *args, **kwargs)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.ops.braze.linear.default and type(args[1][0]) is PackedTensor:
                x, (weight,), _, *rest = args
                return func(x, *weight._shared.flatten(), *rest)
            # In inference mode, `reshape` and `to` arrive whole, and may or may not give a view.
            if func.namespace == "aten" and func.has_kernel_for_dispatch_key(_COMPOSITE):
                return func._op_dk(_COMPOSITE, *args, **kwargs)
            if func.is_view:
                return _view(func, *args, **kwargs)
            if written := _written(func, args, kwargs):
                return _write(func, written, args, kwargs)
            read = _memory_of if func.overloadpacket is _aten.set_ else _read
            args, kwargs = tree_map_only(WeightView, read, (args, kwargs))
            return func(*args, **kwargs)


class PackedTensor(WeightView):
    """The whole [out, in] matrix, for as long as it is packed. `F.linear` multiplies by it."""

    @staticmethod
    def __new__(cls, packed: ops.PackedWeight, dtype: torch.dtype) -> Any:
        storage = _Storage(packed, dtype)
        return storage.view(storage.whole())

    @property
    def packed(self) -> ops.PackedWeight:
        """What the kernels read."""
        return self._shared.matrix  # type: ignore[return-value]


def _rebuild(
    matrix: Any, dtype: torch.dtype, geometry: Any, requires_grad: bool, is_parameter: bool
) -> WeightView:
    matrix = ops.restore_weight(*matrix) if isinstance(matrix, tuple) else matrix
    view = _Storage(matrix, dtype).view(_Geometry(*geometry))
    view._is_param = is_parameter
    return view.requires_grad_(requires_grad)  # type: ignore[return-value]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if type(weight) is PackedTensor:
        return packed_linear(input, weight, bias)
    return F.linear(input, weight, bias)


def _view(func: Any, base: WeightView, *args: Any, **kwargs: Any) -> Any:
    storage, geometry, is_inference = base._shared, base._geometry, base.is_inference()
    if func is _aten.detach.default:
        return storage.view(geometry, is_inference)
    with torch._C._DisableTorchDispatch():
        reach = geometry.offset + storage.matrix.shape.numel()
        outline = geometry.over(torch.empty(reach, dtype=storage.dtype, device="meta"))
        results = func(outline, *args, **kwargs)
    return tree_map_only(Tensor, lambda x: storage.view(_Geometry.of(x), is_inference), results)


def _read(view: WeightView) -> Tensor:
    if not isinstance(view.matrix, Tensor):
        warn_once("a quantised weight was used outside F.linear, so each such use unpacks it")
    return view.unpack()


def _memory_of(view: WeightView) -> Tensor:
    if not isinstance(view.matrix, Tensor):
        raise StateError(
            "a quantised weight has no memory to share by DLPack, set_ or share_memory_; "
            "clone() it first"
        )
    return view.unpack()


def _export(func: Callable[..., Any], view: WeightView, *args: Any, **kwargs: Any) -> Any:
    if isinstance(view.matrix, Tensor) or func is Tensor.__dlpack__:
        return func(_memory_of(view), *args, **kwargs)
    result = func(view.unpack(), *args, **kwargs)
    if getattr(result, "base", None) is not None:
        result.flags.writeable = False  # This array would pass for the weight's own memory.
    return result


def _call_back(func: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = tree_map_only(WeightView, _read, (args, kwargs))
    if not isinstance(target, WeightView):
        return func(target, *args, **kwargs)
    return target.copy_(func(target.unpack().clone(), *args, **kwargs))


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[WeightView]:
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [value for value in tree_leaves(values) if isinstance(value, WeightView)]


def _write(
    func: Any, written: list[WeightView], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if func is _aten.resize_.default and list(args[1]) == list(args[0].shape):
        return args[0]
    if torch.Tag.inplace_view in func.tags:
        raise StateError(f"{func.__name__} cannot change the shape of a quantised weight in place")
    if func is _aten.copy_.default and _take_codes(args[0], args[1]):
        return args[0]
    storages = {view._shared for view in written}
    packed = [each for each in storages if not isinstance(each.matrix, Tensor)]
    if packed and is_tracing():
        raise StateError("a quantised weight cannot be written in traced code")
    with torch._C._InferenceMode(False):
        matrices = {each: each.read() for each in storages}
    targets = {id(view): view._geometry.over(matrices[view._shared]) for view in written}
    args, kwargs = tree_map_only(
        WeightView, lambda x: targets[id(x)] if id(x) in targets else x.unpack(), (args, kwargs)
    )
    results = func(*args, **kwargs)
    if any(targets[id(view)].shape != view.shape for view in written):
        raise ArgumentError(f"the result of {func.__name__} does not have the weight's shape")
    for storage in packed:  # Only now, so that a write that fails changes nothing.
        storage.replace(matrices[storage])
        _warn_of_unpacking()
    originals = {id(targets[id(view)]): view for view in written}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), results)


def _take_codes(target: Tensor, source: Tensor) -> bool:
    """Copy one whole quantised weight to another without unpacking it, if that is the case."""
    if not (isinstance(target, WeightView) and isinstance(source, WeightView)):
        return False
    ours, theirs = target._shared, source._shared
    is_whole = target.numel() == ours.matrix.shape.numel() and 0 not in target.stride()
    is_alike = target._geometry == source._geometry and ours.whole() == theirs.whole()
    if isinstance(theirs.matrix, Tensor) or not (is_whole and is_alike) or is_tracing():
        return False
    if target.device != source.device:
        return False
    ours.replace(theirs.matrix)
    return True


def _set_data(view: WeightView, value: Tensor) -> None:
    """`view.data = value`. As in PyTorch, earlier views keep the old values."""
    if not isinstance(value, WeightView):
        storage = _Storage(value.detach(), value.dtype)
        value = storage.view(storage.whole())
    _SET_DATA(view, value._shared.view(value._geometry, view.is_inference()))
    if isinstance(value.matrix, Tensor) and not isinstance(view.matrix, Tensor):
        _warn_of_unpacking()
    value._shared.attach(view, value._geometry)


def _warn_of_unpacking() -> None:
    warn_once(
        "a quantised weight was written, so it is now held at full size to keep the new values "
        "exact; call braze.quantize again when the changes are done"
    )
