"""The driver's engine: a scheduler for each replica, and steps that finish later, elsewhere."""

import itertools
import random
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from braze.llm.engine import Engine
from braze.llm.parallel.layout import Layout
from braze.llm.parallel.link import send_all
from braze.llm.parallel.messages import Logits, Progress, Ready, Result, Step
from braze.llm.parallel.ranks import Ranks
from braze.llm.sampling.params import SamplingParams
from braze.llm.scheduler import MAX_STEP_SEQUENCES, Chunk, Scheduler
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer

_random = random.Random()  # Unseeded requests draw from the global one.


class _Flight(NamedTuple):
    """A step that was sent. A dummy has no chunks."""

    replica: int
    chunks: list[Chunk]


def prompt_hash(sequence: Sequence) -> int:
    return hash(tuple(sequence.token_ids[: sequence.prompt_length]))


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
        tokenizer: Tokenizer,
        vocab_size: int,
        *,
        has_followers: bool,
    ) -> None:
        super().__init__(schedulers, tokenizer)
        self.members = members
        self._ranks, self._stages, self._vocab_size = ranks, layout.pipeline, vocab_size
        replicas = range(layout.data)
        self._links = [[ranks.links[m.rank] for m in members if m.replica == r] for r in replicas]
        # Replicas that share out the experts must step together.
        self._crews = [list(replicas)] if layout.splits_experts else [[r] for r in replicas]
        self._flights: dict[int, _Flight] = {}
        self._numbers, self._serials = itertools.count(), itertools.count()
        self._followers = [link for rank, link in ranks.links.items() if rank and has_followers]
        self._labels: weakref.WeakKeyDictionary[Sequence, Progress] = weakref.WeakKeyDictionary()
        weakref.finalize(self, ranks.close)

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Each goes to the replica that has the fewest."""
        self.check_open()
        for sequence in sequences:
            if self._followers:
                self._labels[sequence] = Progress(next(self._serials), prompt_hash(sequence))
            min(self.schedulers, key=lambda each: len(each.queue)).queue.append(sequence)

    def close(self) -> None:
        self._ranks.close()

    def check_open(self) -> None:
        self._ranks.check()

    def _advance(self) -> None:
        for crew in self._crews:
            while self._has_room(crew) and self._dispatch(crew):
                pass
        while self._flights:
            result = self._ranks.receive()
            if isinstance(result, Result) and result.number in self._flights:
                self._land(self._flights.pop(result.number), result)
                return

    def _recover(self) -> None:
        self._flights.clear()
        super()._recover()

    def _has_room(self, crew: list[int]) -> bool:
        flying = [flight.replica for flight in self._flights.values()]
        return all(flying.count(replica) < self._stages for replica in crew)

    def _dispatch(self, crew: list[int]) -> bool:
        """Send the crew its next work, if it has any."""
        plans = [self._plan(self.schedulers[replica]) for replica in crew]
        messages = []
        for together in itertools.zip_longest(*plans, fillvalue=list[Chunk]()):
            sent = [
                [_detached(chunk) for chunk in chunks] or [self._dummy()] for chunks in together
            ]
            tokens = [sum(end - start for _, start, end in chunks) for chunks in sent]
            for replica, chunks, copies in zip(crew, together, sent, strict=True):
                scores = bool(chunks) and chunks[0].sequence.prompt_logits is not None
                step = Step(next(self._numbers), copies, scores, tokens)
                self._flights[step.number] = _Flight(replica, chunks)
                messages.append((self._links[replica], step))
        send_all(messages)
        return bool(messages)

    def _plan(self, scheduler: Scheduler) -> list[list[Chunk]]:
        """The chunks of each step. Sequences are shared out, so that every stage has some."""
        share = -(-len(scheduler.queue) // self._stages)
        chunks = scheduler.schedule(min(share, MAX_STEP_SEQUENCES))
        for sequence, _, end in chunks:
            sequence.computed = end
        generating = [chunk for chunk in chunks if chunk.sequence.prompt_logits is None]
        scored = [[chunk] for chunk in chunks if chunk.sequence.prompt_logits is not None]
        return [*scored, generating] if generating else scored

    def _dummy(self) -> Chunk:
        """Filler for an idle replica, whose experts the others need. It has a page of its own."""
        token = _random.randrange(self._vocab_size) if self._settings.randomize_dummy_inputs else 0
        sequence = Sequence([token], SamplingParams(temperature=0, seed=0), self._tokenizer, 1)
        sequence.pages = [self.schedulers[0].pool.size]
        return _detached(Chunk(sequence, 0, 1))

    def _land(self, flight: _Flight, result: Result) -> None:
        rows, tokens = iter(torch.from_numpy(result.logits)), iter(result.tokens)
        news: list[tuple[Sequence, int | None, tuple[int, Logits] | None]] = []
        for sequence, start, end in flight.chunks:
            token = next(tokens, None)
            logits = None if sequence.params.logprobs is None else next(rows, None)
            if sequence.finish_reason:
                continue
            if sequence.prompt_logits is not None:
                record_scores(sequence, start, result.logits)
                news.append((sequence, None, (start, result.logits)))
            # A sequence that lost its pages in flight may get the same token twice.
            elif token is not None and end == len(sequence.token_ids):
                self._append(sequence, token, logits)
                news.append((sequence, token, None))
            if sequence.finish_reason:
                self.schedulers[flight.replica].retire(sequence)
        if self._followers and news:
            send_all([(self._followers, [self._progress(*each) for each in news])])

    def _progress(
        self, sequence: Sequence, token: int | None, scores: tuple[int, Logits] | None
    ) -> Progress:
        return self._labels[sequence]._replace(
            token=token,
            logprobs=sequence.logprobs[-1] if sequence.logprobs else None,
            prompt_logits=scores,
            cached_tokens=sequence.cached_tokens,
        )


def record_scores(sequence: Sequence, start: int, logits: Logits) -> None:
    end = start + len(logits)
    if sequence.prompt_logits is not None:
        sequence.prompt_logits[start:end] = torch.from_numpy(logits)
    if end == sequence.prompt_length:
        sequence.finish_reason = "length"


def _detached(chunk: Chunk) -> Chunk:
    return chunk._replace(sequence=chunk.sequence.for_step(chunk.start, chunk.end))
