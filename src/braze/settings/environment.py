"""Noticing that the environment has changed, at a cost that every operator call can bear."""

import os
import time

from braze.settings.declarations import Settings
from braze.settings.schema import PREFIX

_LISTING_SECONDS = 0.001
_ALIASES = {alias for name in Settings.model_fields for alias in Settings.about(name).aliases}


def is_setting(variable: str) -> bool:
    """Whether an environment variable is one of ours, or an alias of one."""
    return variable.startswith(PREFIX) or variable in _ALIASES


class EnvironmentSnapshot:
    """The environment's names, and the values of those that settings depend on."""

    def __init__(self) -> None:
        self._names = list(os.environ)
        self._values = [
            (name, os.environ.get(name))
            for name in self._names
            if is_setting(name) or name == "XDG_CACHE_HOME"
        ]
        self._listed_at = time.monotonic()

    def is_current(self) -> bool:
        """Whether the settings would read as they did.

        Counts and values are compared each time. Only a listing of the names shows that one
        variable came as another went, and that is slow enough to do once a millisecond.
        """
        if len(os.environ) != len(self._names):
            return False
        for name, value in self._values:
            if os.environ.get(name) != value:
                return False
        if (now := time.monotonic()) - self._listed_at >= _LISTING_SECONDS:
            if list(os.environ) != self._names:
                return False
            self._listed_at = now
        return True
