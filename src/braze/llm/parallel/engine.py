"""The driver's engine: a scheduler for each replica, and steps that finish later, elsewhere."""

import itertools
import random
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from braze.llm.engine.loop import Engine
from braze.llm.engine.plan import Admission, Chunk, StepResult
from braze.llm.engine.scheduler import Scheduler, Step
from braze.llm.engine.sequence import Sequence
from braze.llm.parallel.layout import Layout
from braze.llm.parallel.link import send_all
from braze.llm.parallel.messages import Done, Layers, Progress, Ready, Run, Update
from braze.llm.parallel.ranks import Ranks
from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.sampler import SamplingSpec

_DUMMY = Admission(SamplingSpec.of(SamplingParams(temperature=0, seed=0), 0, 1))
_random = random.Random()  # Unseeded requests draw from the global one.


class _InFlight(NamedTuple):
    replica: int
    step: Step
    sent: float


def prompt_hash(sequence: Sequence) -> int:
    adapter = sequence.adapter.digest if sequence.adapter else b""
    return hash((*adapter, *sequence.token_ids[: sequence.prompt_length]))


class ParallelEngine(Engine):
    """Keeps as many steps in flight in each replica as it has stages.

    Every rank takes its steps in the order sent. So a page can be shared, freed or reused as soon
    as the step that writes it has been sent.
    """

    def __init__(
        self,
        ranks: Ranks,
        members: list[Ready],
        layout: Layout,
        schedulers: list[Scheduler],
        vocab_size: int,
        *,
        has_followers: bool,
    ) -> None:
        super().__init__(schedulers)
        self.members = members
        self._ranks, self._stages, self._vocab_size = ranks, layout.pipeline, vocab_size
        replicas = range(layout.data)
        self._links = [[ranks.links[m.rank] for m in members if m.replica == r] for r in replicas]
        # Replicas that share out the experts must step together.
        self._lockstep = [list(replicas)] if layout.splits_experts else [[r] for r in replicas]
        self._in_flight: dict[int, _InFlight] = {}
        self._numbers, self._serials = itertools.count(), itertools.count()
        self._followers = [link for rank, link in ranks.links.items() if rank and has_followers]
        self._labels: weakref.WeakKeyDictionary[Sequence, tuple[int, int]]
        self._labels = weakref.WeakKeyDictionary()
        weakref.finalize(self, ranks.close)
        for _ in members:
            if isinstance(layers := ranks.receive(), Layers):
                self.layer_shapes |= layers.shapes
        send_all([(self._followers, Layers(self.layer_shapes))])

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Each goes to the replica that has the fewest."""
        self.check_open()
        loads = [scheduler.queued for scheduler in self.schedulers]
        shares: list[list[Sequence]] = [[] for _ in loads]
        for sequence in sequences:
            if self._followers:
                self._labels[sequence] = next(self._serials), prompt_hash(sequence)
            replica = loads.index(min(loads))
            shares[replica].append(sequence)
            loads[replica] += 1
        for scheduler, share in zip(self.schedulers, shares, strict=True):
            scheduler.add(share)

    def close(self) -> None:
        self._ranks.close()

    def check_open(self) -> None:
        self._ranks.check()

    def _advance(self, *, offline: bool) -> None:
        for replicas in self._lockstep:
            while self._has_room(replicas) and self._dispatch(replicas, offline=offline):
                pass
        while self._in_flight:
            done = self._ranks.receive()
            if isinstance(done, Done) and done.number in self._in_flight:
                replica, step, sent = self._in_flight.pop(done.number)
                self.schedulers[replica].complete(step, done.result, time.perf_counter() - sent)
                self._tell_followers(step, done.result)
                return

    def _recover(self) -> None:
        self._in_flight.clear()
        super()._recover()

    def _has_room(self, replicas: list[int]) -> bool:
        busy = [each.replica for each in self._in_flight.values()]
        return all(busy.count(replica) < self._stages for replica in replicas)

    def _dispatch(self, replicas: list[int], *, offline: bool) -> bool:
        """Send these replicas their next step, if any of them has one."""
        steps = [self.schedulers[replica].schedule(offline=offline) for replica in replicas]
        if not any(step.sequences for step in steps):
            return False
        if len(steps) > 1:
            self._join(steps)
        messages = []
        for replica, step in zip(replicas, steps, strict=True):
            number = next(self._numbers)
            self._in_flight[number] = _InFlight(replica, step, time.perf_counter())
            messages.append((self._links[replica], Run(number, step.plan)))
        send_all(messages)
        return True

    def _join(self, steps: list[Step]) -> None:
        """Tell each replica the others' sizes. An idle one lends its experts, and has no tokens."""
        plans = [step.plan for step in steps]
        for plan in plans:
            if not plan.chunks and self._settings.randomize_dummy_inputs:
                # The ranks keep a page beyond each pool for this.
                pools = self.schedulers[0].cache.pools.values()
                pages = [(number, 0, pool.size) for number, pool in enumerate(pools)]
                token = _random.randrange(self._vocab_size)
                plan.chunks.append(Chunk(-1, 0, [token], "sample", pages, _DUMMY))
        rows = tuple(plan.rows for plan in plans)
        for plan in plans:
            plan.replica_rows = rows

    def _tell_followers(self, step: Step, result: StepResult) -> None:
        if self._followers:
            outcomes = zip(step.sequences, step.plan.chunks, result.chunks, strict=False)
            updates = [
                Update(*self._labels[sequence], sequence.cached_tokens, chunk.known_end, outcome)
                for sequence, chunk, outcome in outcomes
            ]
            send_all([(self._followers, Progress(updates))])
