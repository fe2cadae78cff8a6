"""One rank's part of a model, and running it."""

from dataclasses import replace

import torch

from braze import ops
from braze.distributed.reducers import Finish
from braze.llm.batch import Batch
from braze.llm.kv_cache import LayerCache
from braze.llm.models import Model
from braze.llm.models.layers import Block, GatedMlp, Output
from braze.llm.models.mixture import Mixture, MixtureConfig
from braze.llm.parallel.layers import Replicas, RowParallel, SplitMixture
from braze.llm.parallel.mesh import Mesh
from braze.llm.runner import Runner, Shape
from braze.llm.scheduler import MAX_STEP_SEQUENCES, Chunk


class Stage:
    """Joins a model that a `ShardLoader` loaded to the other ranks."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        self.model, self.mesh = model, mesh
        shard, reducer = mesh.shard, mesh.tensor_reducer
        self.config = model.config.model_copy(update={"num_hidden_layers": len(shard.layers)})
        self.replicas = None
        if mesh.expert_reducer is not None and isinstance(shard.config, MixtureConfig):
            experts = shard.experts(shard.config.num_experts)
            self.replicas = Replicas(mesh.expert_reducer, shard.replica, experts)
        model.layers = [
            (replace(attention, output=self._join_output(attention.output)), self._join_mlp(mlp))
            for attention, mlp in model.layers
        ]
        self.vocabulary = shard.vocabulary if shard.splits_vocabulary else None
        if reducer is not None and self.vocabulary is not None:
            model.join_embeddings = lambda hidden: reducer.reduce(hidden, Finish(hidden))
            self._own_logits = self._no_logits(MAX_STEP_SEQUENCES if shard.is_last else 0)

    def prepare(self, chunks: list[Chunk]) -> None:
        self.model.prepare(chunks)

    def forward(self, batch: Batch, cache: list[LayerCache], logits: torch.Tensor) -> None:
        """Later stages start from `hidden` as it is, and only the last writes `logits`."""
        model, shard, reducer = self.model, self.mesh.shard, self.mesh.tensor_reducer
        x = model.activations.first(len(batch.token_ids))
        if shard.is_first:
            model.embed(batch, x.hidden)
        hidden = model.run_layers(x, batch, cache)
        if not shard.is_last:
            return
        if reducer is None or self.vocabulary is None:
            ops.linear(hidden, model.head, norm=model.norm, out=logits)
            return
        # Zeros stand for the other ranks' tokens, so the sum over the ranks gathers the logits.
        rows, first = len(logits), self.vocabulary.start
        own = self._own_logits[:rows] if rows <= MAX_STEP_SEQUENCES else self._no_logits(rows)
        ops.linear(
            hidden, model.head, norm=model.norm, out=own[:, first : self.vocabulary.stop + 1]
        )
        reducer.reduce(own[:, :-1], Finish(logits))

    def _no_logits(self, rows: int) -> torch.Tensor:
        """With a spare column, for the last rank's row of zeros."""
        shape = rows, self.config.vocab_size + 1
        return torch.zeros(shape, dtype=torch.float32, device=self.mesh.device)

    def _join_output(self, output: Output) -> Output:
        reducer = self.mesh.tensor_reducer
        return output if reducer is None else RowParallel.of(output, reducer)

    def _join_mlp(self, mlp: Block) -> Block:
        if isinstance(mlp, GatedMlp):
            return replace(mlp, down=self._join_output(mlp.down))
        if isinstance(mlp, Mixture) and (self.mesh.tensor_reducer or self.replicas):
            return SplitMixture(mlp, self.mesh.tensor_reducer, self.replicas)
        return mlp


class StageRunner(Runner):
    """The last stage samples and scores. The others `relay`."""

    def __init__(self, stage: Stage, pages: int, max_model_len: int) -> None:
        super().__init__(stage, pages, max_model_len, stage.mesh.device)
        self._stage, self._mesh = stage, stage.mesh
        self._hidden = stage.model.activations.hidden

    def relay(self, chunks: list[Chunk]) -> None:
        """Compute `chunks`, and pass the residual stream on."""
        tokens, mesh = self._prepare(chunks), self._mesh
        self._step(Shape(tokens, len(chunks), len(chunks)))
        mesh.check()
        if mesh.pipe is not None:
            mesh.pipe.send(self._hidden[:tokens], mesh.stage_ranks[mesh.shard.stage + 1])

    def _prepare(self, chunks: list[Chunk]) -> int:
        tokens, mesh, vocabulary = super()._prepare(chunks), self._mesh, self._stage.vocabulary
        if mesh.pipe is not None and not mesh.shard.is_first:
            mesh.pipe.receive(self._hidden[:tokens], mesh.stage_ranks[mesh.shard.stage - 1])
        elif vocabulary is not None:
            # Other ranks' tokens go to the row of zeros: -1 wraps round to it.
            rows = self._buffers.token_ids[:tokens].sub_(vocabulary.start)
            rows.clamp_(-1, len(vocabulary)).remainder_(len(vocabulary) + 1)
        return tokens

    def _run(self, tokens: int, sequences: int, outputs: int) -> None:
        if self._mesh.shard.is_last:
            super()._run(tokens, sequences, outputs)
        else:
            batch = self._buffers.batch(tokens, sequences, tokens)
            self._stage.forward(batch, self._cache, self.logits[:0])
