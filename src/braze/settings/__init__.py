"""Braze's settings. An override beats the environment, which beats the default."""

from braze.settings.declarations import Settings
from braze.settings.scope import Description, current, describe, fix, override, pinned

__all__ = ["Description", "Settings", "current", "describe", "fix", "override", "pinned"]
