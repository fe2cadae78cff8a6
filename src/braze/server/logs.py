"""The server's log, on stderr. No request ever waits for it to be written."""

import logging
import queue
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

_MAX_QUEUED_RECORDS = 10_000
_FLUSH_SECONDS = 1
_STDERR = 2
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")

_log = logging.getLogger("braze.server")


class _Formatter(logging.Formatter):
    """Only a record's first line starts at the margin, so no message can pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        text = _CONTROL_CHARACTERS.sub(" ", super().format(record)).rstrip().replace("\n", "\n  ")
        return f"{time.removesuffix('+00:00')}Z {record.levelname} {text}"


class _BackgroundHandler(logging.Handler):
    """Writes on a thread, since a paused terminal or an unread pipe would stop the event loop."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_Formatter())
        self._queue: queue.SimpleQueue[str | threading.Event | None] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write, name="braze-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_RECORDS:
            self._dropped += 1
        else:
            self._report_dropped()
            self._queue.put(self.format(record))

    def wait_until_written(self) -> None:
        self._report_dropped()
        self._queue.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def close(self) -> None:
        self._queue.put(None)
        super().close()

    def _report_dropped(self) -> None:
        dropped, self._dropped = self._dropped, 0
        if dropped:
            message = f"{dropped} lines of this log were dropped, since stderr was not being read"
            notice = logging.makeLogRecord({"levelname": "WARNING", "msg": message})
            self._queue.put(self.format(notice))

    def _write(self) -> None:
        # Not `sys.stderr`: Python cannot exit while a blocked thread holds that one's lock.
        encoding = getattr(sys.stderr, "encoding", None)
        with (
            suppress(OSError),
            open(_STDERR, "w", encoding=encoding, errors="replace", closefd=False) as stderr,
        ):
            while (item := self._queue.get()) is not None:
                if isinstance(item, str):
                    with suppress(OSError):  # A full disk may have room for the next line.
                        print(item, file=stderr, flush=True)
                else:
                    item.set()


@contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    """Prints the server's records from `level` up, and the warnings of what it runs on."""
    handler = _BackgroundHandler()
    handler.setLevel(level.upper())
    levels = {_log: logging.DEBUG}
    levels |= {logging.getLogger(name): logging.WARNING for name in ("uvicorn", "asyncio")}
    for logger, lowest in levels.items():
        logger.addHandler(handler)
        logger.setLevel(max(lowest, handler.level))
        logger.propagate = False
    try:
        yield
    finally:
        flush()
        for logger in levels:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True
        handler.close()


def flush() -> None:
    """Call this before the process ends. It gives up on a stderr that nobody reads."""
    for handler in _log.handlers:
        if isinstance(handler, _BackgroundHandler):
            handler.wait_until_written()
