"""One text or pair on its way through a model, and the order in which requests take turns."""

from collections.abc import Iterator
from itertools import chain, count, zip_longest
from typing import NamedTuple, cast

import numpy as np

from braze.errors import NumericalError
from braze.llm.engine.plan import Chunk, ChunkResult
from braze.llm.engine.scheduler import Scheduler
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.pooling.head import Floats, Head
from braze.llm.pooling.params import PoolingParams
from braze.llm.sampling.params import SamplingParams
from braze.llm.text.tokenizer import Tokenizer

_UNSAMPLED = SamplingParams(temperature=0, max_tokens=1).with_defaults({})
_clock = count()


class PoolingInput(NamedTuple):
    token_ids: list[int]
    params: PoolingParams
    second_start: int | None = None  # Tokens from here on have type 1.
    skipped: int = 0  # the first tokens, which pooling leaves out


class PoolingSequence(Sequence):
    """It generates nothing. If it ends with "stop", `vector` is its embedding, or its one score."""

    vector: Floats

    def __init__(
        self, given: PoolingInput, head: Head, tokenizer: Tokenizer, cache_salt: bytes
    ) -> None:
        prompt = Prompt(None, given.token_ids)
        super().__init__(prompt, _UNSAMPLED, tokenizer, len(given.token_ids), cache_salt=cache_salt)
        self.given, self._head = given, head
        self.turn = 0  # the scheduler's
        self._needs_all = head.modes != ("lasttoken",)
        self._rows: Floats | None = None
        if self._needs_all:  # A prefix-cache hit would skip rows that are wanted.
            self.cache.salt = None

    def chunk(self, start: int, end: int, *, is_admission: bool) -> Chunk:
        chunk = super().chunk(start, end, is_admission=is_admission)
        chunk.pooled = end - start if self._needs_all else int(end == self.prompt_length)
        chunk.task = "pool" if chunk.pooled else "prefill"
        return chunk

    def apply(self, end: int, result: ChunkResult) -> None:
        assert result.logits is not None
        rows = result.logits.cpu().numpy()
        if self._needs_all and len(rows) < self.prompt_length:
            if self._rows is None:  # They are pooled at once, so that the cuts leave no trace.
                self._rows = np.empty((self.prompt_length, rows.shape[1]), np.float32)
            self._rows[end - len(rows) : end] = rows
            rows = self._rows
        if end == self.prompt_length:
            self.finish(rows)
            self._rows = None

    def finish(self, rows: Floats) -> None:
        """Take in the last hidden states: all of them, or the only one that the head reads."""
        if self.finish_reason:
            return
        params, skipped = self.given.params, min(self.given.skipped, len(rows) - 1)
        with np.errstate(all="ignore"):
            self.vector = self._head(rows, skipped, params.dimensions, params.activates)
        if not np.isfinite(self.vector).all():
            self.error = NumericalError(
                "the model's result is not finite: its weights are damaged, or its values exceed "
                "the range of float16"
            )
        self.finish_reason = "error" if self.error else "stop"
        self.on_change()


class PoolingScheduler(Scheduler):
    """A request holds up to thousands of texts, so it goes to the back after each of them."""

    def add(self, request: list[Sequence]) -> None:
        _send_back(request)
        super().add(request)

    def retire(self, sequence: Sequence) -> None:
        request = sequence.siblings
        super().retire(sequence)
        _send_back(request)

    def by_priority(self) -> Iterator[Sequence]:
        requests = cast(list[list[PoolingSequence]], filter(None, self.requests))
        ordered = sorted(requests, key=lambda request: request[0].turn)
        return filter(None, chain.from_iterable(zip_longest(*ordered)))


def _send_back(request: list[Sequence]) -> None:
    if request:
        cast(PoolingSequence, request[0]).turn = next(_clock)
