"""Starts or joins the ranks, has them load, and builds the engine that drives them."""

import queue
from contextlib import closing

import torch
import torch.distributed as dist

from braze import settings
from braze.distributed import groups
from braze.errors import ArgumentError, BrazeError, DeviceError, StateError
from braze.llm.cache.sizing import Capacity, fit_context, new_manager
from braze.llm.cache.spec import CacheSize
from braze.llm.engine.loader import Loaded, Speculation, warn_of_unread
from braze.llm.engine.loop import Engine
from braze.llm.engine.scheduler import Scheduler
from braze.llm.layers.loader import WeightLoader
from braze.llm.models import Model
from braze.llm.parallel import torchrun
from braze.llm.parallel.engine import ParallelEngine
from braze.llm.parallel.follower import FollowerEngine
from braze.llm.parallel.layout import Layout
from braze.llm.parallel.link import Listener
from braze.llm.parallel.mesh import rank_devices
from braze.llm.parallel.messages import Address, Allocate, Message, Ready, Setup
from braze.llm.parallel.processes import Processes, check_room
from braze.llm.parallel.ranks import Ranks
from braze.llm.parallel.worker import Worker
from braze.llm.progress import progress_bar
from braze.llm.sources.config import ModelConfig
from braze.llm.sources.source import Source
from braze.system.sockets import LOOPBACK


def load_on_ranks(
    source: Source,
    family: type[Model],
    config: ModelConfig,
    device: torch.device,
    capacity: Capacity,
    context: int,
    layout: Layout,
    rank: int | None,
    speculation: Speculation | None,
) -> Loaded:
    """`rank` is what `check_launch` gave."""
    current = settings.current()
    name = f"{family.__module__}:{family.__qualname__}"
    setup = Setup(source.path, name, layout, device.type, context, capacity)
    checkpoint = source.checkpoint(family.ignored_weights(config))
    weights = WeightLoader(checkpoint, current.quantization, device)
    vision = family.load_vision(config, weights)

    world = None if rank is None else torchrun.join(setup, config)
    engine: Engine
    if rank and world is not None:
        engine, sizes = _follow(setup, rank, world)
        return Loaded(engine, sizes.context, sizes.weight_bytes, vision, weights.quantization)

    processes = Processes() if world is None else None
    ranks = Ranks(current.comm_timeout, processes)
    try:
        members = _assemble(ranks, setup, processes, world)
        warn_of_unread(
            source.path, checkpoint.unread.intersection(*(each.unread for each in members))
        )
        pools = list(dict.fromkeys(pool for each in members for pool in each.pools))
        size = CacheSize(*map(min, zip(*(each.cache_size for each in members), strict=True)))
        context = fit_context(context, size.tokens)
        weight_bytes = sum(each.weight_bytes for each in members if each.replica == 0)
        ranks.broadcast(Allocate(pools, size, context, weight_bytes))
        ranks.is_starting = False
        caches = [new_manager(pools, size, device, capacity) for _ in range(layout.data)]
        schedulers = [
            Scheduler(cache, layout.pipeline, speculation.start(cache) if speculation else None)
            for cache in caches
        ]
        engine = ParallelEngine(
            ranks, members, layout, schedulers, config.vocab_size, has_followers=rank == 0
        )
    except BaseException as error:
        ranks.close(
            error if isinstance(error, BrazeError) else StateError("rank 0 gave up loading")
        )
        raise
    return Loaded(engine, context, weight_bytes, vision, weights.quantization)


def check_launch(layout: Layout, device: torch.device) -> int | None:
    """Refuse ranks that cannot run here. Returns this process's rank, if it is one of them."""
    name = settings.current().device
    if not dist.is_available():
        raise DeviceError("this build of PyTorch has no torch.distributed")
    groups.backend_for(device)
    if device.type != "cpu" and ":" in name:
        raise ArgumentError(
            f"each rank takes a device of its own, so device cannot be {name}; "
            "choose them with BRAZE_VISIBLE_DEVICES"
        )
    launch = torchrun.launched_as()
    if launch is None:
        check_room(layout.ranks)
        rank_devices(device.type, layout.ranks)
        return None
    if launch[1] != layout.ranks:
        raise ArgumentError(
            f"{launch[1]} ranks were launched, but the layout needs {layout.ranks}: "
            f"{layout.tensor} tensor x {layout.pipeline} pipeline x {layout.data} data"
        )
    return launch[0]


def _assemble(
    ranks: Ranks, setup: Setup, processes: Processes | None, world: dist.ProcessGroup | None
) -> list[Ready]:
    """Get every rank connected and loaded."""
    with closing(Listener(LOOPBACK if world is None else torchrun.driver_host(world))) as listener:
        if processes is not None:
            processes.start(setup, listener.address)
        elif world is not None:
            worker = Worker(setup, 0, groups.gather(listener.address, world)[0], lambda: world)
            worker.start()
            ranks.on_close = worker.finish
        ranks.gather(listener, setup.layout.ranks)
    replies = []
    with progress_bar("Loading", setup.layout.ranks) as advance:
        for _ in range(setup.layout.ranks):
            replies.append(ranks.receive())
            advance(1)
    return sorted((each for each in replies if isinstance(each, Ready)), key=lambda each: each.rank)


def _follow(setup: Setup, rank: int, world: dist.ProcessGroup) -> tuple[Engine, Allocate]:
    torchrun.driver_host(world)
    address = groups.gather(Address("", 0, b""), world)[0]
    inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
    worker = Worker(setup, rank, address, lambda: world, inbox.put)
    worker.start()
    engine = FollowerEngine(worker, inbox)
    try:
        while not isinstance(sizes := engine.receive(), Allocate):
            pass
    except BaseException:
        engine.close()
        raise
    return engine, sizes
