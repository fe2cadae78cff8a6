"""Printing of the "braze" logger's debug records while the debug setting is on."""

import functools
import logging
import sys
from collections.abc import Callable


class _Stderr(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time: progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"braze: {self.format(record)}\n")


@functools.cache
def print_debug_records(debugging: Callable[[], bool]) -> None:
    """From now on, print each record that is logged while `debugging()` holds.

    A logger's level is global, while the setting can differ by thread. So the level stays low,
    and a filter gives the application's own handlers only what they would have seen anyway.
    """
    logger = logging.getLogger("braze")
    level = logger.level
    handler = _Stderr()
    handler.addFilter(lambda _: debugging())
    logger.addHandler(handler)
    logger.addFilter(lambda record: debugging() or record.levelno >= (level or logging.root.level))
    logger.setLevel(logging.DEBUG)
