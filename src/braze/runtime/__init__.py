"""Devices, their memory, and launch graphs."""

from braze.runtime.buffers import allocate, copy, fill, memory_usage
from braze.runtime.compiles import compile_count
from braze.runtime.devices import list_devices, properties, resolve_device
from braze.runtime.execution import grid, seed, synchronize
from braze.runtime.graph import LaunchGraph, profile, record
from braze.runtime.probe import DeviceProperties

__all__ = [
    "DeviceProperties",
    "LaunchGraph",
    "allocate",
    "compile_count",
    "copy",
    "fill",
    "grid",
    "list_devices",
    "memory_usage",
    "profile",
    "properties",
    "record",
    "resolve_device",
    "seed",
    "synchronize",
]
