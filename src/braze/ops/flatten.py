"""A packed weight as plain tensors and a string, which a traced graph can hold."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat
from braze.backends.base.formats import dtype_name, named_dtype
from braze.errors import ArgumentError
from braze.ops.matmul import pack_weight

_PLAIN = "tensor"
# Fields that say nothing of what a byte means.
_NOT_LAYOUT = {"device", "sliced"}

# A weight of each layout that has been seen, with meta tensors in place of its own.
_templates: dict[str, PackedWeight] = {}


def flatten_matrix(matrix: Tensor | PackedWeight) -> tuple[list[Tensor], str]:
    """The tensors of `matrix`, and its layout, which is the same in every process."""
    if isinstance(matrix, Tensor):
        return [matrix], _PLAIN
    id(matrix)  # Dynamo guards on what it sees read, and it does not look inside `_layout_of`.
    return _tensors_of(matrix), matrix.untraced(_layout_of)


def unflatten_matrix(tensors: Sequence[Tensor], layout: str) -> Any:
    """The inverse of `flatten_matrix`. It checks the tensors, since kernels trust a packed weight.

    A tensor may have been viewed as another dtype of the same size.
    """
    if layout == _PLAIN:
        return tensors[0]
    if layout not in _templates and tensors:  # The graph comes from another process.
        format, shape, gated, dtype, _ = json.loads(layout)
        zeros = torch.zeros(shape, dtype=named_dtype(dtype), device=tensors[0].device)
        _layout_of(pack_weight(zeros, WeightFormat.from_description(format), gated=gated))
    if (template := _templates.get(layout)) is None:
        raise ArgumentError(
            "this graph's weights were packed for another processor, backend or version of Braze; "
            "trace the model again here"
        )
    expected = _tensors_of(template)
    sizes = [[(x.shape, x.itemsize) for x in each] for each in (tensors, expected)]
    if sizes[0] != sizes[1] or len({x.device for x in tensors}) > 1:
        raise ArgumentError(f"these are not the tensors of a packed {list(template.shape)} weight")
    parts = (
        (x if x.dtype == like.dtype else x.view(like.dtype)).contiguous()
        for x, like in zip(tensors, expected, strict=True)
    )
    return replace(_with(template, parts), device=tensors[0].device)


def _fields_of(holder: PackedWeight | QuantizedMatrix) -> dict[str, Any]:
    """As `vars`, which Dynamo cannot trace in PyTorch 2.11."""
    return {each.name: getattr(holder, each.name) for each in fields(holder)}


def _tensors_of(holder: PackedWeight | QuantizedMatrix) -> list[Tensor]:
    tensors = []
    for value in _fields_of(holder).values():
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, QuantizedMatrix):
            tensors += _tensors_of(value)
    return tensors


def _with(holder: Any, tensors: Iterator[Tensor]) -> Any:
    parts = {
        name: next(tensors) if isinstance(value, Tensor) else _with(value, tensors)
        for name, value in _fields_of(holder).items()
        if isinstance(value, Tensor | QuantizedMatrix)
    }
    return replace(holder, **parts)


def _layout_of(weight: PackedWeight) -> str:
    tensors = _tensors_of(weight)
    values = [value for name, value in _fields_of(weight).items() if name not in _NOT_LAYOUT]
    facts = [value for value in values if not isinstance(value, Tensor | QuantizedMatrix)]
    facts += [type(weight).__name__, *(x.dtype for x in tensors)]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    dtype = dtype_name(weight.dtype)
    layout = json.dumps([weight.format.describe(), weight.shape, weight.gated, dtype, digest])
    if layout not in _templates:
        _templates[layout] = _with(weight, (x.to("meta") for x in tensors))
    return layout
