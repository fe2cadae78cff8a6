"""The loop for encoders, which keep no cache and must see a text whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import cast

import torch

from braze import runtime
from braze.errors import StateError
from braze.llm.engine.loop import Engine
from braze.llm.engine.scheduler import Scheduler
from braze.llm.engine.sequence import Sequence
from braze.llm.pooling.encoder import STEP_TEXTS, STEP_TOKENS, Encoder, Packed
from braze.llm.pooling.sequence import PoolingSequence
from braze.ops import checks, dispatch
from braze.runtime.arithmetic import round_up


class EncoderRunner:
    """A step takes a batch of texts through all layers, and one long text through one layer."""

    def __init__(self, model: Encoder, max_model_len: int, device: torch.device) -> None:
        self._model = model
        self._batch = Packed(model.config, STEP_TOKENS, device)
        self._graphs: dict[int, runtime.LaunchGraph] = {}
        self._long_batch = Packed(model.config, max_model_len, device)
        self.long: PoolingSequence | None = None
        self._long_layer = 0
        if counts := dispatch.backend_for(device).warm_up_rows(STEP_TOKENS):
            self._warm_up(self._batch, counts)
            if max_model_len > STEP_TOKENS:
                self._warm_up(self._long_batch, [STEP_TOKENS + 1, max_model_len])

    def _warm_up(self, batch: Packed, counts: list[int]) -> None:
        """Compile the kernels that these numbers of rows choose."""
        with checks.trusted_indices():
            for rows in counts:
                self._forward(self._write(batch, [], rows))

    def _forward(self, batch: Packed) -> None:
        self._model.embed(batch)
        for index in range(len(self._model.layers)):
            self._model.run_layer(index, batch)

    def run(self, sequences: list[PoolingSequence]) -> None:
        """Without a graph, a small model would spend a quarter of its time in Python."""
        tokens = sum(each.prompt_length for each in sequences)
        rows = round_up(tokens, 8 if tokens < 128 else 32)
        batch = self._write(self._batch, sequences, rows)
        if rows in self._graphs:
            self._graphs[rows].replay()
        else:
            with runtime.record() as graph:
                self._forward(batch)
            self._graphs[rows] = graph
        self._finish(batch, sequences)

    def drop_graphs(self) -> None:
        self._graphs = {}

    def advance_long(self, sequence: PoolingSequence) -> None:
        model, batch = self._model, self._long_batch
        if sequence is not self.long:
            model.embed(self._write(batch, [sequence], sequence.prompt_length))
            self.long, self._long_layer = sequence, 0
        model.run_layer(self._long_layer, batch)
        self._long_layer += 1
        if self._long_layer == len(model.layers):
            self._finish(batch, [sequence])

    def _write(self, batch: Packed, sequences: list[PoolingSequence], rows: int) -> Packed:
        texts = [each.token_ids for each in sequences]
        batch.write(texts, [each.given.second_start for each in sequences], rows)
        return batch

    def _finish(self, batch: Packed, sequences: list[PoolingSequence]) -> None:
        rows = self._model.result(batch).cpu().numpy()
        offsets = range(len(sequences) + 1) if self._model.first_only else batch.offsets
        for sequence, (start, end) in zip(sequences, pairwise(offsets), strict=True):
            sequence.finish(rows[start:end])


class EncoderEngine(Engine):
    def __init__(self, runner: EncoderRunner, scheduler: Scheduler) -> None:
        super().__init__([scheduler])
        self._scheduler = scheduler
        self._runner: EncoderRunner | None = runner

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.check_open()
        self._scheduler.add(list(sequences))

    def close(self) -> None:
        self._runner = None

    def check_open(self) -> None:
        if self._runner is None:
            raise StateError("this LLM has been closed")

    def _advance(self, *, offline: bool) -> None:
        runner, scheduler = self._runner, self._scheduler
        if runner is None:
            return
        long = runner.long if runner.long and not runner.long.finish_reason else None
        batch: list[PoolingSequence] = []
        room = STEP_TOKENS
        waiting = cast(Iterable[PoolingSequence], scheduler.by_priority())
        for sequence in islice(waiting, STEP_TOKENS):
            if sequence.prompt_length > STEP_TOKENS:
                long = long or sequence
            elif sequence.prompt_length > room or len(batch) == STEP_TEXTS:
                break
            else:
                batch.append(sequence)
                room -= sequence.prompt_length
        with checks.trusted_indices():
            if batch:
                with _in_flight(batch):
                    runner.run(batch)
            if long and not long.finish_reason:
                with _in_flight([long]):
                    runner.advance_long(long)
        for each in (*batch, long):
            if each and each.finish_reason:
                scheduler.retire(each)

    def _make_room(self) -> bool:
        if runner := self._runner:
            runner.drop_graphs()
        return super()._make_room()

    def _recover(self) -> None:
        super()._recover()
        if self._runner is not None:
            self._runner.long = None  # Its states may be halfway through a layer.


@contextmanager
def _in_flight(sequences: list[PoolingSequence]) -> Iterator[None]:
    """After an error they stay marked until the engine recovers, so it knows whom to blame."""
    for each in sequences:
        each.steps_in_flight = 1
    yield
    for each in sequences:
        each.steps_in_flight = 0
