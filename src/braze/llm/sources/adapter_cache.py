"""The adapters that have been read, kept for as long as their files stay the same."""

import os
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from braze.errors import ArgumentError, ArgumentTypeError, ModelError
from braze.llm.sources.adapter import FILES, Adapter, LayerShapes, locate_adapter, read_adapter

ADAPTER_BYTES = 1 << 30
"""Beyond this, the least recently used adapters go, unless a request uses them."""

# File times may be this coarse, so a younger file could change again without their showing it.
_SETTLED_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class LoRARequest:
    """Asks for the PEFT adapter at `lora_path`, a folder or a name on the Hugging Face hub.

    The name and the id are the caller's own labels: an adapter is known by its contents.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | os.PathLike) or self.lora_path == "":
            raise ArgumentTypeError(
                f"lora_path must be a folder or a hub name, not {self.lora_path!r:.80}"
            )


class AdapterCache:
    """Holds the most recently used, up to a limit. Requests keep alive those that they use."""

    def __init__(self, layers: LayerShapes) -> None:
        self._layers = layers
        self._by_stamp: WeakValueDictionary[Hashable, Adapter] = WeakValueDictionary()
        self._by_digest: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._recent: list[Adapter] = []  # The latest first.
        self._folders: set[str] = set()  # The paths that have named a folder.

    def load(self, request: LoRARequest) -> Adapter:
        """Threads may race here: at worst, an adapter is read twice."""
        if not self._layers:
            raise ArgumentError("only a model of a native family takes LoRA adapters")
        folder, now = self._locate(request.lora_path), time.time_ns()
        stamp = _stamp(folder)
        adapter = self._by_stamp.get(stamp)
        if adapter is None:
            adapter = read_adapter(folder, self._layers)
            if _stamp(folder) != stamp:
                raise ModelError(f"the adapter in {folder} changed while it was being read")
            adapter = self._by_digest.setdefault(adapter.digest, adapter)
            times = [moment for _, *moments in stamp for moment in moments]
            if times and all(abs(now - each) > _SETTLED_NANOSECONDS for each in times):
                self._by_stamp[stamp] = adapter
        recent = list(dict.fromkeys([adapter, *self._recent]))
        while len(recent) > 1 and sum(each.nbytes for each in recent) > ADAPTER_BYTES:
            recent.pop()
        self._recent = recent
        return adapter

    def _locate(self, path: str | os.PathLike[str]) -> Path:
        """A folder that goes, such as `adapters/sql`, must not give way to the hub's namesake."""
        if isinstance(path, str) and os.path.isdir(path):  # noqa: PTH112 (it never raises)
            self._folders.add(path)
        return locate_adapter(Path(path) if str(path) in self._folders else path)


def _stamp(folder: Path) -> tuple[tuple[Hashable, int, int], ...]:
    """Each file's identity, and its two times of change. Empty if one cannot be looked at."""
    try:
        stats = {folder / file: (folder / file).stat() for file in FILES}
    except OSError:
        return ()
    return tuple(
        ((path, each.st_ino, each.st_size), each.st_mtime_ns, each.st_ctime_ns)
        for path, each in stats.items()
    )
