"""What a rank settles with the others before loading: its device, cores, position and groups."""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from braze import settings
from braze.distributed import groups, topology
from braze.distributed.pipe import Pipe
from braze.distributed.reducers import Reducer, reducer_for
from braze.errors import DeviceError
from braze.llm.parallel.layout import Layout, Shard, split
from braze.runtime.devices import list_devices
from braze.runtime.processor import compute_units, usable_cores
from braze.system import host
from braze.system.cpus import bind

_CPU = torch.device("cpu")


def rank_devices(kind: str, count: int) -> list[torch.device]:
    """A device for each of a host's `count` ranks."""
    if kind == "cpu":
        return [_CPU] * count
    present = [device for device in list_devices() if device.type == kind]
    if count > len(present):
        raise DeviceError(
            f"{count} ranks on this host need a device each, but it has {len(present)}: "
            f"{', '.join(map(str, present))}"
        )
    return present[:count]


def take_cores(places: Sequence[topology.Place], rank: int) -> int:
    """Bind this thread, and those that it starts, to the rank's share. Returns how many to use."""
    own, is_set = places[rank], settings.current().compute_units is not None
    # PyTorch's thread count is no guide here: torchrun sets it to 1.
    available = compute_units() if is_set else usable_cores()
    rivals = [n for n, place in enumerate(places) if (place.host, place.cpus) == own[:2]]
    cores = topology.cores(own.cpus)
    if len(rivals) > len(cores):
        return 1
    turn = rivals.index(rank)
    share = split(len(cores), len(rivals))[turn]
    cpus = frozenset().union(*(cores[index] for index in share))
    if is_set and available > len(cpus):  # The setting asks for efficiency cores too.
        cpus = cpus.union(sorted(own.cpus.difference(*cores))[turn :: len(rivals)])
    bind(cpus)
    if is_set:
        return min(available, len(cpus))
    return max(min(len(share), available // len(rivals)), 1)  # A CPU quota may allow fewer.


def choose_device(kind: str, world: dist.ProcessGroup) -> torch.device:
    hosts, rank = groups.gather(host.identity(), world), dist.get_rank()
    device = rank_devices(kind, hosts.count(hosts[rank]))[hosts[:rank].count(hosts[rank])]
    if device != _CPU:
        torch.accelerator.set_device_index(device)
    return device


class Mesh:
    """All ranks make theirs together. A reducer or the pipe is None if nothing is split so."""

    def __init__(self, layout: Layout, places: Sequence[topology.Place]) -> None:
        current, rank = settings.current(), dist.get_rank()
        self.device = places[rank].device
        self.tenants = sum(  # The ranks that draw on this one's memory.
            (place.host, place.device) == (places[rank].host, self.device) for place in places
        )
        self._groups: list[dist.ProcessGroup] = []
        if current.group_by_topology:
            teams = topology.arrange(topology.links(places), layout.tensor)
        else:
            teams = [list(run) for run in split(layout.ranks, layout.ranks // layout.tensor)]
        grid = torch.tensor(teams).view(layout.data, layout.pipeline, layout.tensor)
        replica, stage, index = (grid == rank).nonzero()[0].tolist()
        self.shard = Shard(layout, replica, stage, index)
        self._stage_ranks: list[int] = grid[replica, :, index].tolist()

        self.tensor_reducer = self._reducer(grid) if layout.tensor > 1 else None
        self.expert_reducer = self._reducer(grid.movedim(0, 2)) if layout.splits_experts else None
        self._pipe = None
        if layout.pipeline > 1:
            device = _CPU if current.host_pipeline else self.device
            # A stage waits for as long as those before it compute; the driver notices silence.
            group = self._group(grid.movedim(1, 2), current.host_pipeline, is_timed=False)
            self._pipe = Pipe(group, device)

    def receive_hidden(self, hidden: torch.Tensor) -> None:
        """Take the residual stream from the stage before."""
        assert self._pipe is not None
        self._pipe.receive(hidden, self._stage_ranks[self.shard.stage - 1])

    def send_hidden(self, hidden: torch.Tensor) -> None:
        """Pass the residual stream on to the next stage, unless a sum in it has failed."""
        assert self._pipe is not None
        self.check()
        self._pipe.send(hidden, self._stage_ranks[self.shard.stage + 1])

    def check(self) -> None:
        for reducer in (self.tensor_reducer, self.expert_reducer):
            if reducer is not None:
                reducer.check()

    def close(self) -> None:
        for group in self._groups:
            with contextlib.suppress(ValueError):  # The script has destroyed them all already.
                dist.destroy_process_group(group)

    def _reducer(self, grid: torch.Tensor) -> Reducer:
        group = self._group(grid, settings.current().host_allreduce, is_timed=True)
        return reducer_for(group, self.device)

    def _group(self, grid: torch.Tensor, on_host: bool, *, is_timed: bool) -> dist.ProcessGroup:
        """The ranks along the last dimension of `grid` that include this one."""
        backend = "gloo" if on_host else groups.backend_for(self.device)
        timeout = groups.comm_timeout() if is_timed else None
        self._groups.append(groups.own_group(grid.flatten(0, 1).tolist(), backend, timeout))
        return self._groups[-1]
