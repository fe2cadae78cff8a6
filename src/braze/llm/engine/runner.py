"""Carries out step plans on a model, or on one rank's part of it."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch

from braze import ops, runtime
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec, Retention
from braze.llm.cache.storage import LayerCache, allocate_cache
from braze.llm.engine.inputs import Shape, StepInputs, TokenMasks
from braze.llm.engine.pace import FEWEST_TOKENS
from braze.llm.engine.plan import Admission, Chunk, ChunkResult, StepPlan, StepResult
from braze.llm.engine.speculation.costs import MOST_SHAPES
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.projection import Projections
from braze.llm.limits import MAX_STEP_SEQUENCES
from braze.llm.sampling.logprobs import TopLogprobs
from braze.llm.sampling.penalties import LogitBias
from braze.runtime.arithmetic import cdiv
from braze.runtime.memory import allocate

# A graph takes about a megabyte. This many cover every batch size, with masks and without, the
# prompts' usual chunks, and the usual steps with drafts.
_MOST_GRAPHS = 2 * MAX_STEP_SEQUENCES + 8 + MOST_SHAPES


class Network(Protocol):
    """A `Decoder`, or one rank's part of it."""

    @property
    def cache_specs(self) -> list[CacheSpec | None]: ...

    @property
    def projections(self) -> Projections: ...

    def prepare(self, spans: Sequence[Span]) -> None: ...

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None: ...


class Computed(NamedTuple):
    logits: torch.Tensor  # those that the chunks want, in order
    sampled: int  # how many of the first rows a token was drawn from


class _Slot:
    """What plans have told of one sequence."""

    def __init__(self, admission: Admission, pools: int) -> None:
        self.sampling, self.images = admission.sampling, admission.images
        self.adapter = admission.adapter
        self.penalties = admission.sampling.new_penalties(admission.history)
        self._counted = len(admission.history)  # the tokens that `penalties` has
        self.bias = LogitBias(self.sampling.logit_bias) if self.sampling.logit_bias else None
        self.tables = [array("i") for _ in range(pools)]

    def update(self, chunk: Chunk) -> None:
        for pool, index, page in chunk.new_pages:
            table = self.tables[pool]
            table.extend([0] * (index + 1 - len(table)))
            table[index] = page
        self.count(chunk, chunk.known_end)

    def count(self, chunk: Chunk, end: int) -> None:
        """Give the penalties the tokens up to `end`. One that is computed again counts once."""
        if self.penalties is not None and end > self._counted:
            self.penalties.extend(chunk.token_ids[self._counted - chunk.start : end - chunk.start])
            self._counted = end

    def adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        """One row with its bias and then its penalties."""
        logits = logits if self.bias is None else self.bias.apply(logits)
        return logits if self.penalties is None else self.penalties.apply(logits)


class Runner:
    """`pages` is the size of each pool. A network that gives no logits has a `vocab_size` of 0."""

    def __init__(
        self,
        model: Network,
        pages: Mapping[Retention, int],
        max_model_len: int,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self._model, self.pages, self.max_model_len = model, pages, max_model_len
        self.layer_shapes, self._adapters = model.projections.shapes, model.projections.adapters
        specs = model.cache_specs
        self._caches = list(zip(specs, allocate_cache(specs, pages, device), strict=True))
        self._inputs = StepInputs(list(pages), cdiv(max_model_len, PAGE_SIZE), device)
        self._masks = TokenMasks(vocab_size, device)
        self._slots: dict[int, _Slot] = {}
        self._tokens = torch.zeros(MAX_STEP_SEQUENCES, dtype=torch.int64, device=device)
        self._graphs: dict[Shape, runtime.LaunchGraph] = {}  # The least recently used first.
        self._is_replay = False
        # The outputs of the latest step, if a token was drawn from each.
        self.logits = allocate((MAX_STEP_SEQUENCES, vocab_size), torch.float32, device)

    def run(self, plan: StepPlan) -> StepResult:
        return self.results(plan, self.compute(plan))

    def compute(self, plan: StepPlan) -> Computed:
        """Extend the caches and sample."""
        if plan.adapters is not None:
            self._graphs = {key: each for key, each in self._graphs.items() if not key.has_adapters}
            self._adapters.change(plan.adapters.kept, plan.adapters.added)
        slots, spans, self._is_replay = [], [], False
        for chunk in plan.chunks:
            if chunk.admission is not None:
                self._slots[chunk.slot] = _Slot(chunk.admission, len(self.pages))
            slot = self._slots[chunk.slot]
            slot.update(chunk)
            slots.append(slot)
            spans.append(Span(chunk.start, chunk.token_ids, slot.images, chunk.embeddings))
        self._model.prepare(spans)
        tables, samplings = [each.tables for each in slots], [each.sampling for each in slots]
        adapters = [each.adapter for each in slots]
        tokens, outputs = self._inputs.write(plan.chunks, tables, samplings, adapters)
        drawn = [chunk for chunk in plan.chunks if chunk.draws]
        sampled = sum(chunk.draws for chunk in drawn)
        extras = any(adapters), self._masks.write(drawn)
        shape = Shape(tokens, len(slots), sampled, outputs, plan.replica_rows, *extras)
        if outputs == sampled:
            self._replay(shape)
            return Computed(self.logits, sampled)
        logits = allocate((outputs, self.logits.shape[1]), torch.float32, self.logits.device)
        self._forward(shape, logits)
        return Computed(logits, sampled)

    def results(self, plan: StepPlan, computed: Computed) -> StepResult:
        """What the driver needs of the step that `compute` has just run."""
        logits, sampled = computed
        stops = accumulate(each.outputs for each in plan.chunks)
        # A chunk's first token is drawn from the row before those of its drafts.
        places = [
            (chunk, slice(stop - chunk.outputs, stop), stop - 1 - len(chunk.drafts))
            for chunk, stop in zip(plan.chunks, stops, strict=True)
        ]
        for chunk, _, drawn in places:
            if chunk.draws:
                self._resample(chunk, logits, drawn)
        tokens, results = self._tokens[:sampled].tolist(), []  # One wait for the device.
        for chunk, rows, drawn in places:
            if chunk.draws:
                results.append(self._draw(chunk, logits, tokens, drawn))
            elif chunk.task == "score":
                results.append(self._score(chunk, logits[rows]))
            elif chunk.task == "pool":
                results.append(ChunkResult(logits=logits[rows]))
        return StepResult(results, self._is_replay)

    def drop_graphs(self) -> None:
        """They are recorded again as needed. On a GPU, this frees their scratch memory."""
        self._graphs = {}

    def _resample(self, chunk: Chunk, logits: torch.Tensor, row: int) -> bool:
        """Draw a row again if it has a bias or penalties, which the step's own draw leaves out."""
        slot = self._slots[chunk.slot]
        if slot.penalties is None and slot.bias is None:
            return False
        self._sample(slot.adjusted(logits[row])[None], slice(row, row + 1), chunk.has_masks)
        return True

    def _draw(self, chunk: Chunk, logits: torch.Tensor, tokens: list[int], row: int) -> ChunkResult:
        """The token of `row`, and of each next row for as long as the drafts were right."""
        slot, end, results = self._slots[chunk.slot], chunk.known_end, []
        count, token = slot.sampling.logprobs, tokens[row]
        while True:
            if token < 0:
                results.append(ChunkResult(is_finite=False))
            elif count is None:
                results.append(ChunkResult(token))
            else:
                results.append(ChunkResult(token, TopLogprobs.of(logits[row], token, count)))
            if end == chunk.end or token != chunk.token_ids[end - chunk.start]:
                results[0].accepted = results[1:]
                return results[0]
            row, end = row + 1, end + 1
            slot.count(chunk, end)
            token = int(self._tokens[row]) if self._resample(chunk, logits, row) else tokens[row]

    def _score(self, chunk: Chunk, logits: torch.Tensor) -> ChunkResult:
        if not torch.stack(logits.aminmax()).isfinite().all():
            return ChunkResult(is_finite=False)
        count = self._slots[chunk.slot].sampling.prompt_logprobs
        if chunk.next_token is None or count is None:
            return ChunkResult(logits=logits)
        targets = *chunk.token_ids[1:], chunk.next_token
        pairs = zip(logits, targets, strict=True)
        return ChunkResult(scores=[TopLogprobs.of(row, target, count) for row, target in pairs])

    def _replay(self, shape: Shape) -> None:
        graph, tokens = self._graphs.pop(shape, None), shape.tokens
        if graph is not None:
            graph.replay()
            self._is_replay = True
        elif tokens == shape.outputs or (tokens >= FEWEST_TOKENS and tokens.bit_count() == 1):
            with runtime.record() as graph:
                self._forward(shape, self.logits[: shape.outputs])
        else:  # Only decode steps and whole budgets of prompt are likely to come again.
            self._forward(shape, self.logits[: shape.outputs])
            return
        self._graphs[shape] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _forward(self, shape: Shape, logits: torch.Tensor) -> None:
        caches = [
            None if spec is None else self._inputs.cache(shape, spec.retention, tensors)
            for spec, tensors in self._caches
        ]
        self._adapters.use(*self._inputs.adapters(shape))
        self._model.forward(self._inputs.batch(shape), caches, logits)
        if shape.sampled and logits.shape[1]:
            self._sample(logits[: shape.sampled], slice(shape.sampled), shape.has_masks)

    def _sample(self, logits: torch.Tensor, rows: slice, has_masks: bool) -> None:
        allowed = self._masks.rows[rows] if has_masks else None
        ops.sample(logits, *self._inputs.sampling(rows), allowed=allowed, out=self._tokens[rows])
