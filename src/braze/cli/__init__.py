"""The `braze` command. Text goes to stdout; progress, figures and errors go to stderr."""

import io
import sys
import warnings

from braze.cli.commands import app
from braze.errors import BrazeError
from braze.system.console import use_utf8


def main() -> None:
    """Run the command line. An error that the user can cause is one message, with no traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"braze: warning: {message}\n"
    use_utf8()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what the console cannot show.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="braze")
    except UnicodeDecodeError as error:
        sys.exit(f"braze: error: the input is not valid {error.encoding}: {error.reason}")
    except BrazeError as error:
        sys.exit(f"braze: error: {error}")
