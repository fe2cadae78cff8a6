"""A checkpoint's head for multi-token prediction (MTP): one more layer, which sees a token ahead.

At position `i` it takes the model's normalised last hidden state there, and token `i + 1`. It gives
the logits of token `i + 2`, and a state from which it can go on in the same way.
"""

from collections.abc import Sequence

import torch

from braze import ops
from braze.errors import ModelError
from braze.llm.cache.spec import CacheSpec
from braze.llm.cache.storage import LayerCache
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.loader import WeightLoader
from braze.llm.models import Model
from braze.llm.models.decoder import MtpNames
from braze.llm.sources.checkpoint import Checkpoint, Matrix


class MtpCheckpoint(Checkpoint):
    """Only the head's tensors. Its layer goes by the name of the one after the model's last."""

    def __init__(self, whole: Checkpoint, names: MtpNames, index: int) -> None:
        if f"{names.projection}.weight" not in whole:
            raise ModelError(f"{whole.path} holds no MTP head: it has no {names.projection}")
        self._whole, layer = whole, f"model.layers.{index}."
        copies = f"{layer}embed_tokens.", f"{layer}shared_head.head."  # of the model's own
        self._stored = {
            name.replace(names.layer, layer, 1): name
            for name in whole.sizes()
            if name.startswith(names) and not name.startswith(copies)
        }
        super().__init__(whole.path, whole.stamps, self._stored)
        self.scheme, self.column_multiple = whole.scheme, whole.column_multiple

    def sizes(self) -> dict[str, tuple[int, int]]:
        sizes = self._whole.sizes()
        return {name: sizes[stored] for name, stored in self._stored.items()}

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        return self._whole.read(self._stored.get(name, name), shape, runs)

    def read_matrix(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> Matrix:
        return self._whole.read_matrix(self._stored.get(name, name), shape, runs)


class WithStates:
    """A model that leaves every token's last hidden state in `states`."""

    def __init__(self, model: Model) -> None:
        self._model, self.projections = model, model.projections
        self.cache_specs, self.prepare = model.cache_specs, model.prepare
        self.states, self._kept = (
            model.buffers.get(name, model.config.hidden_size) for name in ("states", "kept hidden")
        )

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None:
        model = self._model
        hidden = model.hidden[: len(batch.token_ids)]
        model.embed(batch, hidden)
        model.run_layers(hidden, batch._replace(output_rows=None), caches)
        ops.rms_norm(hidden, *model.norm, out=self.states[: len(hidden)])
        if (rows := batch.output_rows) is not None:
            hidden = ops.embedding(rows, hidden, out=self._kept[: len(rows)])
        model.head(hidden, logits, norm=model.norm)


class MtpHead:
    """A span's `embeddings` are its hidden states.

    A step either only extends the cache, or gives logits and `states` for all of its tokens.
    The embedding, the rotary tables and the output head are the model's.
    """

    def __init__(self, model: Model, weights: WeightLoader, names: MtpNames) -> None:
        self._model, self.projections = model, weights.projections
        index, width = model.config.num_hidden_layers, model.config.hidden_size
        self._token_norm, self._state_norm, self._norm = (
            model.load_norm(weights, name)
            for name in (names.token_norm, names.state_norm, names.norm)
        )
        self._projection = weights.projection({names.projection: width}, 2 * width)
        self._mixer, self._mlp = (
            model.load_mtp_mixer(weights, index),
            model.load_mlp(weights, index),
        )
        self.cache_specs: list[CacheSpec | None] = [self._mixer.cache_spec]
        self._joined = weights.buffers.get("joined", 2 * width)
        self._inputs, self.states, self._hidden = (
            weights.buffers.get(name, width) for name in ("inputs", "states", "hidden")
        )

    def prepare(self, spans: Sequence[Span]) -> None:
        self._model.prepare(spans)
        row = 0
        for span in spans:
            for _, states in span.embeddings:
                self._inputs[row : (row := row + len(states))] = states

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None:
        count, width = len(batch.token_ids), self._hidden.shape[1]
        hidden, joined = self._hidden[:count], self._joined[:count]
        self._model.embed(batch, hidden)
        ops.rms_norm(hidden, *self._token_norm, out=joined[:, :width])
        ops.rms_norm(self._inputs[:count], *self._state_norm, out=joined[:, width:])
        self._projection(joined, hidden)
        mixed = self._mixer.mix(hidden, batch, caches[0])
        if len(logits):
            self._mixer.output(mixed, hidden)
            self._mlp(hidden)
            ops.rms_norm(hidden, *self._norm, out=self.states[:count])
            self._model.head(hidden, logits, norm=self._norm)
