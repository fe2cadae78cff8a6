"""Devices, memory, the kernel cache and launch graphs."""

from braze.runtime.compiles import compile_count
from braze.runtime.graph import LaunchGraph, profile, record

__all__ = ["LaunchGraph", "compile_count", "profile", "record"]
