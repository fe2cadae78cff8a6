"""What a rank does: load its part of the model, then take the steps that the driver sends."""

import pkgutil
import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import closing

import torch
import torch.distributed as dist

from braze import settings
from braze.distributed import groups, topology
from braze.errors import BrazeError, RankError
from braze.llm.cache.sizing import cache_size
from braze.llm.cache.storage import page_bytes
from braze.llm.engine.plan import StepPlan
from braze.llm.engine.runner import Runner
from braze.llm.engine.warm_up import warm_up
from braze.llm.layers.loader import WeightLoader
from braze.llm.layers.packed import PackedWeights, build_cached
from braze.llm.models import Model, read_config
from braze.llm.parallel.link import POLL_SECONDS, Link, connect
from braze.llm.parallel.mesh import Mesh, choose_device, take_cores
from braze.llm.parallel.messages import (
    Address,
    Allocate,
    Close,
    Done,
    Failed,
    Layers,
    Message,
    Ready,
    Run,
    Setup,
)
from braze.llm.parallel.stage import Stage
from braze.llm.parallel.weights import ShardLoader
from braze.llm.sources.source import open_source
from braze.ops import checks

# After a failure, a worker notices in this time, unless it waits for a rank that has stopped.
_PARTING_SECONDS = 2.0


class Worker(threading.Thread):
    """Keeps the settings that it was made under.

    `join_world` gives a gloo group of all ranks. `on_message` gets every message but the steps.
    """

    def __init__(
        self,
        setup: Setup,
        rank: int,
        address: Address,
        join_world: Callable[[], dist.ProcessGroup],
        on_message: Callable[[Message], None] = lambda _message: None,
    ) -> None:
        super().__init__(name="braze-rank", daemon=True)
        self._setup, self._rank, self._settings = setup, rank, settings.current()
        self._join_world, self._on_message = join_world, on_message
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        timeout = self._settings.comm_timeout
        self.link = Link(connect(address, rank, min(timeout, 600)), self._deliver, timeout)

    def run(self) -> None:
        try:
            with settings.pinned(self._settings), torch.inference_mode():
                self._work()
        except BrazeError as error:
            self.link.send(Failed.of(error))
        except Exception as error:
            wrapped = RankError(f"{type(error).__name__}: {error}")
            wrapped.add_note(traceback.format_exc())
            self.link.send(Failed.of(wrapped))

    def finish(self, has_failed: bool) -> None:
        """Hang up, and wait for the steps that have come.

        A thread that returns from PyTorch while the interpreter exits would abort the process.
        """
        self.link.close()
        patience = _PARTING_SECONDS if has_failed else self._settings.comm_timeout
        if threading.current_thread() is not self:  # Any thread may collect garbage.
            self.join(min(patience, threading.TIMEOUT_MAX))

    def _deliver(self, message: Message) -> None:
        if isinstance(message, Run | Allocate | Close | Failed):
            self._inbox.put(message)
        if not isinstance(message, Run):
            self._on_message(message)

    def _receive(self) -> Message | None:
        """The driver's next message, or None if there will be none."""
        while True:
            has_ended = self.link.ended.is_set()
            try:
                return self._inbox.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if has_ended:
                    return None

    def _work(self) -> None:
        setup, world = self._setup, self._join_world()
        device = choose_device(setup.device_type, world)
        threads = take_cores(groups.gather(topology.locate(device), world), self._rank)
        torch.set_num_threads(threads)
        with (
            settings.pinned(self._settings.model_copy(update={"compute_units": threads})),
            closing(Mesh(setup.layout, groups.gather(topology.locate(device), world))) as mesh,
        ):
            try:
                stage, unread = self._load(mesh)
            finally:
                # Ranks that share memory see what is left once all have loaded. One that failed
                # comes too, or the script's own group would be out of step from here on.
                dist.barrier(world)
            pools = page_bytes(stage.cache_specs)
            size = cache_size(pools, device, setup.context, setup.capacity, mesh.tenants)
            held = stage.model.weight_bytes
            self.link.send(Ready(self._rank, mesh.shard.replica, list(pools), size, held, unread))
            with checks.trusted_indices():
                self._serve(stage)

    def _load(self, mesh: Mesh) -> tuple[Stage, set[str]]:
        """This rank's part, and the checkpoint's tensors that it did not read."""
        setup, layout = self._setup, self._setup.layout
        known: type[Model] = pkgutil.resolve_name(setup.family)
        source = open_source(setup.path)
        family, config = read_config(source, known)
        checkpoint = source.checkpoint(family.ignored_weights(config))
        quantization, device, shard = self._settings.quantization, mesh.device, mesh.shard
        whole = WeightLoader(checkpoint, quantization, device)
        sharers = layout.data if layout.splits_experts else 1
        whole.check_fits(config, share=mesh.tenants / (layout.tensor * layout.pipeline * sharers))

        def build(packed: PackedWeights) -> Stage:
            weights = ShardLoader(checkpoint, quantization, config, mesh, packed)
            return Stage(family(config, weights, setup.context), mesh, weights.replicas)

        fields = source.config_fields()
        stage = build_cached(build, checkpoint, fields, whole.format, device, shard.part_name)
        return stage, checkpoint.unread

    def _serve(self, stage: Stage) -> None:
        sizes, mesh, shard = self._receive(), stage.mesh, stage.mesh.shard
        if not isinstance(sizes, Allocate):
            return
        # One more page in each pool, for dummy inputs.
        pages = {each: each.pool_size(sizes.cache_size) + 1 for each in sizes.pools}
        vocab_size = stage.model.config.vocab_size if shard.is_last else 0
        runner = Runner(stage, pages, sizes.context, vocab_size, mesh.device)

        def rehearse(plan: StepPlan) -> None:
            if stage.replicas is not None:  # Every replica takes the same step.
                stage.replicas.rows = plan.replica_rows = (plan.rows,) * self._setup.layout.data
            runner.compute(plan)

        warm_up(runner, with_adapters=True, compute=rehearse)
        self.link.send(Layers(runner.layer_shapes))
        while isinstance(run := self._receive(), Run):
            if stage.replicas is not None:
                stage.replicas.rows = run.plan.replica_rows
            try:
                computed = runner.compute(run.plan)
            finally:
                mesh.check()  # A failed sum explains whatever went wrong after it.
            if shard.is_last and shard.index == 0:
                self.link.send(Done(run.number, runner.results(run.plan, computed)))
