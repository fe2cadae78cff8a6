"""The CPU and memory limits that Linux control groups, v1 or v2, put on this process."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from braze.system.files import read_text

_PROC = Path("/proc/self")


class MemoryLimit(NamedTuple):
    """One group's limit, and how much of it is left, in bytes."""

    total: int
    free: int


def cpu_quota() -> float | None:
    """Return the tightest quota, in cores, or None if there is none."""
    quotas = []
    for group in _groups("cpu"):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        quota = quota or read_text(group / "cpu.cfs_quota_us")
        period = period or read_text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # No quota reads "max" or "-1".
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limits() -> Iterator[MemoryLimit]:
    """Yield the limit of each enclosing group that has one."""
    for group in _groups("memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes")
        if limit.isdigit():
            held = max(int(used or 0) - _page_cache(group), 0)
            yield MemoryLimit(int(limit), max(int(limit) - held, 0))


def _page_cache(group: Path) -> int:
    """Bytes that count as used, but that the kernel gives back on demand."""
    stats = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
    # In v1 only the total_ figures include the groups below.
    return sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of its ancestors, whose limits bind too."""
    memberships = {}
    for line in read_text(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in read_text(_PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in memberships and (kind == "cgroup2" or controller in options.split(",")):
            member = memberships[kind]
            # A container may see only its own group, mounted as the top.
            inside = member.relative_to(root) if member.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, group) for group in (inside, *inside.parents))
