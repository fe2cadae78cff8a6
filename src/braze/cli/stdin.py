"""What the user pipes in: the text of a prompt, or the turns of a conversation."""

import errno
import io
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from braze.errors import ArgumentError, warn_once

MAX_CHARACTERS = 1 << 26
WAIT_SECONDS = 2.0
_BOM = "\ufeff"


def read_prompt(argument: str | None) -> str:
    """The piped text, then `argument`. Only `-` reads from a terminal."""
    terminal = sys.stdin is not None and sys.stdin.isatty()
    if argument == "-":
        return _read_all(announces_wait=not terminal)
    if not argument:
        text = "" if terminal else _read_all()
        if not text:
            raise ArgumentError("the prompt is empty: give one after the model, or pipe it in")
        return text
    if terminal:
        return argument
    if _is_idle():
        warn_once("stdin is open but silent, so it is left out; a PROMPT of - waits for it")
        return argument
    text = _read_all().rstrip()
    return f"{text}\n\n{argument}" if text else argument


def read_turns() -> Iterator[str]:
    """What is entered at a terminal, or else each line that is not blank."""
    if sys.stdin is None:
        return
    if sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty()):
        from braze.cli.terminal import read_entries

        yield from read_entries()
    else:
        yield from filter(None, (line.removeprefix(_BOM).strip() for line in sys.stdin))


def _read_all(*, announces_wait: bool = True) -> str:
    if sys.stdin is None:
        return ""
    notice = "braze: waiting for the end of stdin; add < /dev/null if there is no input"
    timer = threading.Timer(WAIT_SECONDS, lambda: print(notice, file=sys.stderr))
    if announces_wait:
        timer.start()
    try:
        text = sys.stdin.read(MAX_CHARACTERS + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves stdin open for writing only.
            return ""
        raise ArgumentError(f"stdin cannot be read: {error}") from None
    finally:
        timer.cancel()
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"stdin holds more than {MAX_CHARACTERS:,} characters")
    return text.removeprefix(_BOM)


def _is_idle() -> bool:
    """Whether stdin was merely left open, as ssh, CI runners and `subprocess` leave it.

    Silence alone does not show that, since a pipeline's first command may be slow. Only Linux
    tells the two apart, so elsewhere stdin is always awaited.
    """
    if sys.stdin is None or sys.platform != "linux":
        return False
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:
        return False

    def is_silent(seconds: float) -> bool:
        return not select.select([descriptor], [], [], seconds)[0]

    return is_silent(0) and not _is_output_of_a_command(descriptor) and is_silent(WAIT_SECONDS)


def _is_output_of_a_command(descriptor: int) -> bool:
    """Whether it is a pipe that a process of this session has as its stdout."""
    pipe = Path(f"pipe:[{os.fstat(descriptor).st_ino}]")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            in_session = os.getsid(int(process.name)) == os.getsid(0)
            if in_session and (process / "fd" / "1").readlink() == pipe:
                return True
    return False
