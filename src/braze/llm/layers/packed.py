"""A model's packed weights, taken from the weight cache or added to it."""

import gc
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from braze import ops, settings
from braze.backends.cpu.compiler import toolchain
from braze.backends.cpu.target import current_target
from braze.errors import ModelError, warn_once
from braze.llm.sources.checkpoint import Checkpoint, Stamp, stamp
from braze.ops.dispatch import backend_for
from braze.runtime.cache import source_digest
from braze.runtime.processor import processor
from braze.runtime.weight_cache import weight_cache

Built = TypeVar("Built")
Weights = list[ops.PackedWeight]

# With the kernels, all the code that decides what is packed.
_PACKAGES = "llm/sources", "llm/layers", "ops", "backends/base", "backends/reference"
_SAMPLES, _SAMPLE_BYTES = 128, 4096
# How coarse a file's times may be: where they have fractions of a second, and where not.
_TICK_SECONDS, _WHOLE_TICK_SECONDS = 0.02, 2.0


class PackedWeights:
    """What a loader has packed, by key. `entry` is what `WeightCache.get` gave for `stored`."""

    def __init__(
        self, checkpoint: Checkpoint, entry: tuple[Any, list[torch.Tensor]] | None = None
    ) -> None:
        self.has_new = False
        self._checkpoint = checkpoint
        self._records: dict[str, Any] = entry[0] if entry else {}
        self._tensors = entry[1] if entry else []
        self._used: dict[str, tuple[Weights, list[str], list[str]]] = {}
        self._warnings: list[str] = []

    def get(self, key: object, pack: Callable[[], Weights]) -> Weights:
        """What `pack` gives. If that is cached, it is not called, but its effects are repeated."""
        if record := self._records.get(repr(key)):
            stored, read, self._warnings = record
            weights = [
                ops.restore_weight(description, {x: self._tensors[at] for x, at in places.items()})
                for description, places in stored
            ]
            self._checkpoint.unread.difference_update(read)
        else:
            unread, self._warnings, self.has_new = set(self._checkpoint.unread), [], True
            weights = pack()
            read = sorted(unread - self._checkpoint.unread)
        for message in self._warnings:
            warn_once(message)
        self._used[repr(key)] = weights, read, self._warnings
        return weights

    def warn(self, message: str) -> None:
        """From within `pack`: say this now, and at each start that finds the result cached."""
        self._warnings.append(message)

    def stored(self) -> tuple[Any, list[torch.Tensor]]:
        records: dict[str, Any] = {}
        tensors: list[torch.Tensor] = []
        for key, (weights, read, warnings) in self._used.items():
            stored = []
            for description, parts in (weight.stored(native=True) for weight in weights):
                places = {name: len(tensors) + index for index, name in enumerate(parts)}
                stored.append((description, places))
                tensors += parts.values()
            records[key] = stored, read, warnings
        return records, tensors


def build_cached(
    build: Callable[[PackedWeights], Built],
    checkpoint: Checkpoint,
    config_fields: dict[str, Any],
    format: ops.WeightFormat,
    device: torch.device,
    part: str = "",
) -> Built:
    """`build` a model, or one `part` of it, on weights that are mapped from the cache.

    If any had to be packed, it is built again once they are saved, so that it shares them too.
    """
    cache = weight_cache()
    stamps = [each for each in checkpoint.stamps.values() if each]
    if cache.max_bytes == 0 or _has_changed(checkpoint) or not _is_cached_on(device):
        built = build(PackedWeights(checkpoint))
        _check_not_rewritten(checkpoint)
        return built
    scheme = checkpoint.scheme if format.is_quantized else None
    label = " ".join(filter(None, [str(checkpoint.path), scheme or format.name, part]))
    key = f"{label} {current_target().name}"
    used = format, format.table_format, format.last_mlp_format or format
    formats = [ops.weight_format(each).describe() for each in used]
    samples = [_sample(path) for path, opened in checkpoint.stamps.items() if opened]
    facts = stamps, samples, config_fields, formats, toolchain(), source_digest(*_PACKAGES)
    origin = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()

    entry = cache.get(key, origin)
    if entry is None:
        _wait_for_tick(stamps)
    packed = PackedWeights(checkpoint, entry)
    built = build(packed)
    _check_not_rewritten(checkpoint)
    if not packed.has_new or _has_changed(checkpoint):
        return built
    if not cache.put(key, origin, label, *packed.stored()):
        return built
    del built, packed, entry
    gc.collect()  # The two copies must not be resident together.
    return build(PackedWeights(checkpoint, cache.get(key, origin)))


def _is_cached_on(device: torch.device) -> bool:
    # Sliced weights lie on the NUMA nodes of the threads that packed them; a file's pages cannot.
    is_placed = processor().numa_nodes > 1 and settings.current().weight_layout == "sliced"
    return device.type == "cpu" and backend_for(device).name == "cpu" and not is_placed


def _has_changed(checkpoint: Checkpoint) -> bool:
    """Since it was opened. What it gives may then be of the old files, or of both."""
    return any(stamp(path) != opened for path, opened in checkpoint.stamps.items())


def _check_not_rewritten(checkpoint: Checkpoint) -> None:
    """A new link or mode changes only the last field of a stamp, and leaves the contents alone."""
    for path, opened in checkpoint.stamps.items():
        if opened and (now := stamp(path)) and now[:-1] != opened[:-1]:
            raise ModelError(f"{path} changed while it was being read; load the model again")


def _sample(path: Path) -> str:
    """Tells apart files with one stamp, as in images that are built with fixed times."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        for place in range(_SAMPLES):
            file.seek(size * place // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _wait_for_tick(stamps: list[Stamp]) -> None:
    """A second write within a tick of the file system's clock would leave a stamp the same."""
    changed = max((each[-1] for each in stamps), default=0)
    tick = _TICK_SECONDS if changed % 10**9 else _WHOLE_TICK_SECONDS
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))
