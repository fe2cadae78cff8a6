"""Runs the model on a step's chunks."""

import time
from dataclasses import dataclass

import torch

from braze import ops, runtime
from braze.llm.batch import BatchBuffers
from braze.llm.kv_cache import allocate_cache, pages_for
from braze.llm.models.base import Model
from braze.llm.sampler import has_penalties, penalized
from braze.llm.scheduler import MAX_STEP_SEQUENCES, Chunk
from braze.runtime.memory import allocate

# Python sees Ctrl-C only between native calls, so a step that takes more seconds than this
# calls its operators one by one. Beside so much work, that costs little.
_LONGEST_REPLAY = 0.8


@dataclass(slots=True)
class _Decode:
    """The decode step for one batch size."""

    graph: runtime.LaunchGraph
    sampled: torch.Tensor
    seconds: float = 0.0  # that it took last time


class Runner:
    def __init__(self, model: Model, pages: int, max_model_len: int, device: torch.device) -> None:
        self._model = model
        self._cache = allocate_cache(model.config, pages, device)
        self._buffers = BatchBuffers(pages_for(max_model_len), device)
        self._tokens = torch.zeros(MAX_STEP_SEQUENCES, dtype=torch.int64, device=device)
        # One for each batch size seen, since padding a batch costs a CPU real time.
        self._decodes: dict[int, _Decode] = {}
        # Row i belongs to chunk i of the latest step.
        self.logits = allocate((MAX_STEP_SEQUENCES, model.config.vocab_size), torch.float32, device)

    def sample(self, chunks: list[Chunk]) -> list[int]:
        """Compute `chunks`, and return a next token for each that ends its sequence."""
        tokens = self._prepare(chunks)
        last = chunks[-1]
        outputs = len(chunks) - (last.end < len(last.sequence.token_ids))
        sampled = (
            self._decode(tokens) if tokens == outputs else self._run(tokens, len(chunks), outputs)
        )
        for row in range(outputs):
            sequence = chunks[row].sequence
            if has_penalties(sequence.params):
                rows = slice(row, row + 1)
                logits = penalized(self.logits[row], sequence)
                ops.sample(logits[None], *self._buffers.sampling(rows), out=sampled[rows])
        return sampled.tolist()

    def score(self, chunk: Chunk, out: torch.Tensor) -> None:
        """Compute `chunk`, and write the logits of all its tokens to `out`."""
        tokens = self._prepare([chunk])
        self._model.forward(self._buffers.batch(tokens, 1, tokens), self._cache, out)

    def _prepare(self, chunks: list[Chunk]) -> int:
        self._model.cover(max([chunk.end for chunk in chunks]))
        return self._buffers.write(chunks)

    def _decode(self, sequences: int) -> torch.Tensor:
        start = time.perf_counter()
        decode = self._decodes.get(sequences)
        if decode is None:
            with runtime.record() as graph:
                sampled = self._run(sequences, sequences, sequences)
            decode = self._decodes[sequences] = _Decode(graph, sampled)
        elif decode.seconds < _LONGEST_REPLAY:
            decode.graph.replay()
        else:
            self._run(sequences, sequences, sequences)
        decode.seconds = time.perf_counter() - start
        return decode.sampled

    def _run(self, tokens: int, sequences: int, outputs: int) -> torch.Tensor:
        logits, sampled = self.logits[:outputs], self._tokens[:outputs]
        self._model.forward(self._buffers.batch(tokens, sequences, outputs), self._cache, logits)
        if outputs:
            ops.sample(logits, *self._buffers.sampling(slice(outputs)), out=sampled)
        return sampled
