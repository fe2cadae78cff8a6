"""What the driver and the ranks tell each other, encoded as MessagePack."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import torch

from braze import errors
from braze.llm.cache.sizing import Capacity
from braze.llm.cache.spec import CacheSize, Retention
from braze.llm.engine.plan import ChunkResult, StepPlan, StepResult
from braze.llm.parallel.layout import Layout


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes


class Setup(msgspec.Struct):
    """What a worker starts with."""

    path: Path
    family: str  # module:class
    layout: Layout
    device_type: str
    context: int
    capacity: Capacity


class Launch(msgspec.Struct):
    """For a process that the driver starts, on its standard input."""

    setup: Setup
    format_module: str  # Importing it registers the format that the settings name.
    settings: dict[str, Any]
    rank: int
    address: Address
    store_port: int
    parent: int


class _Message(msgspec.Struct, tag=True, array_like=True): ...


class Ready(_Message):
    """From a worker that has loaded its weights."""

    rank: int
    replica: int
    pools: list[Retention]  # that its layers use
    cache_size: CacheSize  # that it has room for
    weight_bytes: int
    unread: set[str]


class Allocate(_Message):
    """The driver's answer, once all are ready."""

    pools: list[Retention]  # in the order in which plans number them
    cache_size: CacheSize
    context: int
    weight_bytes: int


class Layers(_Message):
    """The layers that take adapters: a rank's own, and then all, from the driver to followers."""

    shapes: dict[str, tuple[int, int]]


class Run(_Message):
    """For every rank of a replica."""

    number: int
    plan: StepPlan


class Done(_Message):
    """From one rank of the last stage."""

    number: int
    result: StepResult


class Update(msgspec.Struct, array_like=True):
    serial: int  # Sequences are numbered in the order in which they were added.
    prompt_hash: int
    cached_tokens: int | None
    end: int
    result: ChunkResult


class Progress(_Message):
    """What sequences gained in a step, for ranks that run the driver's script too."""

    updates: list[Update]


class Warned(_Message):
    text: str


class Failed(_Message):
    kind: str
    text: str
    notes: list[str]

    @classmethod
    def of(cls, error: errors.BrazeError) -> Self:
        kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
        return cls(kind.__name__, str(error), getattr(error, "__notes__", []))

    def error(self) -> errors.BrazeError:
        error: errors.BrazeError = getattr(errors, self.kind)(self.text)
        for note in self.notes:
            error.add_note(note)
        return error


class Close(_Message):
    """From the driver, last of all."""


Message = Ready | Allocate | Layers | Run | Done | Progress | Warned | Failed | Close


def _to_plain(value: Path | torch.Tensor) -> object:
    if isinstance(value, Path):
        return bytes(value)
    return value.shape[1], value.float().contiguous().cpu().numpy().data  # Always a matrix.


def _from_plain(kind: type, plain: Any) -> object:
    if kind is Path:
        return Path(os.fsdecode(plain))
    width, data = plain
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, width)


encode = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode
decode = msgspec.msgpack.Decoder(Message, dec_hook=_from_plain).decode
decode_launch = msgspec.msgpack.Decoder(Launch, dec_hook=_from_plain).decode
