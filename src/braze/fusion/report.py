"""What a block of code fused, and what it did not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from braze.fusion.rules.table import READ_ONLY, ROWS, Function


def name_of(function: Any) -> str:
    """An operator's name in the table, or else PyTorch's."""
    if function in ROWS:
        return ROWS[function].name
    name = getattr(function, "__name__", type(function).__name__)
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


class Report:
    """Counts, which are complete once the block has ended. Printing it gives the details."""

    def __init__(self) -> None:
        self.fused_ops = 0
        """Operations that ran inside Braze's kernels, or a builder's of your own."""
        self.kernels = 0
        """The launches that they took."""
        self.dropped_ops = 0
        """Operations that never ran, since nothing held or used their results."""
        self.bytes_saved = 0
        """Memory that eager PyTorch would have read or written, and that was not."""
        self.plans_built = 0
        """How often the builders ran, since no plan was known."""
        self.fused: Counter[tuple[str, tuple[str, ...]]] = Counter()
        """Runs, by the builder's name and the operations' names."""
        self.unfused: Counter[tuple[str, str]] = Counter()
        """Calls left to PyTorch, by name and reason."""
        self.drains: Counter[str] = Counter()
        """What made the queue run."""
        self.seconds_saved = 0.0
        """What the kernels that have been timed took less than PyTorch's."""
        self.warm_up_steps = 0
        """Steps that waited for their kernel, or were timed against PyTorch."""
        self.passed: defaultdict[Function, int] = defaultdict(int)

    def close(self) -> None:
        """Name the calls that went straight through, which were only counted at the time."""
        for function, count in self.passed.items():
            if function in ROWS:
                self.unfused[name_of(function), "its tensors are small"] += count
            elif function not in READ_ONLY:
                self.unfused[name_of(function), "it has no fused form"] += count
        self.passed.clear()

    def include(self, inner: "Report") -> None:
        """Add the counts of a replay, or of a block that ran inside this one."""
        self.fused_ops += inner.fused_ops
        self.kernels += inner.kernels
        self.dropped_ops += inner.dropped_ops
        self.bytes_saved += inner.bytes_saved
        self.plans_built += inner.plans_built
        self.seconds_saved += inner.seconds_saved
        self.warm_up_steps += inner.warm_up_steps
        counters: Any = (self.fused, inner.fused), (self.unfused, inner.unfused)
        for ours, theirs in (*counters, (self.drains, inner.drains)):
            for key, count in theirs.items():
                ours[key] += count

    def __str__(self) -> str:
        fused = ((f"{by}: {', '.join(names)}", n) for (by, names), n in self.fused.most_common())
        unfused = ((f"{name}: {why}", n) for (name, why), n in self.unfused.most_common())
        summary = (
            f"{self.fused_ops} operations fused into {self.kernels} kernels, "
            f"saving {self.bytes_saved / 2**20:,.1f} MiB of memory traffic"
        )
        if self.dropped_ops:
            summary += f"; {self.dropped_ops} more were dropped, since nothing used their results"
        sections = {"Fused": fused, "Not fused": unfused, "Drained by": self.drains.most_common()}
        return "\n".join([summary, *(x for each in sections.items() for x in _section(*each))])


def _section(title: str, counts: Iterable[tuple[str, int]]) -> list[str]:
    lines = [f"{count:8} x {label}" for label, count in counts]
    return [f"{title}:", *lines] if lines else []
