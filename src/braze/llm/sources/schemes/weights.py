"""Gathers a checkpoint's tensors into quantised weights, under the names that floats have."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from braze import ops
from braze.errors import ArgumentError, ModelError
from braze.llm.sources.schemes.config import Scheme
from braze.llm.sources.schemes.layer import Layer, Layout
from braze.llm.sources.schemes.scaled import Integers
from braze.llm.sources.schemes.stored import StoredTensor

_PIECE = 1 << 23  # Weights that are unpacked at a time.
_SMALLEST_CUT, _LARGEST_CUT = 32, 128  # The groups that kernels take lie between.
_LONGEST_MODULE = 256  # In characters.
_PART = re.compile(
    r"(?P<module>.*)\.(?P<own>qweight|qzeros|scales|g_idx)|"
    r"(?P<weight>.*(?:\.weight|_proj))_"
    r"(?P<suffix>packed|shape|scale|scale_inv|zero_point|g_idx|blocks|scales)"
)
# How the scheme would round activations and the KV cache. No weight depends on these.
_ACTIVATION_PART = re.compile(
    r"([._](input|output|activation)|\.(q|k|v|kv|prob))_(scale|zero_point|scale_ub|global_scale)$"
)


class QuantizedWeight:
    """A matrix, or a stack of experts' matrices, in the one of `layouts` that its tensors fit."""

    def __init__(self, parts: Mapping[str, StoredTensor], layouts: Sequence[Layout]) -> None:
        self._parts = parts
        self.nbytes = sum(part.nbytes for part in parts.values())
        self._stack = _stack_shape(parts)
        self._first = _fitting_layer(self._parts_of(0), layouts)
        self.shape = *self._stack, self._first.rows, self._first.columns
        self.column_multiple = max(math.gcd(self._first.block[1], _LARGEST_CUT), _SMALLEST_CUT)

    def error(self, problem: str) -> ModelError:
        return self._first.codes.error(problem)

    def read(self, *runs: range) -> ops.QuantizedMatrix:
        """The part that `runs` give. Experts' rows follow each other."""
        experts, rows, columns = runs if self._stack else (range(1), *runs)
        step, layout = max(_PIECE // max(len(columns), 1), 1), self._first.layout
        layers = (layout.reader(self._parts_of(expert), layout) for expert in experts)
        try:
            pieces = [
                layer.read(rows[start : start + step], columns)
                for layer in layers
                for start in range(0, len(rows), step)
            ] or [self._first.read(range(0), columns)]
            return pieces[0] if len(pieces) == 1 else ops.QuantizedMatrix.cat(pieces)
        except ArgumentError as error:
            raise self.error(f"is damaged: {error}") from None

    def _parts_of(self, expert: int) -> Mapping[str, StoredTensor]:
        if not self._stack:
            return self._parts
        return {name: part.item(expert) for name, part in self._parts.items()}


def gather_weights(
    tensors: Mapping[str, StoredTensor], scheme: Scheme | None
) -> tuple[dict[str, StoredTensor], dict[str, QuantizedWeight]]:
    """The tensors that stand alone, and the weights that the others make up, by name."""
    layouts = scheme.layouts if scheme else ()
    if not layouts:
        for name, tensor in tensors.items():
            if name.endswith((".qweight", ".weight_packed", ".weight_blocks", "_proj_blocks")):
                raise tensor.error("is of a quantised layer, but the config names no such scheme")
    if scheme is None:
        return dict(tensors), {}

    plain: dict[str, StoredTensor] = {}
    parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if layouts and (found := _PART.fullmatch(name)):
            weight, part = found["weight"], found["suffix"] or found["own"]
            if parts[weight or f"{found['module']}.weight"].setdefault(part, tensor) is not tensor:
                raise tensor.error(f"is its layer's second {part}")
        elif not _ACTIVATION_PART.search(name):
            plain[name] = tensor
    for name in parts.keys() & plain.keys():
        parts[name]["weight"] = plain.pop(name)
    modules = {name.removesuffix("weight") for name in parts}
    for name, tensor in plain.items():
        owners = (name[: dot.end()] for dot in re.finditer(r"\.", name[:_LONGEST_MODULE]))
        if any(owner in modules and name != f"{owner}bias" for owner in owners):
            raise tensor.error("changes a quantised layer in a way that Braze does not know")
    return plain, {name: QuantizedWeight(each, layouts) for name, each in parts.items()}


def _stack_shape(parts: Mapping[str, StoredTensor]) -> tuple[int, ...]:
    """How many experts the parts hold along their first dimension; () for a single matrix."""
    stack: tuple[int, ...] = ()
    for name, ndim in (("weight", 3), ("packed", 3), ("blocks", 4)):
        if name in parts and len(parts[name].shape) == ndim:
            stack = parts[name].shape[:1]
    for part in parts.values():
        if not part.nbytes:
            raise part.error("is empty")
        if part.shape[: len(stack)] != stack:
            raise part.error(f"has shape {list(part.shape)}, but its layer has {stack[0]} experts")
    return stack


def _fitting_layer(parts: Mapping[str, StoredTensor], layouts: Sequence[Layout]) -> Layer:
    """Shapes choose, since a config's patterns are of the names that some library gives modules."""
    layers, errors = [], []
    for layout in layouts:
        try:
            layers.append(layout.reader(parts, layout))
        except ModelError as error:
            errors.append(str(error))
    if not layers:
        raise ModelError("; or else ".join(list(dict.fromkeys(errors))[:3]))
    # A code that has a byte to itself means the same at any width.
    readings = {(each.block, type(each) is Integers or each.layout.bits) for each in layers}
    if len(readings) > 1:
        raise layers[0].codes.error("fits several of the config's group sizes or bit widths")
    return max(layers, key=lambda each: (each.layout.bits, not each.layout.symmetric))
