"""Refusing the step of an optimiser that holds a weight which `quantize` has replaced.

The old parameter cannot become the new one in place: a tied embedding, another model or the caller
may hold it for its exact values.
"""

import weakref
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from braze.errors import StateError

_former_layers: Any = WeakIdKeyDictionary()


def note_replaced(old: Tensor, layer: nn.Module) -> None:
    """`old` is still held, though it is no longer the weight of `layer`."""
    _watch_steps()
    _former_layers[old] = weakref.ref(layer)


@cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: Optimizer, *_: object) -> None:
    if not _former_layers:
        return
    held = {id(each): each for group in optimizer.param_groups for each in group["params"]}
    layers = [_former_layers[each]() for each in held.values() if each in _former_layers]
    for weight in (layer.weight for layer in layers if layer is not None):
        if weight.requires_grad and weight.grad is not None and id(weight) not in held:
            raise StateError(
                "this optimiser was made before braze.quantize replaced the model's weights, so "
                "it would not train them; make it again, or freeze them with requires_grad_(False)"
            )
