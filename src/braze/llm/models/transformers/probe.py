"""Finds the fastest way to run a model that gives the logits of its own plain forward pass."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Conv1D

from braze import settings
from braze.errors import ModelError, warn_once
from braze.llm.cache.spec import PAGE_SIZE
from braze.llm.cache.storage import PagedCache, allocate_cache
from braze.llm.layers.batch import Batch
from braze.llm.models.transformers import trace
from braze.llm.models.transformers.attention import IMPLEMENTATION, survey
from braze.llm.models.transformers.config import refusing
from braze.llm.models.transformers.experts import expert_matrices
from braze.llm.models.transformers.model import TransformersModel
from braze.llm.models.transformers.own_cache import OwnCacheNetwork, State
from braze.llm.models.transformers.paged import PagedNetwork


class _Chunk(NamedTuple):
    sequence: int
    start: int
    end: int
    outputs: int


_LENGTHS = 37, 7
_PAGES = 2  # of each sequence
_STEPS = (
    [_Chunk(0, 0, 19, 3)],
    [_Chunk(0, 19, 35, 16), _Chunk(1, 0, 5, 5)],
    [_Chunk(1, 5, 6, 1), _Chunk(0, 35, 36, 1)],
    [_Chunk(0, 36, 37, 1)],
    [_Chunk(1, 6, 7, 1)],
)
_EARLY_POSITIONS = [0, 7, 19, 30]
# Relative errors of a row: what rounding explains with keys in half precision, and without.
_HALF_NOISE, _FLOAT_NOISE = 1e-2, 1e-3


class Probe:
    """Runs two short sequences. `label` names the model in warnings."""

    def __init__(self, model: TransformersModel, label: str) -> None:
        self._model, self._label = model, label
        vocabulary, generator = model.vocab_size, torch.Generator().manual_seed(0)
        self._tokens = [  # Special tokens lie at either end.
            torch.randint(vocabulary // 8, vocabulary // 2 + 1, (n,), generator=generator).to(
                model.device
            )
            for n in _LENGTHS
        ]
        # Some models count positions, or begin afresh, by these.
        text = model.module.config.get_text_config(decoder=True)
        for place, name in ((9, "pad_token_id"), (14, "eos_token_id")):
            token = getattr(text, name, None)
            if isinstance(token, int) and 0 <= token < vocabulary:
                self._tokens[0][place] = token
        self._inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        with refusing("its forward pass fails on text"), self._hooked(self._remember):
            self._expected = [model.plain(each) for each in self._tokens]
        if self._expected[0].shape != (_LENGTHS[0], vocabulary):
            raise ModelError("it does not give a logit for each token of its vocabulary")
        if not all(each.isfinite().all() for each in self._expected):
            raise ModelError("its logits are not finite")

    def stable_length(self, context: int) -> int:
        """The longest sequence, up to `context`, in which earlier tokens ignore the last's place.

        Some rotary embeddings change for all tokens at some length, which no cache can follow.
        """

        def early_logits(length: int) -> Tensor:
            positions = torch.tensor([[*_EARLY_POSITIONS, length - 1]], device=self._model.device)
            return self._model.plain(self._tokens[0][:5], position_ids=positions)[:-1]

        def has_changed(length: int) -> bool:
            with suppress(IndexError), self._hooked(partial(self._snap, _FLOAT_NOISE / 100)):
                return not _agree(early_logits(length), expected, _FLOAT_NOISE / 100)
            return True  # A table of positions has run out.

        if context <= _LENGTHS[0] or not self._is_causal():
            return context
        try:
            with self._hooked(self._remember):
                expected = early_logits(_LENGTHS[0])
        except Exception:  # It takes no positions with gaps, so it cannot be paged either.
            return context
        with refusing("it fails at the end of its context"):
            if not has_changed(context):
                return context
            return bisect_left(range(context), True, lo=_LENGTHS[0], key=has_changed) - 1

    def network(self, context: int) -> PagedNetwork | OwnCacheNetwork:
        try:
            return self._paged(max(context, _LENGTHS[0]))
        except ModelError as error:
            obstacle = str(error).partition(" (")[0]  # The rest is about our stand-ins.
        network = self._own_cache()
        pace = " Prompts advance a token at a time." if network.token_by_token else ""
        warn_once(
            f"{self._label} runs with its own cache, a sequence at a time and with no prefix "
            f"caching, because {obstacle}.{pace}"
        )
        return network

    def _paged(self, context: int) -> PagedNetwork:
        model = self._model
        model.use_attention(IMPLEMENTATION)
        with refusing("it needs more of its cache or its mask than paged attention has"):
            network = PagedNetwork(model, survey(model, self._tokens[1], context))
            with settings.override(kv_cache_dtype="float16"):  # Codes' noise could hide a fault.
                pages = dict.fromkeys(network.page_bytes, _PAGES * len(_LENGTHS))
                tensors = allocate_cache(network.cache_specs, pages, model.device)
            steps = [self._paged_step(chunks, tensors) for chunks in _STEPS]
            with self._hooked(partial(self._snap, _HALF_NOISE)):
                for chunks, step in zip(_STEPS, steps, strict=True):
                    network.step(*step)
                    if not _agree(step[2], self._wanted(chunks), _HALF_NOISE):
                        raise ModelError("its logits change when sequences are packed and paged")
        try:
            self._check_replay(network, steps[-2], steps[-1])
        except trace.UntraceableError as error:
            network.traces = False
            warn_once(f"{self._label} decodes more slowly, with no launch graph, because {error}")
        return network

    def _paged_step(self, chunks: list[_Chunk], tensors: list[Any]) -> tuple[Batch, Any, Tensor]:
        indices = partial(torch.tensor, dtype=torch.int32, device=self._model.device)
        places = [(each.sequence, at) for each in chunks for at in range(each.start, each.end)]
        starts = [0, *accumulate(each.end - each.start for each in chunks)]
        ends = zip(chunks, starts[1:], strict=True)
        rows = [row for each, end in ends for row in range(end - each.outputs, end)]
        batch = Batch(
            token_ids=indices([int(self._tokens[sequence][at]) for sequence, at in places]),
            positions=indices([at for _, at in places]),
            query_starts=indices(starts),
            context_lengths=indices([each.end for each in chunks]),
            output_rows=None if len(rows) == len(places) else indices(rows),
        )
        table = indices([[each.sequence * _PAGES + n for n in range(_PAGES)] for each in chunks])
        slots = indices([sequence * _PAGES * PAGE_SIZE + at for sequence, at in places])
        caches = [PagedCache(each, table, slots) for each in tensors]
        return batch, caches, torch.empty_like(self._wanted(chunks))

    def _check_replay(self, network: PagedNetwork, traced: Any, other: Any) -> None:
        """Trace one step, and replay it with the inputs of another. This also compiles for it."""
        graph = trace.record(partial(network.step, *traced), network.scratch)
        targets, sources = ([*batch[:4], *caches[0][1:3]] for batch, caches, _ in (traced, other))
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        graph.replay()
        network.step(*other)
        if not _agree(traced[2], other[2], _HALF_NOISE):
            raise trace.UntraceableError("a replay gives other logits")

    def _own_cache(self) -> OwnCacheNetwork:
        if not self._is_causal():
            raise ModelError("its tokens attend to later ones, so it is no decoder")
        problem = ModelError("with its own cache, it does not give the logits that it does without")
        # SDPA takes less memory on long contexts.
        attentions = ["sdpa", "eager"] if self._model.module._supports_sdpa else ["eager"]
        for token_by_token, has_positions, attention in product(
            (False, True), (True, False), attentions
        ):
            self._model.use_attention(attention)
            network = OwnCacheNetwork(
                self._model, token_by_token=token_by_token, has_positions=has_positions
            )
            try:
                with refusing("it fails with its own cache"):
                    if self._continues(network):
                        network.measure(self._tokens[0][:PAGE_SIZE])
                        return network
            except ModelError as error:
                problem = error
        raise problem

    def _continues(self, network: OwnCacheNetwork) -> bool:
        states = [State() for _ in _LENGTHS]
        with self._hooked(partial(self._snap, _FLOAT_NOISE)):
            for chunk in (each for chunks in _STEPS for each in chunks):
                tokens = self._tokens[chunk.sequence][chunk.start : chunk.end]
                logits = network.extend(states[chunk.sequence], tokens, chunk.outputs)
                if not _agree(logits, self._wanted([chunk]), _FLOAT_NOISE):
                    return False
        return True

    def _is_causal(self) -> bool:
        self._model.use_attention("eager")
        changed = torch.cat((self._tokens[1][:4], self._tokens[0][:3]))
        with self._hooked(partial(self._snap, _FLOAT_NOISE)):
            return _agree(self._model.plain(changed)[:4], self._expected[1][:4], _FLOAT_NOISE)

    def _wanted(self, chunks: list[_Chunk]) -> Tensor:
        return torch.cat([self._expected[x.sequence][x.end - x.outputs : x.end] for x in chunks])

    @contextmanager
    def _hooked(self, hook: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
        """Pass the input rows of each linear layer but the head through `hook`."""

        def on_rows(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if not args or not args[0].numel():
                return args
            return hook(module, args[0].reshape(-1, args[0].shape[-1])).view(args[0].shape), *args[
                1:
            ]

        head = self._model.module.get_output_embeddings()
        with ExitStack() as stack:
            for module in self._model.module.modules():
                is_linear = isinstance(module, nn.Linear | Conv1D) or expert_matrices(module)
                if is_linear and module is not head:
                    stack.enter_context(module.register_forward_pre_hook(on_rows))
            yield

    def _remember(self, module: nn.Module, rows: Tensor) -> Tensor:
        self._inputs[module].append(rows.clone())
        return rows

    def _snap(self, noise: float, module: nn.Module, rows: Tensor) -> Tensor:
        """Replace each row by that of the plain pass, if they differ by no more than noise.

        Quantised inputs and routers amplify rounding errors, layer after layer, until they could
        hide a real fault. This keeps the errors from adding up.
        """
        if module not in self._inputs:
            return rows
        known = torch.cat(self._inputs[module])
        distances, nearest = torch.cdist(rows.cpu().double(), known.cpu().double()).min(dim=1)
        is_near = distances.to(rows) <= noise * rows.norm(dim=1)
        return torch.where(is_near[:, None], known[nearest], rows)


def _agree(actual: Tensor, expected: Tensor, noise: float) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).std(dim=1) <= noise * expected.std(dim=1)).all())
