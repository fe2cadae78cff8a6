"""Decides what each step computes: continuous batching, shared fairly among requests."""

import math
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple, get_args

from braze.llm.cache.manager import CacheManager
from braze.llm.engine.adapters import LoadedAdapters
from braze.llm.engine.pace import FEWEST_TOKENS, Pace
from braze.llm.engine.plan import Chunk, StepPlan, StepResult, Task
from braze.llm.engine.sequence import Sequence
from braze.llm.engine.speculation.speculator import Speculator
from braze.llm.limits import MAX_STEP_SCORES, MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.runtime.arithmetic import cdiv

# A newcomer waits for the step under way, and then takes part in a shared one.
_LONE_STEP_SECONDS = 0.8
_SHARED_STEP_SECONDS = 0.3
_TASK_ORDER = get_args(Task)


class Step(NamedTuple):
    plan: StepPlan
    sequences: list[Sequence]  # of its chunks
    number: int


class Scheduler:
    """Priority goes to every request's first sequence, oldest first, then to every second one.

    A sequence that needs pages takes them from those of lower priority, if that gives it enough.
    The cache holds any one sequence, so the first always advances. One that lost its pages keeps
    its tokens, and computes again whatever the prefix cache no longer has.
    """

    def __init__(
        self, cache: CacheManager, stages: int = 1, speculator: Speculator | None = None
    ) -> None:
        """A pipeline has a step in flight in each of its `stages`."""
        self.cache, self.pace, self.speculator = cache, Pace(), speculator
        self.preemptions = 0
        # Any thread may append. Only the stepping thread removes.
        self.requests: list[list[Sequence]] = []
        self.is_in_order = False  # See `Engine.in_order`.
        self._stages = stages
        self._steps = 0
        self._adapters = LoadedAdapters()

    @property
    def queued(self) -> int:
        return sum(map(len, self.requests))

    def add(self, request: list[Sequence]) -> None:
        joins = self.is_in_order and bool(self.requests)
        siblings = self.requests[-1] if joins else request
        for sequence in request:
            sequence.siblings, sequence.allowance = siblings, request[0].allowance
        if joins:
            siblings += request
        elif request:
            self.requests.append(request)

    def by_priority(self) -> Iterator[Sequence]:
        return filter(None, chain.from_iterable(zip_longest(*self.requests)))

    def schedule(self, *, offline: bool) -> Step:
        """The next step. Its chunks count as computed from here on.

        `offline` says that no other request is expected, so one that is alone takes whole steps.
        """
        self._steps += 1
        running = max(MAX_STEP_SEQUENCES * self._stages, len(self.requests))
        front = list(islice(self.by_priority(), running))
        prompts, decoding, redone = {}, [], 0
        for place, sequence in enumerate(front):
            pending = len(sequence.token_ids) - sequence.cache.length  # 0 while it is in flight
            if sequence.finish_reason:
                self.retire(sequence)
            elif (pending == 1 and sequence.cache.slot is not None) or sequence.cache.is_rewound:
                decoding.append(sequence)
                redone += pending - 1
            elif pending:
                prompts[sequence] = place

        # In a pipeline, sequences are shared out, so that every stage has some.
        share = min(cdiv(len(front), self._stages), MAX_STEP_SEQUENCES)
        chunks: dict[Sequence, Chunk] = {}
        if prompts:
            budget = max(MAX_STEP_TOKENS - min(len(decoding), share) - redone, 1)
            room = max(MAX_STEP_SEQUENCES - len(decoding), MAX_STEP_SEQUENCES // 4)
            self._prefill(prompts, chunks, budget, min(max(share, 2), room), offline=offline)
        has_prompts, most = bool(chunks), min(len(chunks) + share, MAX_STEP_SEQUENCES)
        if len(chunks) + len(decoding) > most:  # They take turns.
            decoding.sort(key=lambda each: each.last_step)
        for sequence in decoding:
            if len(chunks) < most and sequence.cache.slot is not None:
                self._reserve(sequence, len(sequence.token_ids) - sequence.cache.length, chunks)
        if self.speculator and chunks and not has_prompts:  # With one, a step has no time to spare.
            self.speculator.add_drafts(chunks)

        for sequence, chunk in chunks.items():
            self.cache.commit(sequence.cache, chunk.known_end)
            sequence.last_step = self._steps
            sequence.steps_in_flight += 1
        sequences = sorted(chunks, key=lambda each: _TASK_ORDER.index(chunks[each].task))
        adapters = self._adapters.admit(chunks, self._all())
        plan = StepPlan([chunks[each] for each in sequences], adapters=adapters)
        return Step(plan, sequences, self._steps)

    def complete(self, step: Step, result: StepResult, seconds: float) -> None:
        """Apply the result of a step that took `seconds`."""
        chunks = step.plan.chunks
        for sequence in step.sequences:
            sequence.steps_in_flight -= 1
        for sequence, chunk, outcome in zip(step.sequences, chunks, result.chunks, strict=False):
            sequence.apply_run(chunk.known_end, outcome)
        if self.speculator:
            # In a pipeline, a sequence may have lost its pages since, and even got others.
            current = {
                sequence: chunk
                for sequence, chunk in zip(step.sequences, chunks, strict=False)
                if sequence.last_step == step.number and sequence.cache.slot is not None
            }
            seconds = self.speculator.complete(step.plan, current, result, seconds)
        for sequence in step.sequences[: len(result.chunks)]:
            if sequence.finish_reason:
                self.retire(sequence)
        if sum(len(each.token_ids) for each in chunks) >= FEWEST_TOKENS:
            self.pace.observe(chunks, seconds)

    def retire(self, sequence: Sequence) -> None:
        """Safe to repeat: a sequence may be cancelled while a step with it is in flight."""
        self._evict(sequence)
        sequence.release()
        request, sequence.siblings = sequence.siblings, []
        if request:
            request.remove(sequence)
            if not request:
                self.requests.remove(request)

    def sweep(self) -> None:
        """Retire what was cancelled, even far back in the queue."""
        for sequence in [each for each in self._all() if each.finish_reason]:
            self.retire(sequence)

    def recover(self) -> None:
        """After a step that was cut short anywhere: keep the tokens, and redo the rest."""
        self.cache.clear(each.cache for each in self._all())
        self._adapters = LoadedAdapters()
        if self.speculator:
            self.speculator.clear()
        for request in list(self.requests):
            for sequence in request:
                sequence.siblings, sequence.steps_in_flight = request, 0
                sequence.settle()
            if not request:
                self.requests.remove(request)
        self.sweep()

    def _all(self) -> Iterator[Sequence]:
        return chain.from_iterable(self.requests)

    def _evict(self, sequence: Sequence) -> None:
        self.cache.truncate(sequence.cache, 0)
        if self.speculator:
            self.speculator.forget(sequence)

    def _prefill(
        self,
        prompts: dict[Sequence, int],
        chunks: dict[Sequence, Chunk],
        budget: int,
        places: int,
        *,
        offline: bool,
    ) -> None:
        """The first prompt gets at least half the tokens, and shorter ones the rest.

        So a short prompt starts at once and a long one never starves, while prompts of one length
        go in turn, and each can reuse the prefix of the one before.
        """
        first, *others = prompts
        seconds = _SHARED_STEP_SECONDS
        if len(self.requests) == 1:
            seconds = math.inf if offline else _LONE_STEP_SECONDS
        # A power of two, so that the same shapes of step recur and their graphs replay.
        budget = min(budget, 1 << self.pace.tokens(seconds, self._start(first)).bit_length() - 1)
        rivals = [each for each in others if each.siblings is not first.siblings]
        left = {each: len(each.token_ids) - self._start(each) for each in (first, *rivals)}
        half = budget // 2
        shorter = sorted(
            (each for each in rivals if left[each] < left[first] - half), key=left.__getitem__
        )
        set_aside = min(sum(left[each] for each in shorter), half)

        refused: list[Sequence] = []
        scores = MAX_STEP_SCORES
        for sequence in dict.fromkeys((first, *shorter, *others)):
            if not budget or seconds <= 0 or len(chunks) == places:
                break
            is_waiting = sequence.cache.slot is None
            # Only a shorter prompt of another request may pass one that has no room.
            if is_waiting and any(
                each.siblings is sequence.siblings
                or left.get(sequence, 0) >= left.get(each, math.inf)
                for each in refused
            ):
                continue
            start = self._start(sequence)
            ends = ((each.cache, chunk.end) for each, chunk in chunks.items())
            if is_waiting and self.cache.gains_by_waiting(sequence.cache, start, ends):
                continue
            tokens = budget - set_aside if sequence is first else budget
            tokens = min(tokens, self.pace.tokens(seconds, start))  # A later position costs more.
            if sequence.is_scoring:
                shares = sequence is first and any(each.is_scoring for each in shorter)
                if not (tokens := min(tokens, scores // 2 if shares else scores)):
                    continue
            # Leave a page for each one ahead, or the newcomer would be pre-empted at once.
            if not self._reserve(sequence, tokens, chunks, prompts[sequence] if is_waiting else 0):
                refused.append(sequence)
                continue
            budget -= len(chunks[sequence].token_ids)
            scores -= sequence.is_scoring * len(chunks[sequence].token_ids)
            if sequence is not first:
                seconds -= self.pace.seconds(len(chunks[sequence].token_ids), start)

    def _start(self, sequence: Sequence) -> int:
        cache = sequence.cache
        return self.cache.match_prefix(cache) if cache.slot is None else cache.length

    def _reserve(
        self, sequence: Sequence, tokens: int, chunks: dict[Sequence, Chunk], spare: int = 0
    ) -> bool:
        """Add a chunk of up to `tokens` to `chunks`, unless there is no room for it."""
        cache, start = sequence.cache, self._start(sequence)
        end = self.cache.chunk_end(cache, start, min(start + tokens, sequence.task_end(start)))
        is_admission = cache.slot is None
        if not self.cache.reserve(cache, start, end, spare=spare):
            victims = [each for each in self._behind(sequence) if each not in chunks]
            if not self.cache.would_fit(cache, start, end, spare, [each.cache for each in victims]):
                return False
            while not self.cache.reserve(cache, start, end, spare=spare):
                victim = victims.pop()
                self.preemptions += not victim.finish_reason
                self._evict(victim)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        chunks[sequence] = sequence.chunk(start, end, is_admission=is_admission)
        return True

    def _behind(self, sequence: Sequence) -> list[Sequence]:
        """Those of lower priority that hold pages, in order."""
        ranked = (
            each for each in self.by_priority() if each.cache.slot is not None or each is sequence
        )
        holders = list(islice(ranked, self.cache.admitted + (sequence.cache.slot is None)))
        return holders[holders.index(sequence) + 1 :]
