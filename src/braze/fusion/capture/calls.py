"""Recognising a call that was seen before, for a few microseconds."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from braze.errors import warn_once
from braze.fusion.capture.pending import Pending, Promise
from braze.fusion.capture.sharing import is_shared
from braze.fusion.layout import Layout
from braze.fusion.rules.recipes import PLAIN, SEQUENCES, Outcome, Signature, describe, freeze
from braze.fusion.rules.sketch import Arg, Unfusable, require
from braze.fusion.rules.table import VIEWS, Function
from braze.fusion.rules.views import Views, describe_view
from braze.nn import PackedTensor

# Shared memory up to this size is copied into the queue. Buffers mapped from a file are such.
_MAX_COPIED_BYTES = 1 << 15
_MOST_CALLS = 1 << 15
_NOT_DENSE = "a tensor is empty or not dense"


class Input(NamedTuple):
    """An operand that is not pending. If it `is_shared`, it must be copied now."""

    tensor: Tensor
    layout: Layout
    is_shared: bool = False


class Calls:
    """What calls give, on one device and under one default dtype.

    A call's key is flat: the function, and then its arguments with each tensor as its layout.
    """

    def __init__(self, device: torch.device, least: int, _default_dtype: torch.dtype) -> None:
        self._device, self._least = device, least
        self._known: dict[Hashable, Outcome | Views | str] = {}

    def look_up(
        self, stream: object, func: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Promise | Input]]:
        """The call's `Outcome` or `Views`, and its tensors. Overrides must be off."""
        words: list[Any] = [func]
        operands: list[Promise | Input] = []
        self._flatten(args, stream, words, operands)
        if kwargs:
            words += dict, len(kwargs), *kwargs
            self._flatten(kwargs.values(), stream, words, operands)
        key = tuple(words)
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MOST_CALLS:
                self._known.clear()
            known = self._known[key] = self._describe(func, args, kwargs, operands)
        if type(known) is str:
            raise Unfusable(known)
        return known, operands

    def _flatten(
        self, values: Iterable[Any], stream: object, words: list[Any], operands: list[Any]
    ) -> None:
        for value in values:
            kind = type(value)
            if kind in PLAIN:
                words.append(value)
            elif kind is Pending:
                promise = value._braze_promise
                if type(promise) is not Promise or promise.stream is not stream:
                    raise Unfusable("a tensor is pending in another block")
                operands.append(promise)
                words.append(promise.layout)
            elif isinstance(value, Tensor):
                operands.append(operand := _input(value, self._device))
                words.append((operand.layout, kind) if kind is PackedTensor else operand.layout)
            elif kind in SEQUENCES:
                words += kind, len(value)
                self._flatten(value, stream, words, operands)
            else:
                words.append(freeze(value, refuse_tensor))

    def _describe(
        self,
        func: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: Sequence[Promise | Input],
    ) -> Outcome | Views | str:
        numbered = enumerate(operands)

        def stand_in(tensor: Tensor) -> Arg:
            number, operand = next(numbered)
            return Arg(number, operand.layout, type(tensor) is PackedTensor)

        frozen = tuple([freeze(each, stand_in) for each in args])
        named = tuple([(name, freeze(each, stand_in)) for name, each in kwargs.items()])
        signature = Signature(func, frozen, named)
        if func in VIEWS:
            return describe_view(signature, self._device) or "it is not a plain view"
        return describe(signature, self._device, self._least)


calls_for = lru_cache(maxsize=16)(Calls)


def refuse_tensor(_tensor: Tensor) -> Arg:
    raise Unfusable("it is not a plain view")


@lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> tuple[Layout, int]:
    place = Layout(tuple(shape), strides, dtype)
    return place, place.extent if place.numel else 0


def dense_layout(tensor: Tensor, device: torch.device) -> tuple[Layout, int, UntypedStorage | None]:
    """The layout, its extent and any storage. Raises `Unfusable` unless a kernel can read it."""
    kind = type(tensor)
    if kind is not nn.Parameter and kind is not Tensor and kind is not PackedTensor:
        raise Unfusable("a tensor is of a subclass")
    if tensor.device != device:
        raise Unfusable("its tensors are on different devices")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unfusable(_NOT_DENSE)
    place, extent = _layout(tensor.shape, tensor.stride(), tensor.dtype)
    if kind is PackedTensor:
        return place, extent, None
    storage = tensor.untyped_storage()
    if not extent or tensor.data_ptr() + extent > storage.data_ptr() + storage.nbytes():
        raise Unfusable(_NOT_DENSE)
    return place, extent, storage


def _input(tensor: Tensor, device: torch.device) -> Input:
    """Raise `Unfusable` unless reading the tensor later gives the same values as now."""
    place, extent, storage = dense_layout(tensor, device)
    if tensor.requires_grad and torch.is_grad_enabled():
        warn_once("code that needs gradients runs unfused; use torch.inference_mode() to fuse it")
        raise Unfusable("it needs gradients")
    if storage is None or not is_shared(tensor, storage):
        return Input(tensor, place)
    is_copyable = extent <= _MAX_COPIED_BYTES and tensor.is_contiguous()
    require(is_copyable, "its memory is shared, as by NumPy")
    return Input(tensor, place, is_shared=True)
