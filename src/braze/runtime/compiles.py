"""A count and a log of compilations, so that "nothing compiled" can be checked."""

import logging

_compiled: list[str] = []


def note_compile(name: str, seconds: float) -> None:
    """Record that a backend compiled a kernel, as opposed to loading it from the cache."""
    _compiled.append(name)
    logging.getLogger("braze").debug("compiled %s in %.0f ms", name, seconds * 1e3)


def compile_count() -> int:
    """How many kernels this process has compiled."""
    return len(_compiled)
