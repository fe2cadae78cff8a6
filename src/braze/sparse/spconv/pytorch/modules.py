"""Containers, and the base class of modules that take a `SparseConvTensor`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from braze.errors import ArgumentError
from braze.sparse.spconv.pytorch.core import SparseConvTensor, sparse_input


class SparseModule(nn.Module):
    """`SparseSequential` gives its subclasses the sparse tensor, and other modules the features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    def _forward_fused(self, input: Any, following: list[nn.Module]) -> Any:
        """Call this module. It may also do the work of the first of `following`, and drop them."""
        return self(input)


class _OnFeatures(nn.Module):
    """Lets the PyTorch layer that comes next in a class's bases take either kind of tensor."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`nn.BatchNorm1d` of the features."""


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    """`nn.SyncBatchNorm` of the features."""


class SparseReLU(_OnFeatures, nn.ReLU):
    """`nn.ReLU` of the features."""


class SparseIdentity(_OnFeatures, nn.Identity):
    """Changes nothing."""


def is_spconv_module(module: nn.Module) -> bool:
    """Whether `module` takes a `SparseConvTensor`."""
    return isinstance(module, SparseModule | _OnFeatures)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Tell each sparse module its path within `module`."""
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Modules in order: given one by one, as one dictionary, or by keyword."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in [*(args[0].items() if is_named else enumerate(args)), *kwargs.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise ArgumentError(f"there is already a module named {name!r}")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def forward(self, input: Any) -> Any:
        remaining = list(self)
        while remaining:
            module = remaining.pop(0)
            if isinstance(module, SparseModule):
                input = module._forward_fused(input, remaining)
            elif isinstance(input, SparseConvTensor) and not is_spconv_module(module):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


class ToDense(SparseModule):
    """To a tensor [batch, channels, *axes]."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return sparse_input(x).dense()


class RemoveGrid(SparseModule):
    """Drops a tensor's `grid`."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        sparse_input(x).grid = None
        return x
