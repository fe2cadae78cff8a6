"""A model on Braze's paged attention: all the sequences of a step in one pass."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor

from braze import ops, runtime
from braze.errors import ModelError
from braze.llm.cache.spec import CacheSpec, Retention
from braze.llm.cache.storage import PagedCache, page_bytes
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.projection import Projections
from braze.llm.limits import MAX_STEP_SEQUENCES
from braze.llm.models.transformers import trace
from braze.llm.models.transformers.attention import AttentionLayer, EmptyCache, run_packed
from braze.llm.models.transformers.model import TransformersModel
from braze.llm.models.transformers.programs import compute, copied
from braze.runtime.graph import submit_on_host, unobserved

# A trace costs about this many steps, and most sizes of batch pass quickly.
_STEPS_BEFORE_TRACE = 4


class PagedNetwork:
    def __init__(self, model: TransformersModel, layers: list[AttentionLayer]) -> None:
        self._model, self._layers = model, layers
        self.projections = Projections()
        self.traces = True
        self.scratch: trace.Scratch = {}

    @property
    def cache_specs(self) -> list[CacheSpec | None]:
        """By the current settings. How the model makes its keys is unknown."""
        spec = partial(CacheSpec.attention, device=self._model.device, has_plain_keys=False)
        return [
            spec(each.key_heads, (each.key_size, each.value_size), window=each.window)
            for each in self._layers
        ]

    @property
    def page_bytes(self) -> dict[Retention, int]:
        return page_bytes(self.cache_specs)

    def prepare(self, spans: Sequence[Span]) -> None:
        pass

    def forward(self, batch: Batch, caches: Sequence[Any], logits: Tensor) -> None:
        step: Callable[[], None] = partial(self.step, batch, caches, logits)
        if self.traces and len(batch.token_ids) <= MAX_STEP_SEQUENCES:
            step = _Repeated(step, self.scratch)
        submit_on_host("transformers", unobserved()(step))

    def step(self, batch: Batch, caches: Sequence[PagedCache], logits: Tensor) -> None:
        remaining = list(zip(self._layers, caches, strict=True))[::-1]

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
            if not remaining:
                raise ModelError("the model calls attention more often than it did as it loaded")
            layer, cache = remaining.pop()
            out = query.new_empty(1, query.shape[2], query.shape[1], layer.value_size)
            by_token = (each[0].transpose(0, 1) for each in (query, key, value))
            trace.run(partial(_attend, layer, batch, cache), *by_token, out=out[0])
            return out

        # Not every model can give the logits of no rows.
        rows = batch.output_rows if len(logits) else batch.query_starts[:1]
        inputs = batch.token_ids, batch.positions, rows
        result = run_packed(self._model, attend, EmptyCache(), *inputs)
        if remaining:
            raise ModelError("the model calls attention less often than it did as it loaded")
        if len(logits):
            trace.run(compute, copied, result, out=logits)


class _Repeated:
    """A step that becomes a graph once it has come a few times. Both give the same bits."""

    def __init__(self, step: Callable[[], None], scratch: trace.Scratch) -> None:
        self._step, self._scratch, self._count = step, scratch, 0
        self._graph: runtime.LaunchGraph | None = None

    def __call__(self) -> None:
        self._count += 1
        if self._graph is not None:
            self._graph.replay()
        elif self._count == _STEPS_BEFORE_TRACE:
            with suppress(trace.UntraceableError):
                self._graph = trace.record(self._step, self._scratch)
        else:
            self._step()


def _attend(
    layer: AttentionLayer,
    batch: Batch,
    cache: PagedCache,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    out: Tensor,
) -> None:
    keys, values = cache.tensors
    ops.write_kv(key, value, keys, values, cache.slots)
    ops.paged_attention(
        query,
        keys,
        values,
        cache.page_table,
        batch.query_starts,
        batch.context_lengths,
        scale=layer.scale,
        window=layer.window,
        soft_cap=layer.soft_cap,
        sinks=layer.sinks,
        out=out,
    )
