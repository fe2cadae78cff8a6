"""The layers in which ranks meet."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from braze import ops, settings
from braze.distributed.reducers import Finish, Reducer
from braze.llm.models.layers import Activations, Output
from braze.llm.models.mixture import Mixture
from braze.llm.parallel.layout import multiplies_in_torch, split
from braze.ops.experts import moe, route
from braze.ops.scaling import scaled_sum
from braze.runtime.graph import submit_on_host, unobserved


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
class RowParallel(Output):
    """Multiplies by this rank's columns. The all-reduce does the norm, the scale and the sum."""

    reducer: Reducer
    matrix: torch.Tensor | None  # for PyTorch to multiply by

    @classmethod
    def of(cls, output: Output, reducer: Reducer) -> "RowParallel":
        matrix = output.linear.weight.unpack().float() if multiplies_in_torch() else None
        return cls(output.linear, output.norm, output.scale, reducer=reducer, matrix=matrix)

    def __call__(self, source: torch.Tensor, x: Activations) -> None:
        end_previous: Callable[[], object] | None = None
        chunks = overlap_chunks(len(source))
        for rows in chunks:
            product, hidden = x.update[rows], x.hidden[rows]
            self._multiply(source[rows], product)
            if end_previous is not None:
                end_previous()
            finish = Finish(hidden, hidden, self.norm, self.scale)
            if rows is chunks[-1]:
                self.reducer.reduce(product, finish)
            else:
                end_previous = self.reducer.begin(product, finish)

    def _multiply(self, source: torch.Tensor, out: torch.Tensor) -> None:
        bias, matrix = self.linear.bias, self.matrix
        if matrix is None:
            ops.linear(source, self.linear.weight, bias, out=out)
        elif bias is None:
            submit_on_host("torch.mm", partial(torch.mm, source, matrix.T, out=out))
        else:
            submit_on_host("torch.mm", partial(torch.addmm, bias, source, matrix.T, out=out))


class Replicas:
    """The replicas that share out the experts, and their tokens in the step at hand."""

    def __init__(self, reducer: Reducer, own: int, experts: range) -> None:
        self.reducer, self.own, self.experts = reducer, own, experts
        self.tokens: list[int] = []


@dataclass(frozen=True, slots=True)
class SplitMixture:
    """A mixture of which this rank holds some columns, some experts, or both."""

    mixture: Mixture
    reducer: Reducer | None  # over the ranks with the other columns
    replicas: Replicas | None

    def __call__(self, x: Activations) -> None:
        """Add the block's result to `hidden`."""
        if self.replicas is None:
            self.mixture.apply(x.hidden, residual=None, out=x.update)
        else:
            submit_on_host("experts", partial(self._visit, self.replicas, x.hidden, x.update))
        if self.reducer is None:
            scaled_sum(x.update, 1.0, x.hidden, out=x.hidden)
        else:
            self.reducer.reduce(x.update, Finish(x.hidden, x.hidden))

    def _visit(self, replicas: Replicas, hidden: torch.Tensor, out: torch.Tensor) -> None:
        """Pool all replicas' tokens, apply this rank's experts, and take our tokens' sums back.

        Shapes here depend on the other replicas, so a graph replays this as a host step.
        """
        mixture, first = self.mixture, sum(replicas.tokens[: replicas.own])
        own = slice(first, first + len(hidden))
        pooled = hidden.new_zeros(sum(replicas.tokens), hidden.shape[1])
        pooled[own] = hidden
        with unobserved():
            replicas.reducer.reduce(pooled, Finish(pooled))
            weights, ids = route(
                ops.linear(pooled, mixture.router, norm=mixture.norm),
                mixture.routing.ids.shape[1],
                renormalize=mixture.renormalize,
                scale=mixture.scale,
            )
            ids -= replicas.experts.start
            # The last layer drops most rows, which stay zero here and would give zero.
            is_ours = (ids >= 0) & (ids < len(replicas.experts)) & pooled.any(1, keepdim=True)
            tokens, slots = torch.where(is_ours)
            results = moe(
                pooled[tokens],
                mixture.experts,
                weights[tokens, slots, None],
                ids[tokens, slots, None],
                norm=mixture.norm,
                activation=mixture.activation,
            )
            pooled.zero_().index_add_(0, tokens, results)
            replicas.reducer.reduce(pooled, Finish(pooled))
        out.copy_(pooled[own])

    @property
    def weight_bytes(self) -> int:
        return self.mixture.weight_bytes
