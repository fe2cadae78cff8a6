"""Starts or joins the ranks, has them load, and builds the engine that drives them."""

import queue
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed as dist

from braze import settings
from braze.distributed import groups
from braze.errors import ArgumentError, BrazeError, DeviceError, StateError
from braze.llm.engine import Engine
from braze.llm.loader import (
    Capacity,
    Loaded,
    context_length,
    fit_context,
    new_scheduler,
    warn_of_unread,
)
from braze.llm.models import read_config
from braze.llm.parallel import torchrun
from braze.llm.parallel.engine import ParallelEngine
from braze.llm.parallel.follower import FollowerEngine
from braze.llm.parallel.layout import plan_layout
from braze.llm.parallel.link import Address, Listener
from braze.llm.parallel.mesh import rank_devices
from braze.llm.parallel.messages import Allocate, Ready, Setup
from braze.llm.parallel.processes import LOOPBACK, Processes, check_room
from braze.llm.parallel.ranks import Ranks
from braze.llm.parallel.worker import Worker
from braze.llm.progress import progress_bar
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles
from braze.llm.weights import WeightLoader


def load_on_ranks(
    folder: Path,
    device: torch.device,
    capacity: Capacity,
    sizes: tuple[int, int, int],
    split_experts: bool | None,
) -> Loaded:
    """`sizes` are those of tensor, pipeline and data parallelism."""
    current = settings.current()
    family, config = read_config(folder)
    layout = plan_layout(config, *sizes, split_experts)
    context = context_length(config, capacity)
    setup = Setup(folder, layout, device.type, current, context, capacity)
    rank = _check_launch(setup, device)
    checkpoint = Checkpoint(folder, family.unused_weights)
    tokenizer = Tokenizer(TokenizerFiles.from_folder(folder))
    weights = WeightLoader(checkpoint, current.quantization, device, lambda _: None)
    vision = family.load_vision(config, weights)

    world = None if rank is None else torchrun.join(setup, config)
    engine: Engine
    if rank and world is not None:
        engine, plan = _follow(setup, rank, world, tokenizer)
        return Loaded(engine, tokenizer, config, plan.context, plan.weight_bytes, vision)

    processes = Processes() if world is None else None
    ranks = Ranks(current.comm_timeout, processes)
    try:
        members = _assemble(ranks, setup, processes, world)
        warn_of_unread(folder, checkpoint.unread.intersection(*(each.unread for each in members)))
        pages, context = fit_context(min(each.cache_tokens for each in members), context)
        weight_bytes = sum(each.weight_bytes for each in members if each.replica == 0)
        ranks.broadcast(Allocate(pages, context, weight_bytes))
        ranks.is_starting = False
        schedulers = [new_scheduler(pages, device, capacity) for _ in range(layout.data)]
        engine = ParallelEngine(
            ranks,
            members,
            layout,
            schedulers,
            tokenizer,
            config.vocab_size,
            has_followers=rank == 0,
        )
    except BaseException as error:
        ranks.close(
            error if isinstance(error, BrazeError) else StateError("rank 0 gave up loading")
        )
        raise
    return Loaded(engine, tokenizer, config, context, weight_bytes, vision)


def _check_launch(setup: Setup, device: torch.device) -> int | None:
    """Refuse ranks that cannot run here. Returns this process's rank, if it is one of them."""
    layout = setup.layout
    if not dist.is_available():
        raise DeviceError("this build of PyTorch has no torch.distributed")
    groups.backend_for(device)
    if device.type != "cpu" and ":" in setup.settings.device:
        raise ArgumentError(
            f"each rank takes a device of its own, so device cannot be {setup.settings.device}; "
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
    return sorted(each for each in replies if isinstance(each, Ready))


def _follow(
    setup: Setup, rank: int, world: dist.ProcessGroup, tokenizer: Tokenizer
) -> tuple[Engine, Allocate]:
    torchrun.driver_host(world)
    address = groups.gather(Address("", 0, b""), world)[0]
    news: queue.SimpleQueue[object] = queue.SimpleQueue()
    worker = Worker(setup, rank, address, lambda: world, news.put)
    worker.start()
    engine = FollowerEngine(worker, news, tokenizer)
    try:
        while not isinstance(plan := engine.receive(), Allocate):
            pass
    except BaseException:
        engine.close()
        raise
    return engine, plan
