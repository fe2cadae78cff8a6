"""A model's tensors, whatever kind of file holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from braze import ops

Matrix = torch.Tensor | ops.QuantizedMatrix
Stamp = tuple[int, int, int, int]


def stamp(path: Path) -> Stamp | None:
    """What a write to the file changes, even one that then sets its times back. None if absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Checkpoint(ABC):
    """Tensors under transformers' names and in its layout, read one at a time.

    A `shape` is what the config implies; if the tensor has another, or is absent, that is an error.

    Attributes:
        stamps: Of each file that decides the tensors, from before any of it was read.
        scheme: What the weights are quantised as, such as "Q4_K_M" or "awq". None for floats.
        column_multiple: Every matrix can be cut at multiples of this many columns.
        widened: The quantised tensors that `read_matrix` gives as floats.
    """

    scheme: str | None = None
    column_multiple: int = 1
    widened: frozenset[str] = frozenset()

    def __init__(
        self, path: Path, stamps: Mapping[Path, Stamp | None], names: Iterable[str]
    ) -> None:
        self.path, self.stamps = path, stamps  # Errors name that folder or file.
        self._names = frozenset(names)
        self.unread = set(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @abstractmethod
    def sizes(self) -> dict[str, tuple[int, int]]:
        """The element count of each tensor, and the bytes that it takes in the file."""

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        """The part of a tensor that `runs` give, one for each dimension, as floats."""

    def read_matrix(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> Matrix:
        """Like `read`, but with the file's own codes. Columns are cut at `column_multiple`.

        For a stack of experts, `shape` and `runs` have three dimensions, and the codes are the
        experts' rows, one expert after another.
        """
        return self.read(name, shape, runs)
