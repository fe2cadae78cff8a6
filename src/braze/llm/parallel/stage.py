"""One rank's part of a model, joined to the stages before and after it."""

from collections.abc import Sequence
from functools import partial

import torch

from braze.llm.cache.spec import CacheSpec
from braze.llm.cache.storage import LayerCache
from braze.llm.layers.batch import Batch, Span
from braze.llm.models import Model
from braze.llm.parallel.layers import Replicas
from braze.llm.parallel.mesh import Mesh
from braze.runtime.graph import submit_on_host


class Stage:
    """Runs a model that a `ShardLoader` loaded. Only the first embeds, and the last has logits."""

    def __init__(self, model: Model, mesh: Mesh, replicas: Replicas | None) -> None:
        self.model, self.mesh, self.replicas = model, mesh, replicas
        self.projections = model.projections

    @property
    def cache_specs(self) -> list[CacheSpec | None]:
        return self.model.cache_specs

    def prepare(self, spans: Sequence[Span]) -> None:
        if spans:
            self.model.prepare(spans)

    def forward(self, batch: Batch, caches: Sequence[LayerCache], logits: torch.Tensor) -> None:
        model, mesh, shard = self.model, self.mesh, self.mesh.shard
        hidden = model.hidden[: len(batch.token_ids)]
        if not len(hidden):  # An idle replica only lends its experts to the others.
            for mixture in self.replicas.mixtures if self.replicas else ():
                mixture(hidden)
            return
        if shard.is_first:
            model.embed(batch, hidden)
        else:
            submit_on_host("receive", partial(mesh.receive_hidden, hidden))
        if shard.is_last:
            model.head(model.run_layers(hidden, batch, caches), logits, norm=model.norm)
        else:
            model.run_layers(hidden, batch._replace(output_rows=None), caches)
            submit_on_host("send", partial(mesh.send_hidden, hidden))
