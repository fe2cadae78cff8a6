"""Quantising a model's layers in place, and reporting which of them are quantised."""

import logging
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from braze import ops
from braze.errors import ArgumentError, ArgumentTypeError, BrazeWarning
from braze.nn.conv import CONVOLUTIONS, QuantizedConv
from braze.nn.linear import Linear, QuantizedLayer
from braze.nn.mapped import mapped_pages, page_out
from braze.nn.optimizers import note_replaced
from braze.nn.weight import WeightView
from braze.ops import checks

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("braze")
_NAMES_SHOWN = 3
_CLASSES: dict[type[nn.Module], type[QuantizedLayer]] = {nn.Linear: Linear, Linear: Linear}


@dataclass(frozen=True)
class QuantizationReport:
    """The modules of a model that hold a matrix, by name."""

    converted: dict[str, str]
    """The format of each quantised layer."""
    skipped: dict[str, str]
    """Why each of the others is not quantised."""
    nbytes: int
    """The memory of all the model's parameters."""

    def __str__(self) -> str:
        count, total = len(self.converted), len(self.converted) + len(self.skipped)
        lines = [f"{count} of {total} layers are quantised; parameters take {self.nbytes:,} bytes"]
        groups = defaultdict(list)
        for name, outcome in (self.converted | self.skipped).items():
            groups[outcome].append(name or "the model itself")
        for outcome, names in groups.items():
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"  {outcome}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return "\n".join(lines)


def quantize(
    model: Model,
    format: str | ops.WeightFormat = "int8",
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    *,
    convolutions: bool = False,
) -> Model:
    """Quantise each `nn.Linear` and `Conv1D` of `model` in place, and return the model.

    `filter_fn(module, name)` chooses among them. Layers stay the same objects, with their hooks.
    With `convolutions`, those that gain by it become int8 too, whatever the format.
    """
    _check_model(model)
    format = ops.weight_format(format)
    if not format.can_quantize:
        raise ArgumentError(f"format is {format.name!r}, which floats cannot be quantised to")
    if filter_fn is not None and not callable(filter_fn):
        raise ArgumentTypeError(f"filter_fn must be a function, not {type(filter_fn).__name__}")
    wanted = {
        name: layer
        for name, layer in _layers(model).items()
        if filter_fn is None or filter_fn(layer, name)
    }
    sharers = defaultdict(list)  # Not keyed by the tensor, which is to be freed once it is packed.
    for name, layer in wanted.items():
        is_chosen = convolutions or type(layer) not in CONVOLUTIONS
        if is_chosen and _packed(layer) is None and _obstacle(layer) is None:
            checks.floats(f"{name}.weight", layer.weight)
            if layer.weight.is_meta:
                raise ArgumentError(f"{name}.weight has no values yet; load the model first")
            sharers[id(layer.weight), (_quantized_classes() | CONVOLUTIONS)[type(layer)]].append(
                layer
            )
    replaced = [(_convert(x, kind, format), x[0]) for (_, kind), x in sharers.items()]
    in_use = set(map(id, model.parameters()))  # as a tied embedding is
    for reference, layer in replaced:
        if (old := reference()) is not None and id(old) not in in_use:
            note_replaced(old, layer)

    report = quantization_report(model)
    if _falls_short(wanted, format):
        warnings.warn(f"quantize to {format}: {report}", BrazeWarning, stacklevel=2)
    else:
        _log.info("%s", report)
    return model


def quantization_report(model: nn.Module) -> QuantizationReport:
    """Which layers of `model` are quantised now, and why the others are not."""
    _check_model(model)
    converted, skipped = {}, {}
    for name, layer in _layers(model).items():
        if (packed := _packed(layer)) is not None:
            converted[name] = str(packed.format)
        elif isinstance(layer, QuantizedLayer):
            skipped[name] = _obstacle(layer) or "written or replaced since it was quantised"
        else:
            hint = " (it needs convolutions=True)" if type(layer) in CONVOLUTIONS else ""
            skipped[name] = _obstacle(layer) or f"not chosen{hint}"
    parameters = [x for x in model.parameters() if not is_lazy(x)]
    held = [x.matrix if isinstance(x, WeightView) else x for x in parameters]
    nbytes = sum({id(x): x.nbytes for x in held}.values())
    return QuantizationReport(converted, skipped, nbytes)


def register_layer(plain: type[nn.Module], quantized: type[QuantizedLayer]) -> None:
    """Have `quantize` turn layers of exactly the class `plain` into `quantized`."""
    _CLASSES.update({plain: quantized, quantized: quantized})


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not {type(model).__name__}")


def _quantized_classes() -> dict[type[nn.Module], type[QuantizedLayer]]:
    """What each class of layer becomes."""
    classes = dict(_CLASSES)
    if (utils := sys.modules.get("transformers.pytorch_utils")) is not None:
        from braze.nn.conv1d import Conv1D

        classes |= {utils.Conv1D: Conv1D, Conv1D: Conv1D}
    return classes


def _matrices(module: nn.Module) -> list[Tensor]:
    return [x for x in module.parameters(recurse=False) if not is_lazy(x) and x.ndim > 1]


def _layers(model: nn.Module) -> dict[str, Any]:
    linear = tuple(_quantized_classes())
    return {name: x for name, x in model.named_modules() if isinstance(x, linear) or _matrices(x)}


def _packed(layer: nn.Module) -> ops.PackedWeight | None:
    return layer.packed if isinstance(layer, QuantizedLayer) else None


def _obstacle(layer: nn.Module) -> str | None:
    classes, kind = _quantized_classes() | CONVOLUTIONS, type(layer).__name__
    if not isinstance(layer, tuple(classes)):
        return f"{kind} is not a linear layer"
    if type(layer) not in classes:
        return f"{kind} is a subclass, which may compute something else"
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter and not isinstance(weight, WeightView):
        return "its weight is not a plain parameter"
    return QuantizedConv.obstacle(layer) if type(layer) in CONVOLUTIONS else None


def _convert(
    layers: list[Any], kind: type[QuantizedLayer], format: ops.WeightFormat
) -> weakref.ref[Tensor]:
    """Returns the old weight, which something else may still hold."""
    old = layers[0].weight
    weight = nn.Parameter(kind.wrap(kind.pack(old, format), old), old.requires_grad)
    for layer in layers:
        layer.__class__, layer.weight = kind, weight
    pages, reference = mapped_pages(old), weakref.ref(old)
    del old
    if reference() is None:
        page_out(pages)
    return reference


def _falls_short(wanted: dict[str, nn.Module], format: ops.WeightFormat) -> bool:
    """Whether a linear layer is not as asked, or most of the weights lie in other layers."""
    done = left = 0
    for layer in wanted.values():
        size = sum(matrix.numel() for matrix in _matrices(layer))
        packed = _packed(layer)
        if packed is not None and (
            packed.format.name == format.name or type(layer) in CONVOLUTIONS
        ):
            done += size
        elif isinstance(layer, tuple(_quantized_classes())):
            return True
        elif not isinstance(layer, nn.Embedding):
            left += size
    return done <= left
