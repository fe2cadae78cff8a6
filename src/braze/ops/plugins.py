"""All that a plugin's author imports, and the loading of the plugins that are installed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base import (
    Backend,
    PackedWeight,
    calls,
    expert_calls,
    recurrent_calls,
    sparse_calls,
)
from braze.errors import ArgumentTypeError, warn_once
from braze.runtime.graph import submit_on_host
from braze.runtime.modules import on_device

__all__ = [
    "Backend",
    "PackedWeight",
    "Plugin",
    "calls",
    "expert_calls",
    "recurrent_calls",
    "sparse_calls",
    "submit_on_host",
]

_GROUP = "braze.backends"
_RESERVED = ("auto", "cpu", "triton", "reference")
# A kernel that overlooked one of these fields would give a wrong result and no error.
_FEATURES = ("allowed", "down_bias", "expert_scales", "gate_up_bias", "sinks")


@dataclass(frozen=True)
class Plugin:
    """Kernels for some operators on one type of device. The usual backend runs the rest.

    `kernels[type(call)](call, outs)` writes the results of a call that `accepts` is true of. A call
    that sets a field such as `sinks`, or has "latents" or an "integer_cache", comes only if
    `features` lists that.
    """

    description: str
    device_type: str
    kernels: calls.Launchers
    accepts: Callable[[calls.Call], bool] = lambda _: True
    features: Collection[str] = ()

    def __post_init__(self) -> None:
        for kind, kernel in self.kernels.items():
            if not (isinstance(kind, type) and issubclass(kind, calls.Call) and callable(kernel)):
                raise ArgumentTypeError(
                    f"kernels must map kinds of call, such as calls.Norm, to functions, "
                    f"not {kind!r} to {kernel!r}"
                )


class Overlay(NamedTuple):
    """An installed `Plugin`, which gets first refusal of each call."""

    name: str
    plugin: Plugin

    def describe(self) -> str:
        operators = ", ".join(kind.__name__ for kind in self.plugin.kernels)
        return f"{self.plugin.description} (plugin: {operators} on {self.plugin.device_type})"

    def serves(self, device: torch.device) -> bool:
        return device.type == self.plugin.device_type

    def takes(self, call: calls.Call) -> bool:
        if type(call) not in self.plugin.kernels:
            return False
        features = [name for name in _FEATURES if getattr(call, name, None) is not None]
        if isinstance(call, calls.PagedAttention) and call.value_cache is None:
            features.append("latents")
        if isinstance(call, calls.PagedAttention | calls.WriteKv):
            features += [] if call.key_cache.is_floating_point() else ["integer_cache"]
        return set(features).issubset(self.plugin.features) and self.plugin.accepts(call)

    def run(self, call: calls.Call, outs: Sequence[Tensor]) -> None:
        if outs and not outs[0].numel():
            return
        kernel, device = self.plugin.kernels[type(call)], next(call.tensors()).device

        def work() -> None:
            with on_device(device):
                kernel(call, outs)

        submit_on_host(f"{self.name} {type(call).__name__}", work)


class Broken(NamedTuple):
    """A plugin that did not load."""

    reason: str


@cache
def installed() -> dict[str, Backend | Overlay | Broken]:
    """Load every plugin, in order of name. One that fails costs a warning and nothing more."""
    found: dict[str, Backend | Overlay | Broken] = {}
    for entry in sorted(metadata.entry_points(group=_GROUP), key=lambda entry: entry.name):
        name = entry.name.lower()  # As the backend setting is.
        if name in _RESERVED or name in found:
            warn_once(f"the plugin {entry.value} is ignored, since the name {name} is taken")
            continue
        try:
            found[name] = _load(name, entry)
        except (Exception, SystemExit) as error:
            reason = f"the plugin {name} failed to load ({type(error).__name__}: {error})"
            found[name] = Broken(reason)
            warn_once(f"{reason}; going on without it")
    return found


def _load(name: str, entry: metadata.EntryPoint) -> Backend | Overlay:
    loaded = entry.load()
    if isinstance(loaded, Plugin):
        return Overlay(name, loaded)
    if not (isinstance(loaded, type) and issubclass(loaded, Backend)):
        raise ArgumentTypeError(f"{entry.value} is neither a Plugin nor a subclass of Backend")
    backend: Backend = loaded()
    backend.name = name
    return backend
