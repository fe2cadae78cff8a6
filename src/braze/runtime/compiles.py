"""Compilations: a count and a log of them, and a limit on the time that they take."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_compiled: list[str] = []
_budget: ContextVar["CompileBudget | None"] = ContextVar("compile budget", default=None)


class OverBudget(Exception):  # noqa: N818 - not an error: whoever set the budget has another way.
    """A kernel is not in the cache, and there is no time left to compile it."""


@dataclass
class CompileBudget:
    """The time that a caller will wait for kernels. A compile that starts within it finishes."""

    seconds: float

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _budget.set(self)
        try:
            yield
        finally:
            _budget.reset(token)


def check_budget() -> None:
    """Raise `OverBudget` if a kernel may not be compiled now."""
    if (budget := _budget.get()) is not None and budget.seconds <= 0:
        raise OverBudget


def note_compile(name: str, seconds: float) -> None:
    """Record that a backend compiled a kernel, as opposed to loading it from the cache."""
    _compiled.append(name)
    if (budget := _budget.get()) is not None:
        budget.seconds -= seconds
    logging.getLogger("braze").debug("compiled %s in %.0f ms", name, seconds * 1e3)


def compile_count() -> int:
    """How many kernels this process has compiled."""
    return len(_compiled)
