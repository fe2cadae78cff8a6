"""Telling whether a launcher has started the ranks already, and joining them."""

import os
import socket

import psutil
import torch.distributed as dist

from braze import settings
from braze.distributed import groups
from braze.errors import ArgumentError
from braze.llm.parallel.messages import Setup
from braze.llm.sources.config import ModelConfig
from braze.system import host
from braze.system.sockets import LOOPBACK

_SHARED_SETTINGS = (
    "quantization",
    "kv_cache_dtype",
    "paged_kv",
    "comm_backend",
    "host_allreduce",
    "host_pipeline",
    "overlap",
    "overlap_chunks",
    "overlap_split_ratio",
    "shard_embedding",
    "group_by_topology",
)


def launched_as() -> tuple[int, int] | None:
    """This process's rank, and how many there are, if a launcher started several."""
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return None
    return (rank, size) if size > 1 else None


def join(setup: Setup, config: ModelConfig) -> dist.ProcessGroup:
    """A gloo group of all ranks, once they are found to want the same."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    world = groups.host_group(groups.world(), None)  # Some ranks may take minutes longer to load.
    own = {"the layout": setup.layout, "the model": config.model_dump(), "context": setup.context}
    own["the kind of device"] = setup.device_type
    own |= {name: getattr(settings.current(), name) for name in _SHARED_SETTINGS}
    first, *others = groups.gather(own, world)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other[name] != first[name]]:
            raise ArgumentError(f"ranks 0 and {rank} differ in {', '.join(differing)}")
    return world


def driver_host(world: dist.ProcessGroup) -> str:
    """On rank 0, the address of its own at which the other ranks reach it."""
    if len(set(groups.gather(host.identity(), world))) == 1:
        return LOOPBACK
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    for address in psutil.net_if_addrs().get(interface, ()):
        if address.family in (socket.AF_INET, socket.AF_INET6):
            return str(address.address)
    return os.environ.get("MASTER_ADDR") or socket.gethostname()
