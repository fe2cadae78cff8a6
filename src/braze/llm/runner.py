"""Runs the model on a step's chunks."""

from typing import NamedTuple, Protocol

import torch

from braze import ops, runtime
from braze.errors import warn_once
from braze.llm.batch import Batch, BatchBuffers
from braze.llm.kv_cache import LayerCache, allocate_cache, pages_for
from braze.llm.sampler import has_penalties, penalized
from braze.llm.scheduler import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, Chunk
from braze.llm.sources.config import ModelConfig
from braze.runtime.memory import allocate

# A graph takes about a megabyte. This many cover every batch size, and the prompts' usual chunks.
_MOST_GRAPHS = MAX_STEP_SEQUENCES + 8


class Network(Protocol):
    """A `Decoder`, or one rank's part of it."""

    @property
    def config(self) -> ModelConfig: ...

    def prepare(self, chunks: list[Chunk]) -> None: ...

    def forward(self, batch: Batch, cache: list[LayerCache], logits: torch.Tensor) -> None: ...


class Shape(NamedTuple):
    """All that a step's graph depends on. Padding to fewer shapes would cost a CPU real time."""

    tokens: int
    sequences: int
    outputs: int


class Runner:
    def __init__(
        self, model: Network, pages: int, max_model_len: int, device: torch.device
    ) -> None:
        self._model = model
        self._cache = allocate_cache(model.config, pages, device)
        self._buffers = BatchBuffers(pages_for(max_model_len), device)
        self._tokens = torch.zeros(MAX_STEP_SEQUENCES, dtype=torch.int64, device=device)
        self._graphs: dict[Shape, runtime.LaunchGraph] = {}  # The least recently used first.
        # Row i belongs to chunk i of the latest step.
        self.logits = allocate((MAX_STEP_SEQUENCES, model.config.vocab_size), torch.float32, device)

    def sample(self, chunks: list[Chunk]) -> list[int]:
        """Compute `chunks`, and return a next token for each that ends its sequence."""
        tokens = self._prepare(chunks)
        last = chunks[-1]
        outputs = len(chunks) - (last.end < len(last.sequence.token_ids))
        self._step(Shape(tokens, len(chunks), outputs))
        sampled = self._tokens[:outputs]
        for row in range(outputs):
            sequence = chunks[row].sequence
            if has_penalties(sequence.params):
                rows = slice(row, row + 1)
                logits = penalized(self.logits[row], sequence)
                ops.sample(logits[None], *self._buffers.sampling(rows), out=sampled[rows])
        drawn: list[int] = sampled.tolist()
        # A row of NaN gives token 0. Only the host can look without stalling a device.
        if 0 in drawn and sampled.is_cpu and self.logits[:outputs, 0].isnan().any():
            warn_once("the model's logits are NaN, so its text is meaningless; check its weights")
        return drawn

    def score(self, chunk: Chunk, out: torch.Tensor) -> None:
        """Compute `chunk`, and write the logits of all its tokens to `out`."""
        tokens = self._prepare([chunk])
        self._model.forward(self._buffers.batch(tokens, 1, tokens), self._cache, out)

    def _prepare(self, chunks: list[Chunk]) -> int:
        self._model.prepare(chunks)
        return self._buffers.write(chunks)

    def _step(self, shape: Shape) -> None:
        graph = self._graphs.pop(shape, None)
        if graph is not None:
            graph.replay()
        elif shape.tokens in (shape.outputs, MAX_STEP_TOKENS):  # Other shapes seldom come again.
            with runtime.record() as graph:
                self._run(*shape)
        else:
            self._run(*shape)
            return
        self._graphs[shape] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _run(self, tokens: int, sequences: int, outputs: int) -> None:
        logits, sampled = self.logits[:outputs], self._tokens[:outputs]
        self._model.forward(self._buffers.batch(tokens, sequences, outputs), self._cache, logits)
        if outputs:
            ops.sample(logits, *self._buffers.sampling(slice(outputs)), out=sampled)
