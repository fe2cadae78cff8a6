"""Rebuilding a packed weight from its stored form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from braze.backends.base import PackedWeight, QuantizedMatrix, WeightFormat
from braze.backends.base.formats import named_dtype
from braze.backends.base.weights import PORTABLE, Facts
from braze.errors import ArgumentError, BrazeError
from braze.ops import checks, dispatch
from braze.ops.matmul import pack_weight
from braze.ops.selection import REFERENCE


def restore_weight(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> PackedWeight:
    """The weight whose `stored()` gave these, on the tensors' device. Nothing is rounded again."""
    try:
        return _restore(_facts(description, tensors), description["layout"], tensors)
    except BrazeError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"this is not a stored weight ({error!r})") from error


def _facts(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Facts:
    (rows, columns), gated = description["shape"], bool(description["gated"])
    if not all(type(size) is int and size >= 0 for size in (rows, columns)) or rows % (1 + gated):
        raise ArgumentError(f"a stored weight cannot have shape {description['shape']}")
    dtype = named_dtype(description["dtype"])
    checks.choice("a stored weight's dtype", dtype, checks.FLOATS)
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) != 1:
        raise ArgumentError("a stored weight must have tensors, and all on one device")
    format = WeightFormat.from_description(description["format"])
    return Facts(format, rows, columns, gated, dtype, devices.pop())


def _restore(facts: Facts, layout: object, tensors: Mapping[str, Tensor]) -> PackedWeight:
    shape = facts.out_features, facts.in_features
    backend = REFERENCE if facts.dtype == torch.float64 else dispatch.backend_for(facts.device)
    if "order" in tensors:
        checks.tensor("order", tensors["order"], (torch.int32,), ("columns",))
        ranked = tensors["order"].sort().values
        places = torch.arange(len(ranked), device=facts.device).clamp(max=facts.in_features)
        if len(ranked) < facts.in_features or (ranked != places).any():
            raise ArgumentError("a stored order must name each column once")
    if layout != PORTABLE:
        return backend.restore_weight(facts, layout, tensors)
    if not facts.format.is_quantized:
        checks.tensor("values", tensors["values"], (facts.dtype,), shape)
        return pack_weight(tensors["values"], facts.format, gated=facts.gated)
    matrix = QuantizedMatrix(facts.format, facts.in_features, **tensors)
    if matrix.shape != shape:
        raise ArgumentError(f"the stored codes have {matrix.shape[0]} rows, not {shape[0]}")
    return backend.pack_quantized(matrix, facts.gated, facts.dtype)
