"""`braze info`."""

import dataclasses
import json
import platform
from collections.abc import Iterable
from typing import Any

import torch

import braze
from braze import settings
from braze.distributed import topology
from braze.ops.dispatch import describe_backends
from braze.runtime.devices import free_bytes, list_devices
from braze.runtime.processor import compute_units, processor
from braze.system.cpus import numa_nodes


def report(*, as_json: bool) -> None:
    facts = _gather()
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        _print(facts)


def _gather() -> dict[str, Any]:
    host = processor()
    return {
        "versions": {
            "braze": braze.__version__,
            "torch": torch.__version__,
            "python": platform.python_version(),
            "system": platform.platform(terse=True),
        },
        "processor": {
            **dataclasses.asdict(host),
            "features": sorted(host.features),
            "compute_units": compute_units(),
        },
        "devices": [{"name": str(each), "free_bytes": free_bytes(each)} for each in list_devices()],
        "topology": _topology(),
        "backends": describe_backends(),
        "settings": [dataclasses.asdict(each) for each in settings.describe()],
    }


def _topology() -> dict[str, Any]:
    devices = list_devices()
    links = topology.links([topology.locate(device) for device in devices])
    return {
        "host": platform.node(),
        "numa_nodes": numa_nodes(),
        "links": links,
        "linked_groups": [
            [str(devices[index]) for index in group] for group in topology.linked_groups(links)
        ],
    }


def _print(facts: dict[str, Any]) -> None:
    host = facts["processor"]
    caches = ", ".join(f"L{level} {host[f'l{level}_bytes'] >> 10:,} KiB" for level in (1, 2, 3))
    print(", ".join(f"{name} {version}" for name, version in facts["versions"].items()))
    _section(
        "Processor",
        [
            ("name", f"{host['name']} ({host['architecture']})"),
            ("cores", f"{host['physical_cores']} physical, {host['logical_cores']} logical"),
            ("threads used", str(host["compute_units"])),
            ("caches", caches),
        ],
    )
    _section(
        "Devices", [(d["name"], f"{d['free_bytes'] / 1e9:.1f} GB free") for d in facts["devices"]]
    )
    layout = facts["topology"]
    nodes = layout["numa_nodes"].items()
    _section(
        "Topology",
        [
            ("host", layout["host"]),
            *((f"NUMA node {node}", f"{len(cpus)} CPUs") for node, cpus in nodes),
            ("linked groups", " | ".join(map(" ".join, layout["linked_groups"]))),
        ],
    )
    _section("Backends", facts["backends"].items())
    _section("Settings", [(s["variable"], s["value"], s["source"]) for s in facts["settings"]])


def _section(title: str, rows: Iterable[tuple[str, ...]]) -> None:
    """Plain columns, which are never wrapped or cut: they get pasted into bug reports."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print(f"\n{title}")
    for row in table:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
