"""A checkpoint's tensors under the names, and in the shapes, that the model's modules have."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from braze.errors import ModelError
from braze.llm.sources.checkpoint import Checkpoint, stamp
from braze.llm.sources.safetensors import open_weights, weight_files
from braze.llm.sources.schemes.stored import FLOATS, StoredTensor


class ConvertedCheckpoint(Checkpoint):
    """Applies transformers' renamings and conversions, such as stacking experts, as it is read.

    `from_pretrained` would hold all the converted tensors at once.
    """

    def __init__(self, folder: Path, model: Any) -> None:
        stamps = {path: stamp(path) for path in weight_files(folder)}
        stored = [tensor for path in stamps for tensor in open_weights(path)]
        self._model, self._expected = model, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self._converters = {key: each for each in converters for key in each.source_patterns}

        # The tensors that are converted together, each with its converter's pattern, if any.
        self._groups: dict[str, list[tuple[str | None, StoredTensor]]] = defaultdict(list)
        self._unexpected = set()
        place = model.base_model_prefix, self._expected
        for tensor in sorted(stored, key=lambda each: loading.dot_natural_key(each.name)):
            name, pattern = loading.rename_source_key(tensor.name, renamings, converters, *place)
            if name not in self._expected and tensor.name in self._expected:
                name, pattern = tensor.name, None
            if name in self._expected:
                self._groups[name].append((pattern, tensor))
            else:
                self._unexpected.add(name)

        self._group_of: dict[str, str] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        for group, members in self._groups.items():
            first = members[0][1]
            for name, result in self._convert(group, _on_meta).items():
                self._check(name, result, members)
                itemsize = first.nbytes // max(math.prod(first.shape), 1)
                self._group_of[name] = group
                self._sizes[name] = result.numel(), result.numel() * itemsize
        super().__init__(folder, stamps, self._group_of)

    def sizes(self) -> dict[str, tuple[int, int]]:
        return self._sizes

    def read(self, name: str, shape: tuple[int, ...], runs: Sequence[range]) -> torch.Tensor:
        return self.tensor(name)[tuple(slice(run.start, run.stop) for run in runs)]

    def tensor(self, name: str) -> torch.Tensor:
        self.unread.discard(name)
        return self._convert(self._group_of[name], StoredTensor.read)[name]

    def mismatches(self) -> tuple[set[str], set[str]]:
        """What the model has and the files lack, and the reverse, but for what the model allows."""
        missing = {name for name in self._expected if name not in self}
        report = SimpleNamespace(missing_keys=missing, unexpected_keys=self._unexpected)
        self._model._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys

    def _convert(
        self, group: str, read: Callable[[StoredTensor], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        pattern, tensor = self._groups[group][0]
        if pattern is None:
            return {group: read(tensor)}
        converter: Any = copy.deepcopy(self._converters[pattern])
        for pattern, tensor in self._groups[group]:
            converter.add_tensor(group, tensor.name, pattern, partial(read, tensor))
        results = converter.convert(group, model=self._model, config=self._model.config)
        return {
            name: each[0] if isinstance(each, list) else each
            for name, each in results.items()
            if name in self._expected
        }

    def _check(
        self, name: str, result: torch.Tensor, members: list[tuple[str | None, StoredTensor]]
    ) -> None:
        expected = self._expected[name]
        if result.shape != expected.shape:
            raise ModelError(
                f"{members[0][1].path}: {name} has shape {list(result.shape)}, "
                f"but config.json implies {list(expected.shape)}"
            )
        if expected.is_floating_point() and expected.ndim:
            for _, tensor in members:
                tensor.expect(FLOATS)


def _on_meta(tensor: StoredTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, device="meta")
