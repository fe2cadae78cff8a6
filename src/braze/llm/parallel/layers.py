"""The layers in which ranks meet. Each stands in for a plain one, and gives the same results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch

from braze import ops, settings
from braze.distributed.reducers import Finish, Reducer
from braze.errors import ModelError
from braze.llm.layers.batch import Span
from braze.llm.layers.mixture import Mixture
from braze.llm.layers.projection import Embedding, Output, Projection
from braze.llm.parallel.layout import multiplies_in_torch, split
from braze.ops.scaling import scaled_sum
from braze.runtime.graph import submit_on_host


def overlap_chunks(rows: int) -> list[slice]:
    """The runs of rows that are multiplied and reduced in turn. None is empty."""
    current = settings.current()
    count = min(current.overlap_chunks if current.overlap else 1, rows)
    if count < 2 or current.overlap_split_ratio is None:
        return [slice(run.start, run.stop) for run in split(rows, count)] if rows else []
    first = min(max(round(rows * current.overlap_split_ratio), 1), rows - count + 1)
    ends = [first + run.stop for run in split(rows - first, count - 1)]
    return [slice(*pair) for pair in pairwise([0, first, *ends])]


@dataclass(frozen=True, slots=True, kw_only=True)
class RowParallel(Projection):
    """Multiplies by this rank's inputs, and sums the ranks' products."""

    reducer: Reducer
    matrix: torch.Tensor | None  # for PyTorch to multiply by

    @classmethod
    def of(cls, plain: Projection, reducer: Reducer, *, is_first: bool) -> "RowParallel":
        # The ranks' products are summed, so only one of them may add the bias.
        bias = None if plain.bias is None else plain.bias * is_first
        matrix = plain.weight.unpack().float() if multiplies_in_torch() else None
        return cls(plain.weight, bias, plain.lora, reducer=reducer, matrix=matrix)

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        if norm is not None or activation is not None:
            raise ModelError("a projection whose inputs are split takes no norm or activation")
        self._multiply(x, self.biases(x), out)
        self.reducer.reduce(out, Finish(out))
        return out

    def accumulate(self, x: torch.Tensor, hidden: torch.Tensor, output: Output) -> None:
        """The all-reduce does the norm, the scale and the sum."""
        end_previous: Callable[[], object] | None = None
        chunks, biases = overlap_chunks(len(x)), self.biases(x)
        for rows in chunks:
            product = output.scratch[rows]
            own = biases if biases is None or biases.ndim == 1 else biases[rows]
            self._multiply(x[rows], own, product)
            if end_previous is not None:
                end_previous()
            finish = Finish(hidden[rows], hidden[rows], output.norm, output.scale)
            if rows is chunks[-1]:
                self.reducer.reduce(product, finish)
            else:
                end_previous = self.reducer.begin(product, finish)

    def _multiply(self, x: torch.Tensor, biases: torch.Tensor | None, out: torch.Tensor) -> None:
        if self.matrix is None:
            self.multiply(x, biases, out)
        elif biases is None:
            submit_on_host("torch.mm", partial(torch.mm, x, self.matrix.T, out=out))
        else:
            submit_on_host("torch.mm", partial(torch.addmm, biases, x, self.matrix.T, out=out))


@dataclass(frozen=True, slots=True)
class VocabParallelEmbedding(Embedding):
    """Holds the rows of `vocabulary`, and then a row of zeros for the other ranks' tokens."""

    vocabulary: range
    reducer: Reducer
    rows: torch.Tensor  # a buffer for the step's tokens, as rows of the table

    def prepare(self, spans: Sequence[Span]) -> None:
        own, zeros = self.vocabulary, len(self.vocabulary)
        tokens = (token for span in spans for token in span.token_ids)
        rows = [token - own.start if token in own else zeros for token in tokens]
        self.rows[: len(rows)] = torch.tensor(rows, dtype=self.rows.dtype, device="cpu")

    def __call__(self, token_ids: torch.Tensor, out: torch.Tensor) -> None:
        ops.embedding(self.rows[: len(token_ids)], self.table, out=out)
        self.reducer.reduce(out, Finish(out))


@dataclass(frozen=True, slots=True, kw_only=True)
class VocabParallelHead(Projection):
    """Zeros stand for the other ranks' tokens, so the sum over the ranks gathers the logits."""

    vocabulary: range
    reducer: Reducer
    zeros: torch.Tensor  # [rows, vocabulary size + 1]: the table's last row needs a column too

    def __call__(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        *,
        norm: ops.RmsNorm | None = None,
        activation: str | None = None,
    ) -> torch.Tensor:
        rows, (kept, width) = len(out), self.zeros.shape
        own = self.zeros[:rows] if rows <= kept else self.zeros.new_zeros(rows, width)
        columns = slice(self.vocabulary.start, self.vocabulary.stop + 1)
        ops.linear(x, self.weight, norm=norm, out=own[:, columns])
        self.reducer.reduce(own[:, :-1], Finish(out))
        return out


@dataclass
class Replicas:
    """The replicas that share out the experts."""

    reducer: Reducer
    own: int
    pooled: torch.Tensor  # a buffer for the tokens of all
    zeros: torch.Tensor  # of the same shape
    rows: Sequence[tuple[int, int]] = ()  # the tokens and outputs of each, in the step at hand
    mixtures: list["ParallelMixture"] = field(default_factory=list)  # in the order of their layers


@dataclass(frozen=True, slots=True)
class ParallelMixture:
    """A mixture of which this rank holds some columns, some experts, or both."""

    mixture: Mixture
    reducer: Reducer | None  # over the ranks with the other columns
    replicas: Replicas | None
    has_only_outputs: bool  # In the last layers, no other rows of a step are left.

    @property
    def weight_bytes(self) -> int:
        return self.mixture.weight_bytes

    def __call__(self, hidden: torch.Tensor) -> None:
        self._apply(hidden, residual=hidden, out=hidden)

    def compute(self, hidden: torch.Tensor, out: torch.Tensor) -> None:
        self._apply(hidden, residual=None, out=out)

    def _apply(
        self, hidden: torch.Tensor, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if self.replicas is None:
            update = self.mixture.buffers.get("update", hidden.shape[1])[: len(hidden)]
            self.mixture.compute(hidden, update)
        else:
            update = self._apply_pooled(self.replicas, hidden)
        if self.reducer is None:
            scaled_sum(update, 1.0, residual, out=out)
        else:
            self.reducer.reduce(update, Finish(out, residual))

    def _apply_pooled(self, replicas: Replicas, hidden: torch.Tensor) -> torch.Tensor:
        """Gather all replicas' tokens, apply this rank's experts, and return our tokens' sums."""
        counts = [outputs if self.has_only_outputs else tokens for tokens, outputs in replicas.rows]
        first, pooled = sum(counts[: replicas.own]), replicas.pooled[: sum(counts)]
        own = pooled[first : first + len(hidden)]
        if len(own) < len(pooled):
            scaled_sum(replicas.zeros[: len(pooled)], 1.0, out=pooled)
        scaled_sum(hidden, 1.0, out=own)
        replicas.reducer.reduce(pooled, Finish(pooled))
        self.mixture.compute(pooled, pooled)
        replicas.reducer.reduce(pooled, Finish(pooled))
        return own
