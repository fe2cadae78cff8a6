"""A model that paged attention cannot serve: each sequence in turn, with the model's own cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from braze.errors import StateError
from braze.llm.cache.spec import PAGE_SIZE, CacheSpec, Retention
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.projection import Projections
from braze.llm.models.transformers.model import TransformersModel
from braze.runtime.arithmetic import cdiv
from braze.runtime.graph import submit_on_host, unobserved


@dataclass
class State:
    cache: Any = None
    length: int = 0

    @property
    def nbytes(self) -> int:
        return _bytes_in(self.cache, set())


class OwnCacheNetwork:
    """The engine's pages hold nothing here, but stand for the memory of the caches.

    So the scheduler admits no more than fits. A sequence is known by its first page, and its state
    is dropped when another sequence gets any of its pages. No page may be shared.

    Some caches can only be continued `token_by_token`. Some models need positions and a mask, and
    others go wrong with them.
    """

    def __init__(
        self, model: TransformersModel, *, token_by_token: bool, has_positions: bool
    ) -> None:
        self._model, self.token_by_token = model, token_by_token
        self._has_positions = has_positions
        self.projections = Projections()
        self.cache_specs: list[CacheSpec | None] = [CacheSpec.paged((1,))]
        self.page_bytes: dict[Retention, int] = {}
        self._spans: Sequence[Span] = ()
        self._states: dict[int, State] = {}
        self._owners: dict[int, tuple[int, State]] = {}  # by page: a first page, and its state

    def measure(self, token_ids: Tensor) -> None:
        """Find what a cache takes for each token, and whatever its length."""
        state, half = State(), len(token_ids) // 2
        self.extend(state, token_ids[:half], 0)
        before = state.nbytes
        self.extend(state, token_ids[half:], 0)
        each = max(state.nbytes - before, 0) // (len(token_ids) - half)
        self.page_bytes = {Retention(): max(each, 1) * PAGE_SIZE}
        if (fixed := before - each * half) > each * PAGE_SIZE:
            self.cache_specs.append(spec := CacheSpec.recurrent((1,)))
            self.page_bytes[spec.retention] = fixed

    def prepare(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def forward(self, batch: Batch, caches: Sequence[Any], logits: Tensor) -> None:
        step = partial(self._step, batch, caches[0].page_table, logits)
        submit_on_host("transformers", unobserved()(step))

    def extend(self, state: State, token_ids: Tensor, outputs: int) -> Tensor:
        """The logits of the last `outputs` tokens."""
        model, module = self._model, self._model.module
        if self.token_by_token and state.length and len(token_ids) > 1:
            first = len(token_ids) - outputs
            pieces = enumerate(token_ids[:, None])
            return torch.cat([self.extend(state, each, int(n >= first)) for n, each in pieces])
        if not state.length and model.cache_name == "cache" and _takes_dynamic_cache(module):
            state.cache = transformers.DynamicCache(config=module.config)
        count, device = len(token_ids), token_ids.device
        inputs = {model.cache_name: state.cache}
        if self._has_positions:
            inputs["position_ids"] = torch.arange(count, device=device)[None] + state.length
            inputs["attention_mask"] = token_ids.new_ones(1, state.length + count).long()
        state.length += count
        logits, cache = model(
            token_ids,
            torch.arange(count - max(outputs, 1), count, device=device),
            use_cache=True,
            **inputs,
        )
        state.cache = state.cache if cache is None else cache
        return logits[:outputs]

    def _step(self, batch: Batch, page_table: Tensor, logits: Tensor) -> None:
        wanted = range(len(logits)) if batch.output_rows is None else batch.output_rows.tolist()
        row = done = 0
        for span, pages in zip(self._spans, page_table, strict=True):
            state = self._state(span, pages[: cdiv(span.end, PAGE_SIZE)].tolist())
            rows = range(row, row := row + len(span.token_ids))
            outputs = sum(each in rows for each in wanted)
            tokens = batch.token_ids[rows.start : rows.stop]
            logits[done : (done := done + outputs)] = self.extend(state, tokens, outputs)

    def _state(self, span: Span, pages: list[int]) -> State:
        state = self._states.get(pages[0]) if span.start else State()
        if state is None or state.length != span.start:
            raise StateError("a model's own cache can only go on from its end")
        for page in pages[cdiv(span.start, PAGE_SIZE) :]:
            first, former = self._owners.get(page, (None, None))
            if first is not None and self._states.get(first) is former:
                self._states.pop(first).cache = None
            self._owners[page] = pages[0], state
        self._states[pages[0]] = state
        return state


def _takes_dynamic_cache(model: Any) -> bool:
    """As `generate` decides. Other models make their own."""
    return bool(getattr(model, "_supports_default_dynamic_cache", bool)())


def _bytes_in(value: object, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, type | nn.Module):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes_in(each, seen) for each in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(each, seen) for each in parts.values())
