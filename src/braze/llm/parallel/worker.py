"""What a rank does: load its part of the model, then take the steps that the driver sends."""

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
from braze.llm.loader import cache_tokens
from braze.llm.models import Model, read_config
from braze.llm.parallel.link import POLL_SECONDS, Address, Link, connect
from braze.llm.parallel.mesh import Mesh, choose_device, take_cores
from braze.llm.parallel.messages import Allocate, Close, Failed, Ready, Result, Setup, Step
from braze.llm.parallel.stage import Stage, StageRunner
from braze.llm.parallel.weights import ShardLoader
from braze.llm.sources.checkpoint import Checkpoint
from braze.llm.weights import check_fits
from braze.ops import checks

# After a failure, a worker notices in this time, unless it waits for a rank that has stopped.
_PARTING_SECONDS = 2.0


class Worker(threading.Thread):
    """`join_world` gives a gloo group of all ranks. `overhear` gets every message but steps."""

    def __init__(
        self,
        setup: Setup,
        rank: int,
        address: Address,
        join_world: Callable[[], dist.ProcessGroup],
        overhear: Callable[[object], None] = lambda _message: None,
    ) -> None:
        super().__init__(name="braze-rank", daemon=True)
        self._setup, self._rank = setup, rank
        self._join_world, self._overhear = join_world, overhear
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        timeout = setup.settings.comm_timeout
        self.link = Link(connect(address, rank, min(timeout, 600)), self._deliver, timeout)

    def run(self) -> None:
        try:
            with settings.pinned(self._setup.settings), torch.inference_mode():
                self._work()
        except BrazeError as error:
            self.link.send(Failed(error))
        except Exception as error:
            wrapped = RankError(f"{type(error).__name__}: {error}")
            wrapped.add_note(traceback.format_exc())
            self.link.send(Failed(wrapped))

    def finish(self, has_failed: bool) -> None:
        """Hang up, and wait for the steps that have come.

        A thread that returns from PyTorch while the interpreter exits would abort the process.
        """
        self.link.close()
        patience = _PARTING_SECONDS if has_failed else self._setup.settings.comm_timeout
        if threading.current_thread() is not self:  # Any thread may collect garbage.
            self.join(min(patience, threading.TIMEOUT_MAX))

    def _deliver(self, message: object) -> None:
        if isinstance(message, Step | Allocate | Close | Failed):
            self._inbox.put(message)
        if not isinstance(message, Step):
            self._overhear(message)

    def _receive(self) -> object:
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
        family, config = read_config(setup.folder)
        with (
            settings.pinned(setup.settings.model_copy(update={"compute_units": threads})),
            closing(
                Mesh(config, setup.layout, groups.gather(topology.locate(device), world))
            ) as mesh,
        ):
            try:
                stage, unread = self._load(family, mesh)
            finally:
                # Ranks that share memory see what is left once all have loaded. One that failed
                # comes too, or the script's own group would be out of step from here on.
                dist.barrier(world)
            tokens = cache_tokens(stage.config, device, setup.context, setup.capacity, mesh.tenants)
            held = stage.model.weight_bytes
            self.link.send(Ready(self._rank, mesh.shard.replica, tokens, held, unread))
            with checks.vouched():
                self._serve(stage)

    def _load(self, family: type[Model], mesh: Mesh) -> tuple[Stage, set[str]]:
        """This rank's part, and the checkpoint's tensors that it did not read."""
        setup, quantization = self._setup, settings.current().quantization
        layout, shard = setup.layout, mesh.shard
        checkpoint = Checkpoint(setup.folder, family.unused_weights)
        parts = layout.tensor * layout.pipeline * (layout.data if layout.splits_experts else 1)
        share = mesh.tenants / parts
        check_fits(checkpoint, shard.config.stacked_weights, quantization, mesh.device, share)
        weights = ShardLoader(checkpoint, quantization, mesh.device, lambda _: None, shard)
        model = family(shard.narrowed_config(), weights, setup.context)
        return Stage(model, mesh), checkpoint.unread

    def _serve(self, stage: Stage) -> None:
        plan, shard = self._receive(), stage.mesh.shard
        if not isinstance(plan, Allocate):
            return
        runner = StageRunner(stage, plan.pages + 1, plan.context)  # One more for dummy inputs.
        while isinstance(step := self._receive(), Step):
            if stage.replicas is not None:
                stage.replicas.tokens = step.replica_tokens
            try:
                if not shard.is_last:
                    runner.relay(step.chunks)
                    continue
                result = _compute(runner, step)
            finally:
                stage.mesh.check()  # A failed sum explains whatever went wrong after it.
            if shard.index == 0:
                self.link.send(result)


def _compute(runner: StageRunner, step: Step) -> Result:
    if step.scores:
        [chunk] = step.chunks
        logits = runner.logits.new_empty(chunk.end - chunk.start, runner.logits.shape[1])
        runner.score(chunk, logits)
        return Result(step.number, [], logits.cpu().numpy())
    tokens = runner.sample(step.chunks)
    params = [chunk.sequence.params for chunk in step.chunks[: len(tokens)]]
    rows = [row for row, each in enumerate(params) if each.logprobs is not None]
    return Result(step.number, tokens, runner.logits[rows].cpu().numpy())
