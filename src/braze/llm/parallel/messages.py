"""What the driver and the workers tell each other."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from braze.errors import BrazeError
from braze.llm.loader import Capacity
from braze.llm.outputs import Logprob
from braze.llm.parallel.layout import Layout
from braze.llm.scheduler import Chunk
from braze.settings import Settings

Logits = npt.NDArray[np.float32]  # Tensors are slow to pickle.


class Setup(NamedTuple):
    """What a worker starts with."""

    folder: Path
    layout: Layout
    device_type: str
    settings: Settings
    context: int
    capacity: Capacity


class Ready(NamedTuple):
    """From a worker that has loaded its weights."""

    rank: int
    replica: int
    cache_tokens: int  # that it has room for
    weight_bytes: int
    unread: set[str]


class Allocate(NamedTuple):
    """The driver's answer, once all are ready."""

    pages: int
    context: int
    weight_bytes: int


class Step(NamedTuple):
    """For every rank of a replica."""

    number: int
    chunks: list[Chunk]
    scores: bool  # The logits of all tokens of its one chunk are wanted.
    replica_tokens: list[int]  # in this step, of the replicas that share the experts


class Result(NamedTuple):
    """From one rank of the last stage. `logits` has the rows that were asked for, in order."""

    number: int
    tokens: list[int]
    logits: Logits


class Progress(NamedTuple):
    """What a sequence gained, for ranks that run the driver's script too."""

    serial: int
    prompt_hash: int
    token: int | None = None
    logprobs: dict[int, Logprob] | None = None
    prompt_logits: tuple[int, Logits] | None = None  # from a position on
    cached_tokens: int | None = None


class Warned(NamedTuple):
    text: str


class Failed(NamedTuple):
    error: BrazeError


class Close(NamedTuple):
    """From the driver, last of all."""
