"""The function being written, so that `a + b` knows where its instruction goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from llvmlite import ir


class Trace(NamedTuple):
    """The builder, and the two facts about the target that values themselves depend on."""

    builder: ir.IRBuilder
    converts_float16: bool
    register_class: str | None


_trace: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def current() -> Trace:
    return _trace.get()


def builder() -> ir.IRBuilder:
    return _trace.get().builder
