"""Text on its way to a terminal."""

import os
import sys
from typing import TextIO

# Each control character but the newline and the tab becomes its picture, as ␛ for the escape.
_PICTURES: dict[int, str | None] = {code: chr(0x2400 + code) for code in range(0x20)}
_PICTURES |= {0x7F: "\u2421"} | dict.fromkeys(range(0x80, 0xA0), "\ufffd")
_PICTURES |= str.maketrans({"\n": "\n", "\t": "\t", "\r": None})


def escaped(text: str) -> str:
    """Whatever it held, a terminal will only show it."""
    return text.translate(_PICTURES)


def can_dim(file: TextIO) -> bool:
    if not file.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    from rich.console import detect_legacy_windows

    return not detect_legacy_windows()  # That console shows the codes themselves.


def dimmed(text: str) -> str:
    return f"\x1b[2m{text}\x1b[22m"


def notice(text: str) -> None:
    """What is not part of an answer."""
    text = escaped(text)
    print(dimmed(text) if can_dim(sys.stderr) else text, file=sys.stderr, flush=True)
