"""Modules that make or merge lists of sparse tensors."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.sparse.spconv.pytorch.core import SparseConvTensor, sparse_input
from braze.sparse.spconv.pytorch.functional import sparse_add
from braze.sparse.spconv.pytorch.modules import SparseModule


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    sites = [sparse_input(each).sites() for each in tensors]
    if not sites or not all(sites[0].matches(each.indices, each.shape) for each in sites[1:]):
        raise ArgumentError("give tensors with the same indices; AddTableMisaligned adds others")
    return [each.features for each in tensors]


class ConcatTable(SparseModule):
    """Gives its input to each of its modules, and lists their results."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class JoinTable(SparseModule):
    """Joins the channels of tensors that have the same indices."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = torch.cat(_aligned_features(input), 1)
        return input[0].replace_feature(features)


class AddTable(SparseModule):
    """Adds tensors that have the same indices."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = reduce(torch.add, _aligned_features(input))
        return input[0].replace_feature(features)


class AddTableMisaligned(SparseModule):
    """Adds tensors whose indices may differ."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
