"""The error for a package of the trellis extra that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from braze.errors import StateError

INSTALL = "in a clone of Braze, pip install '.[trellis]'"


@contextmanager
def needs_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StateError(f"this needs the trellis extra: {INSTALL} ({error})") from None
