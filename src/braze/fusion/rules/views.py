"""Views of pending tensors. PyTorch works them out on memory that is never touched."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from braze.fusion import layout
from braze.fusion.layout import Layout
from braze.fusion.rules.recipes import Signature
from braze.fusion.rules.sketch import Arg


class Views(NamedTuple):
    """The layouts of a call's results. With none, the call returns its first argument."""

    layouts: tuple[Layout, ...]
    is_tuple: bool = False
    is_of_copy: bool = False  # They view a contiguous copy, as `reshape` may.


def describe_view(signature: Signature, device: torch.device) -> Views | None:
    """What the call gives, or None if that is not plainly a view."""
    if not signature.args or not isinstance(signature.args[0], Arg):
        return None
    tensors: list[Arg] = []

    def stand_in(arg: Arg) -> Tensor:
        tensors.append(arg)
        count = arg.layout.offset + arg.layout.extent // arg.dtype.itemsize
        return layout.view(torch.empty(count, dtype=arg.dtype, device=device), arg.layout)

    args, kwargs = signature.arguments(stand_in)
    if signature.function is Tensor.__getitem__ and not _is_basic(args[1]):
        return None
    # Tensors after the first would give indices or sizes, unless their shape is wanted.
    takes_shape = getattr(signature.function, "__name__", "").endswith("_as")
    if len(tensors) > 1 and not takes_shape:
        return None
    try:
        result = signature.function(*args, **kwargs)
    except Exception:
        return None
    if result is args[0]:
        return Views(())
    parts = result if isinstance(result, tuple) else (result,)
    if not all(part.numel() and part.dtype == args[0].dtype for part in parts):
        return None
    is_of_copy = parts[0].untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
    layouts = tuple(layout.layout_of(part, int(part.storage_offset())) for part in parts)
    return Views(layouts, isinstance(result, tuple), is_of_copy)


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)
