"""The `braze` command. Text goes to stdout; progress, figures and errors go to stderr."""

import sys
import warnings

from braze.cli.commands import app
from braze.errors import BrazeError


def main() -> None:
    """Run the command line. An error that the user can cause is one message, with no traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"braze: warning: {message}\n"
    try:
        app(prog_name="braze")
    except BrazeError as error:
        sys.exit(f"braze: error: {error}")
