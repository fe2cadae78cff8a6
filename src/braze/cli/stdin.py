"""What the user pipes in: the text of a prompt, or the turns of a conversation."""

import errno
import os
import sys
import threading
from collections.abc import Iterator

from braze.errors import ArgumentError, warn_once
from braze.system.console import is_stdin_idle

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
    if is_stdin_idle(WAIT_SECONDS):
        warn_once("stdin is open but silent, so it is left out; a PROMPT of - waits for it")
        return argument
    text = _read_all().rstrip()
    return f"{text}\n\n{argument}" if text else argument


def is_interactive() -> bool:
    """Whether somebody types at a terminal, and can see a prompt there."""
    return bool(sys.stdin and sys.stdin.isatty()) and (sys.stdout.isatty() or sys.stderr.isatty())


def read_turns() -> Iterator[str]:
    """Each line that is not blank."""
    return filter(None, (line.removeprefix(_BOM).strip() for line in sys.stdin or ()))


def _read_all(*, announces_wait: bool = True) -> str:
    if sys.stdin is None:
        return ""
    notice = f"braze: waiting for the end of stdin; add < {os.devnull} if there is no input"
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
