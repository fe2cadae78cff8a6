"""A packed weight in the guise of a tensor, for models that read `layer.weight` themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from braze import ops
from braze.errors import StateError, warn_once


class PackedTensor(Tensor):
    """`F.linear` multiplies by the packed form; anything else reads an unpacked copy."""

    packed: ops.PackedWeight

    @staticmethod
    def __new__(cls, packed: ops.PackedWeight, dtype: torch.dtype) -> "PackedTensor":
        self = Tensor._make_wrapper_subclass(cls, packed.shape, dtype=dtype, device=packed.device)
        self.packed = packed
        return self

    def unpack(self) -> Tensor:
        """The matrix that this stands for."""
        return self.packed.unpack().to(self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.packed.format}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            return ops.linear(args[0], args[1].packed, *args[2:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise StateError("a quantised weight cannot be changed in place; use load_state_dict")
        warn_once("a quantised weight was used outside F.linear, so each such use unpacks it")
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)
