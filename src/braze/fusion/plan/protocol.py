"""What a builder and an optimization must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from braze.fusion.frame import Frame
from braze.fusion.operation import Operation

# A launch costs about as much as moving this many bytes.
_LAUNCH_BYTES = 1 << 16


class Optimization(ABC):
    """A way to carry out a run of operations, whatever their sizes and scalars."""

    @abstractmethod
    def prepare(self, operations: Sequence[Operation]) -> Callable[[Frame], None]:
        """Return what runs these operations. It is kept for as long as their sizes recur.

        It must give the frame the result of each operation that outlives the last.
        """

    def state(self) -> Any:
        """Plain data, fit for JSON, from which the builder's `restore` makes this again."""
        return None


class Builder(ABC):
    """Takes consecutive operations for as long as it is open, and offers to run the first few.

    When all have closed, the ready one with the highest score wins. `reset` comes before each run.
    """

    name: str
    is_open: bool

    @abstractmethod
    def reset(self) -> None:
        """Forget all operations, and open."""

    @abstractmethod
    def add(self, operation: Operation) -> None:
        """Take the next operation, or close."""

    @abstractmethod
    def __len__(self) -> int:
        """How many operations, from the first, the optimization would run."""

    @property
    def is_ready(self) -> bool:
        """Whether `build` may be called."""
        return len(self) > 0

    @property
    @abstractmethod
    def score(self) -> float:
        """What the optimization saves, on the scale of `savings`."""

    @abstractmethod
    def build(self) -> Optimization:
        """The optimization on offer."""

    @abstractmethod
    def restore(self, state: Any) -> Optimization:
        """The optimization that gave this state, perhaps in another process."""


def traffic_saved(operations: Sequence[Operation]) -> int:
    """The bytes that eager PyTorch reads and writes, less those of one kernel for them all."""
    ids = {operation.id for operation in operations}
    reads = [operand for operation in operations for operand in operation.operands]
    needed = {operand for operand in reads if operand.source not in ids}
    unwritten = (each.result for each in operations if not each.outlives(operations[-1]))
    saved = sum(each.layout.nbytes for each in reads) - sum(each.layout.nbytes for each in needed)
    return saved + sum(layout.nbytes for layout in unwritten)


def savings(operations: Sequence[Operation]) -> int:
    """The score for running these as one kernel: traffic saved, and launches counted as bytes."""
    return traffic_saved(operations) + _LAUNCH_BYTES * (len(operations) - 1) if operations else 0
