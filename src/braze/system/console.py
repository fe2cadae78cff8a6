"""The standard streams."""

import io
import os
import select
import sys
from contextlib import suppress
from pathlib import Path


def use_utf8() -> None:
    """Give Windows's files and pipes UTF-8, as its console has, unless the user chose an encoding.

    Python would use the ANSI code page, which lacks most characters.
    """
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                errors = "strict" if stream is sys.stdin else stream.errors
                stream.reconfigure(encoding="utf-8", errors=errors)


def is_stdin_idle(seconds: float) -> bool:
    """Whether stdin was merely left open, as ssh, CI runners and `subprocess` leave it.

    Silence for `seconds` does not show that, since a pipeline's first command may be slow. Only
    Linux tells the two apart, so elsewhere stdin is never idle.
    """
    if sys.platform != "linux":
        return False
    try:
        descriptor = sys.stdin.fileno()
    except (AttributeError, io.UnsupportedOperation):  # It is None if it was closed.
        return False

    def is_silent(seconds: float) -> bool:
        return not select.select([descriptor], [], [], seconds)[0]

    def is_output_of_a_command() -> bool:
        pipe = Path(f"pipe:[{os.fstat(descriptor).st_ino}]")
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # It has ended, or is another user's.
                in_session = os.getsid(int(process.name)) == os.getsid(0)
                if in_session and (process / "fd" / "1").readlink() == pipe:
                    return True
        return False

    return is_silent(0) and not is_output_of_a_command() and is_silent(seconds)
