"""A rank that `processes.py` started. It lives as long as its parent's link does."""

import importlib
import os
import sys
import warnings

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from braze import settings
from braze.distributed import groups
from braze.llm.parallel.messages import Warned, decode_launch
from braze.llm.parallel.worker import Worker
from braze.system.processes import has_left
from braze.system.sockets import HAS_LIBUV_STORE

_PARENT_SECONDS = 0.5


def main() -> None:
    launch = decode_launch(sys.stdin.buffer.read())
    rank, address, size = launch.rank, launch.address, launch.setup.layout.ranks

    def join_world() -> dist.ProcessGroup:
        groups.load_library()
        store = TCPStore(address.host, launch.store_port, use_libuv=HAS_LIBUV_STORE)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        return groups.world()

    importlib.import_module(launch.format_module)
    try:
        with settings.override(**launch.settings):
            worker = Worker(launch.setup, rank, address, join_world)
    except ConnectionError:  # The parent has gone already.
        return
    warnings.showwarning = lambda message, *_, **__: worker.link.send(Warned(str(message)))
    worker.start()
    # A fork of the parent would keep the link open after the parent's death.
    while not worker.link.ended.wait(_PARENT_SECONDS):
        if has_left(launch.parent):
            break
    os._exit(0)  # The worker may be waiting for another rank.


if __name__ == "__main__":
    main()
